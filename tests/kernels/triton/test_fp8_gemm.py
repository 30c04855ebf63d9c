from dataclasses import replace

import pytest
import torch
from mixer_cases import in_order

from pagemill.engine.tuning.candidates import gemm_candidates
from pagemill.engine.tuning.selftest.cases import make_matrix, noise
from pagemill.engine.tuning.selftest.comparison import LIMITS, Errors, compare
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.engine.tuning.selftest.gemms import GemmUse
from pagemill.engine.tuning.selftest.model_tests import linear_tests
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels, fp8_gemm
from pagemill.kernels.triton.tiles import DequantGemm, Fp8Tile, ScaledMm
from pagemill.kernels.triton.tuning import for_target, gemm_key
from pagemill.kernels.weights import MatrixFormat

CPU, BF16, F16 = torch.device("cpu"), torch.bfloat16, torch.float16
TOKENS = 65


def in_blocks(columns=512, dtype=BF16, **more):
    return make_matrix(256, columns, dtype, MatrixFormat.FP8, 128, block_rows=128, **more)


def by_rows(columns=160, dtype=BF16, **more):
    return make_matrix(48, columns, dtype, MatrixFormat.FP8, columns, **more)


def judged(matrix, role, gemm=None, dtype=BF16):
    """Runs the same comparison as the self-test."""
    *_, test = linear_tests([GemmUse(matrix, role, TOKENS)], dtype)
    tuning = for_target(90).changed({"gemms": {gemm_key(MatrixFormat.FP8, role, matrix.columns, TOKENS): gemm}})
    with in_order(reversed):
        return test.errors(TritonKernels(CPU, tuning=tuning), CPU)


def kernels_launched(matrix, tokens, tuning, dtype=BF16):
    x = torch.empty(tokens, matrix.columns, dtype=dtype)
    return [each.kernel.fn.__name__ for each in recorded(lambda: TritonKernels(CPU, tuning=tuning).linear(x, matrix))]


@pytest.fixture
def blocks_as_on_hopper(monkeypatch):
    """On a CPU, torch supports only row scales. This stand-in demands the strides that cuBLAS does."""

    def gemm(codes, weights, scales, weight_scales, out_dtype):
        assert len(codes) % 4 == 0 and scales.stride() == (1, len(codes))
        assert weights.T.is_contiguous() and weight_scales.T.is_contiguous() and len(weight_scales) % 4 == 0
        weight_scales = weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((codes.float() * scales.repeat_interleave(128, 1)) @ (weights.float() * weight_scales)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", gemm)


@pytest.mark.parametrize(
    ("matrix", "role", "gemm", "dtype"),
    [
        (in_blocks(256), "swiglu", None, BF16),
        (in_blocks(256, F16, tail_rows=20), "norm", Fp8Tile(128, 128, 8, 3), F16),
        (by_rows(1184), "add", None, BF16),
        (by_rows(160, F16, bias=True), "swiglu", None, F16),
        (by_rows(tail_rows=20), "norm", ScaledMm(), BF16),
        (by_rows(bias=True), "swiglu", ScaledMm(), BF16),
        (by_rows(1184), "add", ScaledMm(), BF16),
    ],
)
def test_right_gemms_pass_with_room_to_spare(matrix, role, gemm, dtype):
    assert judged(matrix, role, gemm, dtype).within(Errors(*(limit / 2 for limit in LIMITS[dtype])))


def test_torch_gets_blocks_as_cublas_wants_them(blocks_as_on_hopper):
    tuning = for_target(90).changed({"gemms": {gemm_key(MatrixFormat.FP8, "plain", 512, TOKENS): ScaledMm()}})
    assert kernels_launched(in_blocks(), TOKENS, tuning) == ["_round_to_fp8"]
    assert judged(in_blocks(), "plain", ScaledMm()).within(LIMITS[BF16])


@pytest.mark.parametrize("bend", [lambda scales: scales * 1.03, lambda scales: scales.roll(1, 0)])
def test_wrong_scales_fail_the_self_test(bend, monkeypatch):
    def wrong(*args, right=fp8_gemm.rounded):
        codes, scales = right(*args)
        return codes, bend(scales)

    monkeypatch.setattr(fp8_gemm, "rounded", wrong)
    assert not judged(by_rows(), "plain").within(LIMITS[BF16])


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_each_token_is_as_close_as_fp8_allows_whatever_its_neighbours_hold():
    matrix, x = by_rows(256), noise(TOKENS, 256, dtype=BF16)
    x[0], x[1], x[2], x[3], x[4, 7] = torch.nan, 0, x[2] * 1e-20, x[3] * 1e20, 3000
    found, exact = TritonKernels(CPU).linear(x, matrix), ReferenceKernels().linear(x.float(), matrix)
    assert found[0].isnan().all() and not found[1].any()
    sizes = exact[2:].abs().amax(1, keepdim=True)
    assert max(compare(*pair).rms for pair in zip(found[2:] / sizes, exact[2:] / sizes)) < 0.05


def test_fp8_arithmetic_is_for_many_tokens_from_sm_89():
    assert kernels_launched(in_blocks(), 65, for_target(89)) == ["_round_to_fp8", "_fp8_gemm"]
    chosen = for_target(90).changed({"gemms": {gemm_key(MatrixFormat.FP8, "plain", 512, 65): ScaledMm()}})
    for in_16_bits in (
        (in_blocks(), 64, for_target(90)),
        (in_blocks(), 65, for_target(86)),
        (in_blocks(), 65, for_target(90, deterministic=True)),
        (in_blocks(), 65, for_target(90), torch.float32),
        (in_blocks(), 65, chosen.changed({"fp8_arithmetic": False})),
        (replace(by_rows(512), scales=torch.ones(48, 16)), 65, chosen),
        (make_matrix(32, 512, BF16, MatrixFormat.INT8, 512), 65, chosen),
    ):
        assert kernels_launched(*in_16_bits) == ["_gemm"]


@pytest.mark.parametrize(
    ("matrix", "capability", "first"),
    [
        (in_blocks(), 90, ScaledMm),
        (in_blocks(256), 90, DequantGemm),
        (in_blocks(), 89, DequantGemm),
        (by_rows(), 89, ScaledMm),
    ],
)
def test_torchs_gemm_is_a_candidate_where_it_exists(matrix, capability, first):
    *_, (_, tiles, _) = gemm_candidates([GemmUse(matrix, "plain", TOKENS)], BF16, for_target(capability))
    assert isinstance(tiles[0], first)
