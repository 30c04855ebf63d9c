"""Random weights that depend only on a tensor's name, for `--load-format dummy`."""

import zlib

import torch
from torch import Tensor

from pagemill.kernels.weights import FP8_MAX, Matrix

PERIOD = 262_147  # a prime above any vocabulary: tiling this many values is quick, and repeats no row


def dummy_vector(name: str, shape: tuple[int, ...]) -> Tensor:
    return _noise(name, torch.Size(shape).numel()).view(shape) * 0.25 + ("norm" in name)


def fill_dummy(name: str, out: Matrix) -> None:
    """Fill `out` so that a product keeps the size of its input."""
    flat, bound = out.data.view(-1), (3 / out.columns) ** 0.5
    noise = _noise(name, min(len(flat), PERIOD))
    if out.scales is None:
        noise = noise * bound
    elif out.fp8:
        noise = (noise * FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        out.scales.fill_(bound / FP8_MAX)
    else:
        noise = (noise + 1) * 127.99
        out.scales.fill_(bound / 2 ** (out.bits - 1))
    pattern = noise.to(flat.device, flat.dtype)
    whole = len(flat) - len(flat) % len(pattern)
    flat[:whole].view(-1, len(pattern)).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])


def _noise(name: str, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
