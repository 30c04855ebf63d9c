"""Random weights that depend only on a tensor's name, for `--load-format dummy`."""

import zlib

import torch
from torch import Tensor

from pagemill.engine.weights.layout import Slice
from pagemill.kernels.weights import FP8_MAX, Matrix

PERIOD = 262_147  # a prime above any vocabulary: tiling this many values is quick, and repeats no row


def dummy_vector(name: str, shape: tuple[int, ...]) -> Tensor:
    return _noise(name, torch.Size(shape).numel()).view(shape) * 0.25 + ("norm" in name)


def fill_dummy(name: str, shape: tuple[int, int], cut: Slice, out: Matrix) -> None:
    """With that cut of a matrix of `shape`, whose product keeps the size of its input."""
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
    rows = torch.cat([torch.arange(run.start, run.stop) for run in cut.rows])
    starts = (rows * stride + cut.columns.start // packing) % len(noise)
    torch.index_select(pattern.unfold(0, width, 1), 0, starts.to(pattern.device), out=out.data)


def _noise(name: str, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
