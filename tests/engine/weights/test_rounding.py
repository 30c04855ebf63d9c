import gguf
import pytest
import torch

from pagemill.engine.weights import quantize
from pagemill.kernels.weights import Matrix, MatrixFormat

PEERS = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}


@pytest.fixture
def weights():
    return torch.randn(300, 1024, generator=torch.Generator().manual_seed(0)) * 0.02


@pytest.mark.parametrize("power", [1, 2], ids=["normal", "heavy-tailed"])
@pytest.mark.parametrize("bits", [4, 8])
def test_less_error_than_gguf_in_the_same_bytes(weights, bits, power):
    weights = weights * (50 * weights.abs()) ** (power - 1)
    theirs = gguf.quantize(weights.numpy(), PEERS[bits])
    ours = quantize(Matrix(weights), MatrixFormat.integer(bits))
    their_error = (torch.from_numpy(gguf.dequantize(theirs, PEERS[bits])) - weights).square().sum()
    assert ours.nbytes == theirs.nbytes
    assert (ours.dense() - weights).square().sum() < 0.97 * their_error


@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_groups(bits):
    values = torch.tensor([0.0, 1e-40, 1e-12, 1.0, -1.0, 3e4, -3e4])[:, None].repeat(1, 64)
    # This leaves one constant group, and then one with a single nonzero weight.
    values[:, 33:] = 0
    torch.testing.assert_close(
        quantize(Matrix(values), MatrixFormat.integer(bits)).dense(), values, rtol=1e-3, atol=1e-11
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(weights, bad):
    weights[0, 0] = bad
    finite = quantize(Matrix(weights), MatrixFormat.INT8).dense().isfinite()
    assert not finite[0, 0] and finite[1:].all()


def test_the_source_and_its_bias_are_kept(weights):
    source = Matrix(weights.clone(), bias=torch.ones(300))
    assert quantize(source, MatrixFormat.INT8).bias is source.bias
    assert torch.equal(source.data, weights)


def test_threads_change_no_code_and_are_given_back(weights):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with torch.inference_mode():
                results.append(quantize(Matrix(weights), MatrixFormat.INT4).dense())
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
