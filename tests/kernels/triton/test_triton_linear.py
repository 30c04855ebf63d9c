import itertools
import re
from dataclasses import replace

import pytest
import torch

from pagemill.engine.tuning.selftest.cases import make_matrix, make_norm, noise
from pagemill.engine.tuning.selftest.compiling import compile_for, recorded
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels, dequant_gemm
from pagemill.kernels.triton.linear import chosen_gemm
from pagemill.kernels.triton.tiles import DequantGemm, GemmTile, WeightOnlyTile
from pagemill.kernels.triton.token_ranges import LEAST_TOKENS
from pagemill.kernels.triton.tuning import Tuning, gemm_key
from pagemill.kernels.weights import Matrix, MatrixFormat

CPU, REFERENCE = torch.device("cpu"), ReferenceKernels()
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DENSE, INT8, INT4, FP8 = MatrixFormat.DENSE, MatrixFormat.INT8, MatrixFormat.INT4, MatrixFormat.FP8
FORMATS = [(INT4, 32, False), (INT4, 96, True), (INT8, 32, False), (INT8, 192, True), (INT8, 576, False)]

WEIGHT_ONLY, SPLIT = WeightOnlyTile(8, 16, 256, 4, 3), GemmTile(8, 16, 128, 4, 4, 4)


def choosing(gemm):
    """Returns a tuning that picks `gemm` for every matrix in this file."""
    roles, widths = ("plain", "norm", "swiglu", "add"), (32, 128, 256, 576, 600, 1024)
    return Tuning(gemms=dict.fromkeys(itertools.product(MatrixFormat, roles, widths, LEAST_TOKENS), gemm))


