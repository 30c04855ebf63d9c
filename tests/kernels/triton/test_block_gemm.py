"""The Triton kernels that read the block format, in the interpreter."""

from dataclasses import replace

import pytest
import torch
from block_cases import TYPES, chain_of

from pagemill.engine.tuning.selftest.cases import make_norm, noise
from pagemill.engine.tuning.selftest.comparison import LIMITS, compare
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.engine.tuning.selftest.expert_tests import make_routing
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels, dequant_gemm
from pagemill.kernels.triton.block_gemm import block_gemm
from pagemill.kernels.triton.interpreter import interpret
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.triton.tiles import DequantGemm, GemmTile, WeightOnlyTile
from pagemill.kernels.triton.tuning import Tuning, gemm_key
from pagemill.kernels.weights import Experts, MatrixFormat

CPU, REFERENCE = torch.device("cpu"), ReferenceKernels()
KERNELS = TritonKernels(CPU)
GEMMS = [WeightOnlyTile(8, 16, 256, 4, 3), GemmTile(16, 32, 128, 1, 4, 3), DequantGemm()]


def with_nan_padding(matrix):
    """The bytes between planes are never written, and 255 makes a NaN of any scale."""
    layout = matrix.layout
    for start, size, stop in zip(layout.offsets, layout.plane_bytes, layout.offsets[1:]):
        matrix.data[:, start + size : stop] = 255
    return matrix


def choosing(gemm, columns):
    keys = [gemm_key(MatrixFormat.BLOCKS, role, columns, 1) for role in ("norm", "swiglu", "add")]
    return TritonKernels(CPU, tuning=Tuning(gemms=dict.fromkeys(keys, gemm)))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("columns", [1280, 96])
def test_dequantising_gives_the_references_weights(name, columns):
    matrix, tokens = with_nan_padding(chain_of({name: 5}, columns)), torch.tensor([4, 1], dtype=torch.int32)
    found = KERNELS.embed(tokens, matrix, torch.float32)
    # NVFP4's three factors are multiplied in another order.
    torch.testing.assert_close(found, matrix.dense(tokens.long()), atol=0, rtol=3e-7 * (name == "NVFP4"))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 768), (torch.float16, 576)], ids=str)
def test_the_weight_only_gemm_rounds_no_weight(name, dtype, columns):
    """The residual is float32, so the sums are not rounded to 16 bits. Neither width is a whole number of steps."""
    matrix, x = with_nan_padding(chain_of({name: 13}, columns)), noise(3, columns, dtype=dtype)
    found = block_gemm(x, matrix, False, torch.zeros(3, 13), WeightOnlyTile(8, 16, 512, 4, 3), Tuning())
    torch.testing.assert_close(found, x.float() @ matrix.dense().T, atol=2e-5, rtol=0)


@pytest.mark.parametrize("gemm", GEMMS, ids=lambda gemm: type(gemm).__name__)
@pytest.mark.parametrize(
    ("parts", "role"),
    [
        ({"Q5_K": 40, "IQ4_XS": 16, "Q8_0": 3, "Q6_K": 5}, "norm"),
        ({"Q4_K": 20, "NVFP4": 17, "dense": 6}, "norm"),
        ({"Q3_K": 20, "Q4_K": 20}, "swiglu"),
        ({"Q2_K": 42}, "swiglu"),
        ({"Q5_1": 42}, "add"),
    ],
    ids=str,
)
def test_fused_projections(parts, role, gemm, monkeypatch):
    monkeypatch.setattr(dequant_gemm, "SCRATCH_ITEMS", 256 * 256)
    dtype = torch.bfloat16
    matrix, x = chain_of(parts, 256, dtype), noise(7, 256, dtype=dtype)
    if len(parts) == 1:
        matrix = replace(matrix, bias=noise(matrix.rows, seed=2, dtype=dtype))

    def result(kernels):
        if role == "add":
            return kernels.linear(x, matrix, add_to=noise(7, matrix.rows, seed=1, dtype=dtype))
        return kernels.linear(x, matrix, norm=make_norm(256), swiglu=role == "swiglu")

    with intercepted(lambda each: interpret(each.kernel, each.grid, each.args, each.options, reversed)):
        assert compare(result(choosing(gemm, 256)), result(REFERENCE)).within(LIMITS[dtype])


@pytest.mark.parametrize("tokens", [1, 16, 32, 64, 512])
def test_parts_of_different_types_take_one_launch(tokens):
    x = noise(tokens, 256, dtype=torch.bfloat16)
    matrix = chain_of({"Q5_K": 32, "Q4_K": 32, "Q8_0": 4, "dense": 4}, 256, x.dtype)
    assert len(recorded(lambda: KERNELS.linear(x, matrix))) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_deterministic_result_does_not_depend_on_the_batch(dtype):
    kernels, matrix = TritonKernels(CPU, deterministic=True), chain_of({"Q4_K": 8, "Q6_K": 8}, 256)
    x = noise(70, 256, dtype=dtype)
    together = kernels.linear(x, matrix)
    assert torch.equal(together[66:67], kernels.linear(x[66:67], matrix))
    assert compare(together, REFERENCE.linear(x, matrix)).within(LIMITS[dtype])


@pytest.mark.parametrize("gate_up", [{"Q4_K": 2}, {"Q3_K": 1, "IQ4_XS": 1}], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("tokens", [1, 17])
def test_experts_with_a_shared_one_of_another_type(gate_up, deterministic, tokens):
    count, top_k, width, size = 4, 2, 96, 64
    routed = chain_of({name: count * size * share for name, share in gate_up.items()}, width)
    stacks = (
        Experts(0, count, range(top_k), routed, chain_of({"Q5_K": count * width}, size)),
        Experts(
            count, 1, range(top_k, top_k + 1), chain_of({"Q8_0": 2 * size}, width), chain_of({"NVFP4": width}, size)
        ),
    )
    ids, weights = make_routing(8 * tokens, count, top_k, 8 * tokens)
    x, ids, weights = noise(tokens, width, dtype=torch.bfloat16), ids[ids[:, 0] >= 0][:tokens], weights[:tokens]
    found = TritonKernels(CPU, deterministic).experts(x, ids, weights, stacks, torch.zeros_like(x))
    wanted = REFERENCE.experts(x.float(), ids, weights, stacks, torch.zeros_like(x))
    assert compare(found, wanted).within(LIMITS[x.dtype])


def test_drafts_are_rescored_with_a_head_in_blocks():
    head, x = chain_of({"Q6_K": 100}, 1280), noise(1, 1280)
    found, wanted = noise(1, 100, seed=1), noise(1, 100, seed=1)
    KERNELS.rescore(found, x, head)
    REFERENCE.rescore(wanted, x, head)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
