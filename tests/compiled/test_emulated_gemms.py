"""The compiled code of the quantised GEMMs gives the reference's results. `ptx_emulator.py` runs it on a CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from block_cases import chain_of
from ptx_emulator import emulate
from rigs import CPU

from pagemill.engine.tuning.selftest.cases import make_matrix, noise
from pagemill.engine.tuning.selftest.comparison import LIMITS, compare
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.triton.tiles import WeightOnlyTile
from pagemill.kernels.triton.tuning import for_target, gemm_key
from pagemill.kernels.weights import Experts, MatrixFormat

# A loop over this many columns has more iterations than pipeline stages, and its last one is partial.
WIDTH = 2304
# An H100 multiplies tiles of 64 rows with `wgmma`, and the other cards use `mma`.
EACH_CARD = pytest.mark.parametrize(("capability", "dtype"), [(86, torch.float16), (90, torch.bfloat16)], ids=str)


def assert_like_the_reference(work, capability, dtype, **choices):
    with intercepted(partial(emulate, capability=capability)):
        found = work(TritonKernels(CPU, tuning=replace(for_target(capability), **choices)))
    assert compare(found, work(ReferenceKernels())).within(LIMITS[dtype])


@EACH_CARD
@pytest.mark.parametrize("tokens", [3, 40, 520])
@pytest.mark.parametrize("types", ["Q4_K Q5_K Q6_K", "Q8_0 IQ4_XS NVFP4 dense"])
def test_the_block_format(types, tokens, capability, dtype):
    matrix, x = chain_of(dict.fromkeys(types.split(), 12), WIDTH, dtype), noise(tokens, WIDTH, dtype=dtype)
    assert_like_the_reference(lambda kernels: kernels.linear(x, matrix), capability, dtype)


def test_experts_in_the_block_format():
    gate_up, down = chain_of({"Q4_K": 2 * 32, "Q5_K": 2 * 32}, 256), chain_of({"Q5_0": 2 * 256}, 32)
    x, ids = noise(2, 256, dtype=torch.bfloat16), torch.tensor([[1], [0]], dtype=torch.int32)

    def work(kernels):
        return kernels.experts(x, ids, torch.ones(2, 1), (Experts(0, 2, range(1), gate_up, down),), torch.zeros_like(x))

    assert_like_the_reference(work, 86, x.dtype)


def test_an_embedding_and_the_rescoring_of_drafts_in_the_block_format():
    matrix, x = chain_of({"Q6_K": 100}, WIDTH), noise(1, WIDTH, dtype=torch.bfloat16)

    def work(kernels):
        logits = noise(1, 100, seed=1, dtype=x.dtype)
        kernels.rescore(logits, x, matrix)
        return torch.cat((logits, 50 * kernels.embed(torch.tensor([99], dtype=torch.int32), matrix, x.dtype)), 1)

    assert_like_the_reference(work, 86, x.dtype)


@EACH_CARD
@pytest.mark.parametrize("format", [MatrixFormat.INT8, MatrixFormat.INT4, MatrixFormat.FP8], ids=str)
def test_the_weight_only_gemm(format, capability, dtype):
    matrix = make_matrix(20, WIDTH, dtype, format, 128, zeros=format is MatrixFormat.INT4, tail_rows=4)
    x, gemms = noise(3, WIDTH, dtype=dtype), {gemm_key(format, "plain", WIDTH, 1): WeightOnlyTile(8, 16, 512, 4, 4)}
    assert_like_the_reference(lambda kernels: kernels.linear(x, matrix), capability, dtype, gemms=gemms)


def test_a_read_past_a_tensors_end_is_caught():
    matrix, kernels = chain_of({"Q6_K": 100}, WIDTH), TritonKernels(CPU)
    (launch,) = recorded(lambda: kernels.embed(torch.tensor([99], dtype=torch.int32), matrix, torch.bfloat16))
    launch.options["data"] = matrix.data[:99]
    with pytest.raises(AssertionError, match="out of bounds"):
        emulate(launch, 86)


def test_a_missing_barrier_is_caught(monkeypatch):
    monkeypatch.setattr("ptx_emulator.Program.do_bar", lambda *_: None)
    with pytest.raises(AssertionError, match="a race"):
        test_the_block_format("Q4_K Q5_K Q6_K", 3, 86, torch.float16)
