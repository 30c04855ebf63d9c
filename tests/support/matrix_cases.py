"""Matrices of each format, for the tests of the CPU kernels."""

import torch

from pagemill.engine.tuning.selftest.cases import make_block_matrix
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES
from pagemill.kernels.blocks import E2M1_VALUES, BlockLayout
from pagemill.kernels.weights import Matrix, MatrixFormat

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [(bits, group, zeros) for bits in (8, 4) for group, zeros in ((32, False), (64, True), (192, False))]
FP8_GROUPS = {"fp8 by rows": 1, "fp8 in groups": 3}
QUANTISED = [*INTEGERS, *FP8_GROUPS]
BLOCKS = [*BLOCK_TYPES, "NVFP4"]


def make_matrix(kind, rows, columns=192, bias=False):
    offsets = torch.randn(rows) if bias else None
    if kind in FLOATS:
        return Matrix((torch.randn(rows, columns) / columns**0.5).to(kind), bias=offsets)
    if kind in FP8_GROUPS:
        codes = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        return Matrix(codes, MatrixFormat.FP8, torch.randn(rows, FP8_GROUPS[kind]) / 2000, bias=offsets)
    if kind == "NVFP4":
        return make_block_matrix(rows, BlockLayout(columns, 4, 16, columns, "e4m3", table=E2M1_VALUES))
    if kind in BLOCK_TYPES:
        return make_block_matrix(rows, BLOCK_TYPES[kind].layout(columns))
    bits, group, zeros = kind
    return Matrix(
        torch.randint(256, (rows, columns * bits // 8), dtype=torch.uint8),
        MatrixFormat.integer(bits),
        (torch.randn(rows, columns // group) / 2**bits / columns**0.5).half(),
        torch.randint(2**bits, (rows, columns // group), dtype=torch.uint8) if zeros else None,
        offsets,
    )


def quantised_activations(x):
    groups = x.unflatten(1, (-1, 32))
    most = groups.abs().amax(-1, keepdim=True)
    return ((groups * (torch.tensor(127.0) / most)).round() * (most / 127)).flatten(1)
