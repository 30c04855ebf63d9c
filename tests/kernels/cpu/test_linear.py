from dataclasses import replace

import pytest
import torch
from matrix_cases import BLOCKS, FLOATS, QUANTISED, make_matrix, quantised_activations

from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.weights import Matrix, MatrixFormat, Norm, chained

REFERENCE = ReferenceKernels()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def packed_copy(kernels, matrix):
    parts = {name: part.clone() for name, part in vars(matrix).items() if isinstance(part, torch.Tensor)}
    return kernels.pack(replace(matrix, **parts, tail=matrix.tail and packed_copy(kernels, matrix.tail)))


def rounded(x, kernels, matrix):
    """Returns the activations as the GEMM rounds them."""
    if matrix.bits and not matrix.fp8:
        return quantised_activations(x)
    return x.bfloat16().float() if (kernels.path, matrix.data.dtype) == ("avx512_bf16", torch.bfloat16) else x


@pytest.mark.parametrize("kind", FLOATS + QUANTISED, ids=str)
@pytest.mark.parametrize("rows", [1, 70, 96, 256])
def test_gemms_match_the_reference(kernels, kind, rows):
    matrix = make_matrix(kind, rows, bias=rows < 256)
    packed, norm = packed_copy(kernels, matrix), Norm(torch.rand(192) + 0.5, 1e-6)
    for tokens in (1, 3, 13):
        x, residual = torch.randn(tokens, 192), torch.randn(tokens, rows)
        expected = REFERENCE.linear(rounded(x, kernels, matrix), matrix)
        torch.testing.assert_close(kernels.linear(x, packed), expected)
        total = residual.clone()
        assert kernels.linear(x, packed, add_to=total) is total
        torch.testing.assert_close(total, residual + expected)
        if rows % 2 == 0:
            expected = REFERENCE.linear(rounded(kernels.norm(x, norm), kernels, matrix), matrix, swiglu=True)
            torch.testing.assert_close(kernels.linear(x, packed, norm=norm, swiglu=True), expected)


