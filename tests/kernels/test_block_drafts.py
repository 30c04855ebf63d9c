"""A block drafter's kernels in Triton and C++, against the reference. tests/engine/spec_decode checks the reference."""

from dataclasses import replace

import pytest
import torch
from mixer_cases import in_order
from rigs import CPU, fault_of, rig_of

from pagemill.engine.tuning.selftest.cases import RowCase, make_attention, noise
from pagemill.engine.tuning.selftest.dflash_tests import attention_tests, dflash_tests
from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.cpu.build import runnable_paths
from pagemill.kernels.layout import DraftKv, Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import Tuning

F32, BF16 = torch.float32, torch.bfloat16


def self_tests(kind, dtype):
    rig = rig_of("miniature", CPU, drafter=kind)
    return list(dflash_tests(rig.model.drafters["dflash"], replace(rig.layout, item_bytes=dtype.itemsize), dtype))


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_the_cpu_kernels_pass_the_self_test(kind):
    for path in runnable_paths():
        assert [fault for test in self_tests(kind, F32) if (fault := fault_of(test, CpuKernels(path=path), F32))] == []


@pytest.mark.parametrize(("causal", "fp8"), [(True, False), (False, True)])
def test_a_long_window_is_split_and_its_pages_span_blocks(causal, fp8):
    """The second of two sliding layers has 10 pages, in blocks of 3."""
    layout = Layout(4, 1, 1, 64, max_drafts=15, fp8_kv=fp8, draft_kv=DraftKv(1, 32, 1, 2, 600))
    like = replace(make_attention(layout, 3, 16, False, True), layer=0, causal=causal, ring=layout.draft_ring(1))
    assert (like.ring.pages, like.ring.block_pages) == (10, 3)
    rows = [RowCase(1000, 7), RowCase(0, 0), RowCase(597, 5)]
    _, test = attention_tests(like, layout, F32, rows, [], "")
    assert fault_of(test, CpuKernels(), F32) is None
    with in_order(reversed):
        assert fault_of(test, TritonKernels(CPU, tuning=Tuning(90, 4)), F32) is None


def test_the_cpu_finds_the_top_logits_below_the_token_count():
    logits = noise(3, 1000)
    logits[0] -= 9
    logits[1, 100:900], logits[:, 995:] = -torch.inf, 50
    for path in runnable_paths():
        values, ids = CpuKernels(path=path).top_logits(logits, 16, 995)
        assert torch.equal(ids.sort().values, ReferenceKernels().top_logits(logits, 16, 995)[1].sort().values)
        assert torch.equal(values, logits.gather(1, ids))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("kernels", [ReferenceKernels(), CpuKernels(), TritonKernels(CPU)], ids=lambda each: each.name)
def test_nan_scores_give_drafts_that_can_be_embedded(kernels):
    test = self_tests("dflash2", F32)[-1]
    batch = replace(test, args=(test.args[0] * torch.nan, *test.args[1:])).call(kernels, CPU)[5]
    assert 0 <= batch.token.min() <= batch.token.max() < len(test.args[3].successor)
