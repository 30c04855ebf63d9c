"""Kernels that process each token independently: the embedding, the RMS norm and SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.blocks import block_weights, layout_arguments
from pagemill.kernels.triton.e4m3 import e4m3
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix, Norm

# One program handles this many columns, which is 16 bytes for each thread.
COLUMNS = 1024


def warps_for(width: int) -> int:
    return min(max(power_of_two(width) // 512, 1), 16)


def embed(tokens: Tensor, matrix: Matrix, dtype: torch.dtype, tuning: Tuning) -> Tensor:
    out = tokens.new_empty((len(tokens), matrix.columns), dtype=dtype)
    launch(
        _embed, (len(tokens), cdiv(matrix.columns, COLUMNS)),
        tokens, data=matrix.data, scales=matrix.scales, zeros=matrix.zeros, out=out,  # [tokens] -> [tokens, columns]
        WIDTH=matrix.columns, BITS=matrix.bits, FP8=matrix.fp8, GROUP=matrix.group, BLOCK=COLUMNS,
        BLOCK_ROWS=matrix.block_rows, **layout_arguments(matrix), launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _embed(
    tokens, data, scales, zeros, out, WIDTH: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, LAYOUT: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.load(tokens + index)
    if LAYOUT is None:
        value = matrix_items(data, scales, zeros, row, column, inside, WIDTH, BITS, FP8, GROUP, BLOCK_ROWS)
    else:
        value = block_weights(data, tl.full((1, 1), row, tl.int32), tl.program_id(1), LAYOUT, UPCAST, BLOCK)
        value = tl.reshape(value, (BLOCK,))
    tl.store(out + index * WIDTH + column, value, inside)


@triton.jit
def matrix_items(
    data, scales, zeros, row, column, inside,
    WIDTH: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Returns the dequantised weights at `row` and `column`, as float32."""
    at = row.to(tl.int64) * WIDTH + column
    if BITS == 0:
        value = tl.load(data + at, inside).to(tl.float32)
    elif FP8:
        scale = tl.load(scales + row // BLOCK_ROWS * (WIDTH // GROUP) + column // GROUP, inside)
        value = e4m3(tl.load(data + at, inside).to(tl.int32)) * scale
    else:
        code = tl.load(data + at * BITS // 8, inside).to(tl.int32) >> (column * BITS % 8) & (1 << BITS) - 1
        code -= 1 << BITS - 1 if zeros is None else tl.load(zeros + at // GROUP, inside).to(tl.int32)
        value = code.to(tl.float32) * tl.load(scales + at // GROUP, inside).to(tl.float32)
    return value


def norm(x: Tensor, norm: Norm, tuning: Tuning) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    launch(
        _norm, (tokens,), x, weight=norm.weight, out=out, eps=norm.eps,
        WIDTH=width, BLOCK=power_of_two(width), num_warps=warps_for(width), launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit
def _norm(x, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    value = tl.load(x + at, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, normed(value, weight, eps, column, WIDTH), column < WIDTH)


@triton.jit
def normed(x, weight, eps, column, WIDTH: tl.constexpr):
    # The weight is loaded before the reduction, so that the two latencies overlap.
    scale = tl.load(weight + column, column < WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale


def swiglu(gate_up: Tensor, tuning: Tuning) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((tokens, width))
    launch(
        _swiglu, (tokens, cdiv(width, COLUMNS)),
        gate_up, out=out, width=width, BLOCK=COLUMNS, launch_pdl=tuning.pdl,  # [tokens, gate | up]
    )  # fmt: skip
    return out


@triton.jit
def _swiglu(gate_up, out, width, BLOCK: tl.constexpr):
    await_inputs()
    first = tl.program_id(0).to(tl.int64) * width
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * first + column, column < width).to(tl.float32)
    up = tl.load(gate_up + 2 * first + width + column, column < width).to(tl.float32)
    tl.store(out + first + column, gate * tl.sigmoid(gate) * up, column < width)