@pytest.mark.parametrize("kind", BLOCKS)
def test_block_formats_match_the_reference(kernels, kind):
    """The widths give blocks of 32 columns with padded planes, and blocks of 256."""
    for rows, columns in ((70, 96), (128, 512)):
        matrix, x = make_matrix(kind, rows, columns), torch.randn(19, columns)
        packed, tokens = packed_copy(kernels, matrix), torch.arange(rows, dtype=torch.int32)
        whole = kernels.linear(x, packed)
        torch.testing.assert_close(whole, REFERENCE.linear(rounded(x, kernels, matrix), matrix))
        assert all(torch.equal(kernels.linear(x[:count], packed), whole[:count]) for count in range(1, 9))
        torch.testing.assert_close(kernels.embed(tokens, packed, torch.float32), matrix.dense(), rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize(("kinds", "swiglu"), [(("Q4_K", "Q6_K", "Q8_0"), False), (("IQ4_XS", "Q5_K"), True)])
def test_fused_projections_may_differ_in_type(kernels, kinds, swiglu):
    matrix, x = chained([make_matrix(kind, 40, 256) for kind in kinds]), torch.randn(11, 256)
    expected = REFERENCE.linear(rounded(x, kernels, matrix), matrix, swiglu=swiglu)
    torch.testing.assert_close(kernels.linear(x, packed_copy(kernels, matrix), swiglu=swiglu), expected)


@pytest.mark.parametrize("kind", ["Q5_0", "Q6_K"])
@pytest.mark.parametrize("code", [0, 255])
def test_sums_that_wrap_around_in_16_bits_are_exact(kernels, kind, code):
    matrix, x = make_matrix(kind, 16, 64), torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    for plane, value in zip(matrix.layout.planes(matrix.data), (code, code, 1, 1)):
        plane.fill_(value)
    assert torch.equal(kernels.linear(x, packed_copy(kernels, matrix)), REFERENCE.linear(x, matrix))


@pytest.mark.parametrize("kind", FLOATS, ids=str)
@pytest.mark.parametrize("columns", [1, 31, 50])
def test_any_count_of_columns_works(kernels, kind, columns):
    matrix, x = make_matrix(kind, 21, columns), torch.randn(5, columns)
    packed = packed_copy(kernels, matrix)
    assert packed.data.shape == matrix.data.shape
    torch.testing.assert_close(kernels.linear(x, packed), REFERENCE.linear(rounded(x, kernels, matrix), matrix))
    assert torch.equal(kernels.embed(torch.arange(21, dtype=torch.int32), packed, torch.float32), matrix.dense())


@pytest.mark.parametrize("kind", FLOATS + QUANTISED, ids=str)
def test_a_tokens_bits_do_not_depend_on_its_batch(kernels, kind):
    packed, x = kernels.pack(make_matrix(kind, 160)), torch.randn(530, 192)
    norm = Norm(torch.rand(192), 1e-6)
    x[7, 40] = torch.nan
    whole = kernels.linear(x, packed, norm=norm, swiglu=True)
    assert whole.isnan().any(1).nonzero().tolist() == [[7]]
    for count in (*range(1, 19), 257):
        assert torch.equal(kernels.linear(x[-count:], packed, norm=norm, swiglu=True), whole[-count:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("code", [0, 255])
def test_integer_sums_do_not_overflow(kernels, bits, code):
    codes = torch.full((16, 8 * bits), code, dtype=torch.uint8)
    matrix = Matrix(codes, MatrixFormat.integer(bits), torch.ones(16, 2).half())
    x = torch.tensor([[127.0], [-127.0], [0.0]]).repeat(1, 64)
    assert torch.equal(kernels.linear(x, packed_copy(kernels, matrix)), REFERENCE.linear(x, matrix))


@pytest.mark.parametrize("kind", FLOATS + QUANTISED, ids=str)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_in_the_activations_reaches_the_result(kernels, kind, fault):
    x = torch.randn(1, 192)
    x[0, 77] = fault
    assert not kernels.linear(x, kernels.pack(make_matrix(kind, 32))).isfinite().any()


@pytest.mark.parametrize("kind", FLOATS + QUANTISED, ids=str)
def test_packing_is_in_place_and_embed_reads_it(kernels, kind):
    matrix, tokens = make_matrix(kind, 48), torch.tensor([47, 0, 17, 17], dtype=torch.int32)
    expected = matrix.dense(tokens.long())
    packed = kernels.pack(matrix)
    assert packed.data.data_ptr() == matrix.data.data_ptr()
    assert kernels.pack(packed) is packed
    assert torch.equal(kernels.embed(tokens, packed, torch.float32), expected)


@pytest.mark.parametrize("vocabulary", [40, 1000])
@pytest.mark.parametrize("kind", FLOATS + QUANTISED, ids=str)
def test_rescore_matches_the_reference(kernels, kind, vocabulary):
    head, x = make_matrix(kind, vocabulary), torch.randn(3, 192)
    # These logits have ties, and are far from any rescored logit.
    logits = torch.randn(3, vocabulary).round() + 100
    logits[1, 5::64] = -torch.inf
    expected = logits.clone()
    REFERENCE.rescore(expected, x, head)
    kernels.rescore(logits, x, packed_copy(kernels, head))
    assert (logits < 50).sum(1).min() == min(64, vocabulary)
    torch.testing.assert_close(logits, expected)


def test_every_fp8_code_is_read_exactly_in_every_place(kernels):
    data = ((torch.arange(256)[:, None] + 37 * torch.arange(32)) % 256).byte()
    matrix = Matrix(data * (data & 127 < 127), MatrixFormat.FP8, torch.full((256, 1), 3e-9))
    assert torch.equal(kernels.linear(torch.eye(32), packed_copy(kernels, matrix)).T, matrix.dense())


def test_fp8_blocks_and_a_dense_tail(kernels):
    codes, tail = make_matrix("fp8 by rows", 384, 256).data, make_matrix(torch.float32, 6, 256)
    matrix = Matrix(codes, MatrixFormat.FP8, torch.randn(3, 2) / 2000, block_rows=128, tail=tail)
    packed = packed_copy(kernels, matrix)
    norm, rows = Norm(torch.rand(256) + 0.5, 1e-6), torch.tensor([0, 127, 128, 383])
    for x in (torch.randn(1, 256), torch.randn(300, 256)):
        torch.testing.assert_close(kernels.linear(x, packed, norm=norm), REFERENCE.linear(x, matrix, norm=norm))
    assert torch.equal(kernels.embed(rows.int(), packed, torch.float32), matrix.dense(rows))


def test_every_float16_is_read_exactly(kernels):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(64, -1)
    read = kernels.embed(torch.arange(64, dtype=torch.int32), kernels.pack(Matrix(values.clone())), torch.float32)
    torch.testing.assert_close(read, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [5, 128, 1000])
def test_norm_matches_the_reference(kernels, width):
    x, norm = torch.randn(40, width) * 30, Norm(torch.randn(width), 1e-5)
    torch.testing.assert_close(kernels.norm(x, norm), REFERENCE.norm(x, norm))


def test_arguments_that_would_read_out_of_bounds_are_refused(kernels):
    packed = kernels.pack(make_matrix(torch.float32, 32))
    with pytest.raises(IndexError, match="32 rows"):
        kernels.embed(torch.tensor([32], dtype=torch.int32), packed, torch.float32)
    with pytest.raises(ValueError, match="192 columns"):
        kernels.linear(torch.zeros(2, 64), packed)
    with pytest.raises(ValueError, match="32 rows"):
        kernels.rescore(torch.zeros(2, 16), torch.zeros(2, 192), packed)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.zeros(2, 192).bfloat16(), packed)
