"""The general tensor-core GEMM, for quantised weights and for results that must not depend on the batch.

The weights are the left operand. Tensor cores take that operand from registers, where it is dequantised, and it lets a
tile hold as few as 8 tokens. With few tokens, small tiles keep every SM reading, and a program's warps split the
columns among them, so that no second launch has to add up partial sums.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.e4m3 import e4m3
from pagemill.kernels.triton.launch import cdiv, dot, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tiles import GemmTile
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix

# This many token tiles pass over the weights together, so that both operands stay in L2.
BAND = tl.constexpr(8)
# One loop iteration over a matrix's unquantised rows (`Matrix.tail`) loads at most this many bytes of either operand.
TAIL_BYTES = 8192
# The interpreter's time grows with the number of programs, and with a GPU's tiles an output head would take minutes.
INTERPRETED_ROWS = 2048


def gemm(
    x: Tensor, matrix: Matrix, swiglu: bool, add_to: Tensor | None, tile: GemmTile, tuning: Tuning,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Launches the general GEMM. `out` may have another dtype than `x`."""
    tokens, columns = x.shape
    width = matrix.rows // 2 if swiglu else matrix.rows
    rows = tile_rows_on(x, matrix, tile.rows)
    if out is None:
        out = x.new_empty((tokens, width + matrix.tail_rows)) if add_to is None else add_to
    tail_tiles, tail = tail_arguments(matrix, rows, tile.tokens)
    launch(
        _gemm, (cdiv(tokens, tile.tokens) * (tail_tiles + cdiv(matrix.rows, rows)),),
        x, out=out, tokens=tokens, width=width,  # [tokens, columns] -> [tokens, width | Matrix.tail]
        data=matrix.data, scales=matrix.scales, zeros=matrix.zeros, bias=matrix.bias,
        BLOCK_ROWS=matrix.block_rows, **tail,
        COLUMNS=columns, BITS=matrix.bits, FP8=matrix.fp8, GROUP=matrix.group, PIECE=math.gcd(matrix.group, tile.depth),
        SWIGLU=swiglu, ADD=add_to is not None, TOKENS=tile.tokens, ROWS=rows, DEPTH=tile.depth, SPLIT=tile.split,
        WAIT=matrix.quantised and tuning.waits_for_dots, num_warps=tile.warps, num_stages=tile.stages,
        launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


def tile_rows_on(x: Tensor, matrix: Matrix, rows: int) -> int:
    return INTERPRETED_ROWS if x.is_cpu and matrix.rows >= 16 * INTERPRETED_ROWS else rows


def tail_arguments(matrix: Matrix, rows: int, tokens: int) -> tuple[int, dict[str, Any]]:
    """Returns how many tiles of `rows` by `tokens` cover `Matrix.tail`, and the arguments for `tail_gemm`."""
    if matrix.tail is None:
        return 0, {"tail": None, "TAIL": 0, "TAIL_ROWS": 0, "TAIL_DEPTH": 0}
    rows = max(16, min(rows, power_of_two(matrix.tail_rows)))
    depth = min(max(TAIL_BYTES // max(tokens, rows) // matrix.tail.data.element_size(), 16), 256)
    named = {"tail": matrix.tail.data, "TAIL": matrix.tail_rows, "TAIL_ROWS": rows, "TAIL_DEPTH": depth}
    return cdiv(matrix.tail_rows, rows), named


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, data, scales, zeros, bias, out, tokens, width, tail,
    TAIL: tl.constexpr, TAIL_ROWS: tl.constexpr, TAIL_DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, PIECE: tl.constexpr,
    SWIGLU: tl.constexpr, ADD: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr, WAIT: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = ROWS // 2 if SWIGLU else ROWS
    TAIL_TILES: tl.constexpr = (TAIL + TAIL_ROWS - 1) // TAIL_ROWS if TAIL else 0
    token, tile = banded_tile(tokens, TAIL_TILES + tl.cdiv(width, OUTPUTS), TOKENS)
    first = (tile - TAIL_TILES) * OUTPUTS
    row = tile_rows(first, width, ROWS, SWIGLU)
    await_inputs(HOLD_NEXT=True)
    if TAIL > 0:  # noqa: SIM102
        if tile < TAIL_TILES:
            tail_gemm(x, tail, out, tile, token, tokens, width, COLUMNS, TAIL, TAIL_ROWS, TAIL_DEPTH)
            return
    total = tile_sums(
        x, data, scales, zeros, row, token, tokens, COLUMNS, BITS, FP8, GROUP, BLOCK_ROWS, PIECE, DEPTH, SPLIT, WAIT
    )
    finish(total, bias, out, row, first, token, tokens, width, SWIGLU, ADD, TAIL)


@triton.jit
def tile_sums(
    x, data, scales, zeros, row, token, tokens,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    PIECE: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr, WAIT: tl.constexpr,
):  # fmt: skip
    """Multiplies matrix rows `row` [rows, 1] by rows `token` [1, lanes] of `x` -> float32 [rows, lanes]."""
    ROWS: tl.constexpr = row.shape[0]
    TOKENS: tl.constexpr = token.shape[1]
    EVEN: tl.constexpr = COLUMNS % (SPLIT * DEPTH) == 0
    if SPLIT > 1:
        part = tl.arange(0, SPLIT)[:, None, None]
        total = tl.zeros((SPLIT, ROWS, TOKENS), tl.float32)
    else:
        part = 0
        total = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(0, (COLUMNS + DEPTH - 1) // DEPTH, SPLIT):
        column = (step + part) * DEPTH + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(x + token * COLUMNS + column, (token < tokens) & ((column < COLUMNS) | EVEN), 0.0)
        if BITS == 0:
            weights = _slab(data, row, step + part, DEPTH, 1, COLUMNS, EVEN)
        else:
            weights = dequantised(
                data, scales, zeros, row, step + part, COLUMNS, BITS, FP8, GROUP, PIECE, DEPTH, EVEN, BLOCK_ROWS
            )
        total = dot(weights.to(inputs.dtype), inputs, total)
        # Reading the accumulator here makes Triton wait for the dot. The `tl.where` itself is optimised away
        # afterwards.
        if WAIT:
            total = tl.where(step >= 0, total, 1.0)
    if SPLIT > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit
def banded_tile(tokens, row_tiles, TOKENS: tl.constexpr):
    """Returns this program's tokens, int64 [1, TOKENS], and the index of its tile of rows."""
    in_band = BAND * row_tiles
    band, within = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band * BAND, BAND)
    return ((band * BAND + within % height) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :], within // height


@triton.jit
def tail_gemm(
    x, tail, out, tile, token, tokens, width,
    COLUMNS: tl.constexpr, TAIL: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes one tile of `Matrix.tail`. Its dense rows have the most bytes to read, so they come first in a grid."""
    EVEN: tl.constexpr = COLUMNS % DEPTH == 0
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, token.shape[1]), tl.float32)
    for step in tl.range((COLUMNS + DEPTH - 1) // DEPTH, num_stages=3):
        column = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(x + token * COLUMNS + column, (token < tokens) & ((column < COLUMNS) | EVEN), 0.0)
        weights = _slab(tail, tl.minimum(row, TAIL - 1), step, DEPTH, 1, COLUMNS, EVEN)
        total = dot(weights.to(inputs.dtype), inputs, total)
    tl.store(out + token * (width + TAIL) + width + row, total, (token < tokens) & (row < TAIL))


@triton.jit
def tile_rows(first, width, ROWS: tl.constexpr, SWIGLU: tl.constexpr):
    """Returns the matrix rows, int64 [ROWS, 1], for the outputs from `first`. With SwiGLU, up rows follow gate rows."""
    OUTPUTS: tl.constexpr = ROWS // 2 if SWIGLU else ROWS
    lane = tl.arange(0, ROWS)
    return (tl.minimum(first + lane % OUTPUTS, width - 1) + lane // OUTPUTS * width).to(tl.int64)[:, None]


@triton.jit
def finish(
    total, bias, out, row, first, token, tokens, width, SWIGLU: tl.constexpr, ADD: tl.constexpr, TAIL: tl.constexpr = 0
):
    """Applies the bias, SwiGLU and residual to float32 sums [rows, tokens], and stores to [tokens, width + TAIL]."""
    OUTPUTS: tl.constexpr = total.shape[0] // 2 if SWIGLU else total.shape[0]
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    if SWIGLU:
        gate, up = tl.split(tl.permute(tl.reshape(total, (2, OUTPUTS, total.shape[1])), (1, 2, 0)))
        total = gate * tl.sigmoid(gate) * up
    output = first + tl.arange(0, OUTPUTS)[:, None]
    target, inside = out + token * (width + TAIL) + output, (token < tokens) & (output < width)
    if ADD:
        total += tl.load(target, inside).to(tl.float32)
    tl.store(target, total, inside)


@triton.jit
def _slab(table, row, index, SIZE: tl.constexpr, REPEAT: tl.constexpr, LENGTH: tl.constexpr, EVEN: tl.constexpr):
    """Loads the `index`-th SIZE items of each row of `table`, as if each of its LENGTH items occurred REPEAT times."""
    at = index * SIZE + tl.arange(0, SIZE)[None, :]
    if REPEAT > 1:
        at //= REPEAT
    return tl.load(table + row * LENGTH + at, (at < LENGTH) | EVEN, 0.0)


@triton.jit
def dequantised(
    data, scales, zeros, row, index,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, PIECE: tl.constexpr,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Returns exact float32 weights [..., rows, DEPTH]. PIECE consecutive columns share a scale."""
    packed = _slab(data, row, index, DEPTH * BITS // 8, 1, COLUMNS * BITS // 8, EVEN)
    scale = _slab(scales, row // BLOCK_ROWS, index, DEPTH // PIECE, GROUP // PIECE, COLUMNS // GROUP, EVEN)
    scale = scale.to(tl.float32)
    codes = tl.reshape(packed, scale.shape + [PIECE * BITS // 8]).to(tl.int32)  # noqa: RUF005
    if FP8:
        weights = e4m3(codes) * tl.expand_dims(scale, -1)
    else:
        if zeros is None:
            zero = 2.0 ** (BITS - 1)
        else:
            zero = _slab(zeros, row, index, DEPTH // PIECE, GROUP // PIECE, COLUMNS // GROUP, EVEN)
            zero = tl.expand_dims(zero.to(tl.float32), -1)
        # Integer-to-float conversion is slow on a GPU. A bitcast is free, and gives the integer times 2**-149.
        scale, zero = tl.expand_dims(scale * 2.0**23, -1), zero * 2.0**-23
        weights = ((codes & (1 << BITS) - 1).to(tl.float32, bitcast=True) * 2.0**126 - zero) * scale
        if BITS == 4:
            weights = tl.join(weights, ((codes & 240).to(tl.float32, bitcast=True) * 2.0**122 - zero) * scale)
    return tl.reshape(weights, packed.shape[:-1] + [DEPTH])  # noqa: RUF005
