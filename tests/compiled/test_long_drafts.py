"""The attention tile that verifies rows of 16 tokens, at the 4B's shapes."""

from dataclasses import replace

import pytest
import torch
from binaries import compile_all, uses_tensor_cores, uses_tf32

from pagemill.engine.tuning.selftest.cases import RowCase, make_attention, make_case
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.kernels.layout import Layout
from pagemill.kernels.triton.attention import attention
from pagemill.kernels.triton.tuning import for_target

BF16, ROW = torch.bfloat16, [RowCase(5, 16)]


def wide_attention(tuning, fp8_kv):
    layout = Layout(2, 1, 4, 256, max_drafts=15, fp8_kv=fp8_kv)
    layer, case = make_attention(layout, 16, 32, gated=True, normed=True), make_case(layout, BF16, ROW, [])
    queries, qkv = torch.zeros(16, 16, 256, dtype=BF16), torch.zeros(16, 40 * 256, dtype=BF16)
    return recorded(lambda: attention(queries, qkv, layer, *case.parts, tuning))[0]


@pytest.mark.parametrize("capability", [86, 90, 100])
def test_it_compiles_and_fits_without_spills(capability):
    tuning = replace(for_target(capability), wide_attention_until=32)
    kernels = compile_all([wide_attention(tuning, fp8_kv) for fp8_kv in (False, True)], capability)
    assert [each for each in kernels if not each.fits or uses_tf32(each) or each.spilled_bytes] == []
    assert len(kernels) == 2 and all(map(uses_tensor_cores, kernels))