def assert_like_reference(tuning, tokens, matrix, dtype):
    kernels, x = TritonKernels(CPU, tuning=tuning), noise(tokens, matrix.columns, dtype=dtype)
    residual, norm = noise(tokens, matrix.rows, seed=1, dtype=dtype), make_norm(matrix.columns)
    for fused in ({"norm": norm}, {"norm": norm, "swiglu": True}):
        got, want = (each.linear(x, matrix, **fused) for each in (kernels, REFERENCE))
        torch.testing.assert_close(got, want, atol=2 * TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    want = REFERENCE.linear(x, matrix, add_to=residual.clone())
    assert kernels.linear(x, matrix, add_to=residual) is residual
    torch.testing.assert_close(residual, want, atol=2 * TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("tuning", [Tuning(), Tuning(deterministic=True), choosing(SPLIT)])
@pytest.mark.parametrize("bias", [False, True])
def test_unquantised_gemms(tuning, dtype, bias):
    assert_like_reference(tuning, 2, make_matrix(42, 600, dtype, bias=bias), dtype)


@pytest.mark.parametrize("tokens", [1, 9, 65, 513])
@pytest.mark.parametrize(("format", "group", "zeros"), FORMATS)
def test_each_tile_dequantises_exactly(format, group, zeros, tokens):
    tuning = choosing(Tuning().gemm_tile(tokens, 2))
    matrix = make_matrix(42, 576, torch.float32, format, group, zeros, bias=zeros)
    assert_like_reference(tuning, min(tokens, 65), matrix, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", [INT4, INT8])
def test_quantised_gemms_in_16_bits(format, dtype):
    assert_like_reference(Tuning(), 3, make_matrix(48, 1024, dtype, format, 128), dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gemm", [WEIGHT_ONLY, DequantGemm()])
@pytest.mark.parametrize(("format", "group", "zeros"), FORMATS)
def test_the_other_gemms_of_quantised_weights(format, group, zeros, gemm, dtype):
    assert_like_reference(choosing(gemm), 5, make_matrix(44, 576, dtype, format, group, zeros, bias=zeros), dtype)


@pytest.mark.parametrize("tuning", [Tuning(), choosing(WEIGHT_ONLY), choosing(DequantGemm())])
@pytest.mark.parametrize(("rows", "group", "block_rows"), [(44, 256, 1), (256, 128, 128)])
def test_fp8_gemms(tuning, rows, group, block_rows):
    matrix = make_matrix(rows, 256, torch.float16, FP8, group, block_rows=block_rows)
    assert_like_reference(tuning, 3, matrix, torch.float16)
    tokens = torch.tensor([0, rows - 1], dtype=torch.int32)
    assert torch.equal(TritonKernels(CPU).embed(tokens, matrix, torch.float32), matrix.dense(tokens.long()))


@pytest.mark.parametrize(
    ("tuning", "tokens"), [(Tuning(), 40), (choosing(WEIGHT_ONLY), 3), (choosing(DequantGemm()), 3)]
)
def test_a_dense_tail_takes_no_launch_of_its_own(tuning, tokens):
    matrix = make_matrix(44, 576, torch.float16, INT4, 32, tail_rows=38)
    kernels, x = TritonKernels(CPU, tuning=tuning), noise(tokens, 576, dtype=torch.float16)
    assert len(recorded(lambda: kernels.linear(x, matrix))) == 1
    torch.testing.assert_close(kernels.linear(x, matrix), REFERENCE.linear(x, matrix), atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [MatrixFormat.INT8, MatrixFormat.INT4, MatrixFormat.FP8])
def test_the_assembly_upcasts_every_byte_exactly_in_every_place(kind, dtype):
    """A token that is 1 in one column reads that column's weights."""
    data = ((torch.arange(256)[:, None] + 37 * torch.arange(4 * kind.bits)) % 256).byte()
    data = data * (data & 127 < 127) if kind is MatrixFormat.FP8 else data
    matrix = Matrix(data, kind, torch.ones(256, 1, dtype=torch.float32 if kind is MatrixFormat.FP8 else torch.float16))
    kernels = TritonKernels(CPU, tuning=choosing(WeightOnlyTile(32, 256, 128, 4, 3)))
    assert torch.equal(kernels.linear(torch.eye(32, dtype=dtype), matrix).float().T, matrix.dense())


def test_a_matrix_larger_than_the_scratch_is_dequantised_in_slabs(monkeypatch):
    monkeypatch.setattr(dequant_gemm, "SCRATCH_ITEMS", 256 * 32)
    matrix, x = make_matrix(600, 32, torch.float32, INT4, 32), noise(3, 32)
    assert len(recorded(lambda: TritonKernels(CPU, tuning=choosing(DequantGemm())).linear(x, matrix))) == 3
    assert_like_reference(choosing(DequantGemm()), 3, matrix, torch.float32)


@pytest.mark.parametrize("early_reuse", [False, True])
def test_no_gemm_stays_in_flight_where_its_registers_would_be_reused(early_reuse, monkeypatch):
    monkeypatch.setattr("pagemill.kernels.triton.tuning.EARLY_REUSE", early_reuse)
    matrix, x = make_matrix(64, 256, torch.bfloat16, INT4, 32), noise(65, 256, dtype=torch.bfloat16)
    (launch,) = recorded(lambda: TritonKernels(CPU).linear(x, matrix))
    in_flight = re.findall(r"wgmma\.wait_group\S* (\d+)", compile_for(launch, 90).ptx)
    assert (set(in_flight) == {"0"}) == early_reuse
    assert_like_reference(Tuning(), len(x), matrix, x.dtype)


def test_a_tile_that_is_tuned_for_int8_is_not_used_for_fp8():
    tuning = Tuning(gemms={gemm_key(INT8, "plain", 256, 3): WEIGHT_ONLY})
    matrices = [make_matrix(32, 256, torch.bfloat16, format, 256) for format in (INT8, FP8)]
    assert [chosen_gemm(matrix, "plain", 3, torch.bfloat16, tuning) for matrix in matrices] == [WEIGHT_ONLY, None]


def test_tiles_cover_more_tokens_than_one_band():
    tuning = choosing(replace(SPLIT, depth=32, split=1))
    assert_like_reference(tuning, 75, make_matrix(36, 32, torch.float32, INT8, 32), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", [DENSE, INT4])
def test_deterministic_bits_do_not_depend_on_the_other_tokens(format, dtype):
    kernels, matrix = TritonKernels(CPU, deterministic=True), make_matrix(64, 256, dtype, format, 32)
    x, norm = noise(130, 256, dtype=dtype), make_norm(256)
    alone = kernels.linear(x[77:78], matrix, norm=norm, swiglu=True)
    assert torch.equal(kernels.linear(x, matrix, norm=norm, swiglu=True)[77:78], alone)
    assert len({kernels.tuning.gemm_tile(tokens, dtype.itemsize) for tokens in range(1, 9000)}) == 1


@pytest.mark.parametrize(
    ("tuning", "format"), [(Tuning(), DENSE), (Tuning(), INT4), (choosing(SPLIT), DENSE), (choosing(WEIGHT_ONLY), INT4)]
)
def test_a_padding_token_of_nan_stays_in_its_row(tuning, format):
    x = noise(2, 128, dtype=torch.bfloat16)
    x[1] = torch.nan
    y = TritonKernels(CPU, tuning=tuning).linear(x, make_matrix(32, 128, x.dtype, format, 32), norm=make_norm(128))
    assert y[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("format", "group", "zeros"), [(DENSE, 0, False), *FORMATS])
def test_embed(format, group, zeros, dtype):
    matrix, tokens = make_matrix(9, 1152, dtype, format, group, zeros), torch.tensor([8, 0, 3, 3], dtype=torch.int32)
    assert torch.equal(TritonKernels(CPU).embed(tokens, matrix, dtype), REFERENCE.embed(tokens, matrix, dtype))


def test_an_output_head_takes_the_interpreter_few_programs():
    matrix, x = make_matrix(40_000, 64, torch.float32, INT8, 32), noise(1, 64, dtype=torch.float32)
    assert recorded(lambda: TritonKernels(CPU).linear(x, matrix))[0].grid == (20,)
    torch.testing.assert_close(TritonKernels(CPU).linear(x, matrix), REFERENCE.linear(x, matrix))
