import pytest
import torch

from pagemill.engine.weights import quantize
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES, block_source
from pagemill.engine.weights.layout import Slice
from pagemill.engine.weights.rounding import quantize_into
from pagemill.kernels.cpu import conversions
from pagemill.kernels.weights import Matrix, MatrixFormat


@pytest.fixture
def both_ways(kernels, monkeypatch):
    """Runs a conversion in C++, and then in torch."""

    def run(convert):
        results = []
        for loaded in ([kernels._native], []):
            monkeypatch.setattr(conversions, "LOADED", loaded)
            results.append(convert())
        return results

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", [MatrixFormat.INT4, MatrixFormat.INT8])
def test_quantising_gives_the_codes_of_torch(both_ways, format, dtype):
    """Weights of few bits have exact sums, so the order of the additions cannot matter."""
    weights = torch.randint(-127, 128, (37, 96), generator=torch.Generator().manual_seed(0)) / 1024
    weights[0], weights[1, 1:], weights[2, 5], weights[3, 40] = 0, 0, torch.nan, torch.inf

    def convert():
        out = quantize(Matrix(torch.zeros(37, 96)), format)
        quantize_into(out, weights.to(dtype))
        return out.dense()

    found, expected = both_ways(convert)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert found.isnan().sum() == 64


@pytest.mark.parametrize("name", conversions.GGUF_TYPES)
def test_blocks_become_the_bytes_of_torch(both_ways, name):
    kind = BLOCK_TYPES[name]
    raw = torch.randint(256, (5, 4 * kind.nbytes), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    source = block_source(name, lambda rows: raw[rows], Slice([range(5)], range(kind.weights, 4 * kind.weights)))

    def convert():
        out = source.scheme.allocate(5, 3 * kind.weights, torch.float32, raw.device)
        out.data.zero_()
        source.fill(out)
        return out.data

    assert torch.equal(*both_ways(convert))
