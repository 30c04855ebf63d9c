"""Random weights that depend only on a tensor's name, for `--load-format dummy`."""

import zlib

import torch
from torch import Tensor

from pagemill.engine.weights.layout import Slice
from pagemill.kernels.weights import FP8_MAX, Matrix

# This many random values are tiled, which is fast. The number is a prime above any vocabulary size, so no row repeats.
PERIOD = 262_147


def dummy_vector(name: str, shape: tuple[int, ...]) -> Tensor:
    mean = 1 if "norm" in name else 0
    return _noise(name, torch.Size(shape).numel()).view(shape) * 0.25 + mean


def fill_dummy(name: str, shape: tuple[int, int], tp_slice: Slice, out: Matrix) -> None:
    """Fills `out` with a slice of a random matrix of `shape`, scaled so that a GEMM keeps its input's variance."""
    bound, packing = (3 / shape[1]) ** 0.5, out.columns // out.data.shape[1]
    width, stride = out.data.shape[1], shape[1] // packing
    noise = _noise(name, min(shape[0] * stride, PERIOD))
    if out.scales is None:
        noise = noise * bound
    elif out.fp8:
        noise = (noise * FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        out.scales.fill_(bound / FP8_MAX)
    else:
        noise = (noise + 1) * 127.99
        out.scales.fill_(bound / 2 ** (out.bits - 1))
    pattern = torch.cat((noise, noise[:width])).to(out.data.device, out.data.dtype)
    rows = torch.cat([torch.arange(run.start, run.stop) for run in tp_slice.rows])
    starts = (rows * stride + tp_slice.columns.start // packing) % len(noise)
    torch.index_select(pattern.unfold(0, width, 1), 0, starts.to(pattern.device), out=out.data)


def _noise(name: str, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
