"""The GEMMs for the block format. One launch computes a matrix and all its tails, each with a loop for its layout.

A `WeightOnlyTile` works as in `weight_only_gemm.py`: the codes' exact values are multiplied, and scales and mins are
applied to the float32 sums. A `GemmTile` dequantises the weights first, as in `gemm.py`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.blocks import BlockLayout
from pagemill.kernels.triton.blocks import block_weights, piece_codes, piece_scales, piece_values, row_words
from pagemill.kernels.triton.dequant_ptx import block_ptx, minus_ones_ptx
from pagemill.kernels.triton.gemm import banded_tile, finish, tail_arguments, tail_gemm, tile_rows, tile_rows_on
from pagemill.kernels.triton.launch import cdiv, dot, launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tiles import GemmTile, WeightOnlyTile
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import MOST_CHAINED, Matrix

# This is the hardware's limit. Without an explicit one, ptxas spills a few registers to fit one more program on an SM.
MOST_REGISTERS = 255


@dataclass(frozen=True)
class Loop:
    """The compile-time constants of one matrix's loop over its columns."""

    layout: BlockLayout
    weight_only: bool
    depth: int
    stages: int
    upcast: str
    minus_ones: str
    waits_for_dots: bool


def loop_for(matrix: Matrix, tile: GemmTile | WeightOnlyTile, dtype: torch.dtype, tuning: Tuning) -> Loop:
    assert matrix.layout and (isinstance(tile, WeightOnlyTile) or tile.split == 1)
    weight_only = isinstance(tile, WeightOnlyTile)
    upcast = block_ptx(matrix.layout, dtype if weight_only else torch.bfloat16)
    minus_ones = minus_ones_ptx(dtype) if weight_only else ""
    return Loop(matrix.layout, weight_only, tile.depth, tile.stages, upcast, minus_ones, tuning.waits_for_dots)


def block_gemm(
    x: Tensor, matrix: Matrix, swiglu: bool, add_to: Tensor | None, tile: GemmTile | WeightOnlyTile, tuning: Tuning
) -> Tensor:
    tokens, columns = x.shape
    parts, rows = [part for part in matrix.chain if part.quantised], tile_rows_on(x, matrix, tile.rows)
    assert len(parts) <= MOST_CHAINED
    outputs = matrix.outputs // 2 if swiglu else matrix.outputs
    out = x.new_empty((tokens, outputs)) if add_to is None else add_to
    tiles, tail = tail_arguments(parts[-1], 16, tile.tokens)
    # With SwiGLU, the program for a tile of the gate also computes that tile of the up projection.
    tiles += sum(cdiv(part.rows, rows) for part in (parts[:1] if swiglu else parts))
    named: dict[str, Any] = {}
    for index in range(MOST_CHAINED):
        part = parts[index] if index < len(parts) else None
        named[f"data{index}"], named[f"rows{index}"] = part and part.data, part and part.rows
        named[f"LOOP{index}"] = part and loop_for(part, tile, x.dtype, tuning)
    launch(
        _block_gemm, (cdiv(tokens, tile.tokens) * tiles,),
        x, out=out, tokens=tokens, outputs=outputs, tiles=tiles,  # [tokens, columns] -> [tokens, outputs]
        bias=matrix.bias, **named, **tail,
        COLUMNS=columns, SWIGLU=swiglu, ADD=add_to is not None, TOKENS=tile.tokens, ROWS=rows,
        num_warps=tile.warps, maxnreg=MOST_REGISTERS, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _block_gemm(
    x, out, tokens, outputs, tiles, bias, data0, rows0, data1, rows1, data2, rows2, data3, rows3, tail,
    LOOP0: tl.constexpr, LOOP1: tl.constexpr, LOOP2: tl.constexpr, LOOP3: tl.constexpr,
    TAIL: tl.constexpr, TAIL_ROWS: tl.constexpr, TAIL_DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr, SWIGLU: tl.constexpr, ADD: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token, tile = banded_tile(tokens, tiles, TOKENS)
    await_inputs(HOLD_NEXT=True)
    if SWIGLU and LOOP1 is None:
        row = tile_rows(tile * (ROWS // 2), outputs, ROWS, True)
        total = block_sums(x, data0, row, token, tokens, LOOP0)
        finish(total, bias, out, row, tile * (ROWS // 2), token, tokens, outputs, True, False)
    elif SWIGLU:
        row = tile_rows(tile * ROWS, outputs, ROWS, False)
        total = swiglu_sums(x, data0, data1, row, token, tokens, LOOP0, LOOP1)
        finish(total, None, out, row, tile * ROWS, token, tokens, outputs, False, False)
    else:
        if TAIL > 0:
            TAIL_TILES: tl.constexpr = (TAIL + TAIL_ROWS - 1) // TAIL_ROWS
            if tile < TAIL_TILES:
                tail_gemm(x, tail, out, tile, token, tokens, outputs - TAIL, COLUMNS, TAIL, TAIL_ROWS, TAIL_DEPTH)
            tile -= TAIL_TILES
        tile, out = _part(x, data0, rows0, bias, out, outputs, tile, token, tokens, LOOP0, ROWS, ADD)
        tile, out = _part(x, data1, rows1, None, out, outputs, tile, token, tokens, LOOP1, ROWS, ADD)
        tile, out = _part(x, data2, rows2, None, out, outputs, tile, token, tokens, LOOP2, ROWS, ADD)
        _part(x, data3, rows3, None, out, outputs, tile, token, tokens, LOOP3, ROWS, ADD)


@triton.jit
def _part(
    x, data, rows, bias, out, outputs, tile, token, tokens, LOOP: tl.constexpr, ROWS: tl.constexpr, ADD: tl.constexpr
):
    """Computes tile number `tile` of one matrix, if it has such a tile. Returns `tile` and `out` for the next one."""
    if LOOP is not None:
        first = tile * ROWS
        if (first >= 0) & (first < rows):
            row = tile_rows(first, rows, ROWS, False)
            total = block_sums(x, data, row, token, tokens, LOOP)
            finish(total, bias, out + token * (outputs - rows), row, first, token, tokens, rows, False, ADD)
        tile, out = tile - tl.cdiv(rows, ROWS), out + rows
    return tile, out


@triton.jit
def swiglu_sums(x, gate, up, row, token, tokens, GATE: tl.constexpr, UP: tl.constexpr):
    """Like `block_sums`, with SwiGLU over a gate and an up projection that differ in layout."""
    gates = block_sums(x, gate, row, token, tokens, GATE)
    return gates * tl.sigmoid(gates) * block_sums(x, up, row, token, tokens, UP)


@triton.jit
def block_sums(x, data, row, token, tokens, LOOP: tl.constexpr):
    """Multiplies matrix rows `row` [rows, 1] by rows `token` [1, lanes] of `x` -> float32 [rows, lanes]."""
    if LOOP.weight_only:
        total = _weight_only_sums(x, data, row, token, tokens, LOOP)
    else:
        total = _dequantised_sums(x, data, row, token, tokens, LOOP)
    return total


@triton.jit
def _weight_only_sums(x, data, row, token, tokens, LOOP: tl.constexpr):
    # triton 3.6 passes a constant's attribute to a function only once it is declared a constant itself.
    LAYOUT: tl.constexpr = LOOP.layout
    UPCAST: tl.constexpr = LOOP.upcast
    MINUS_ONES: tl.constexpr = LOOP.minus_ones
    PIECES: tl.constexpr = LOOP.depth // 32
    words, piece = row_words(data, row, LAYOUT), tl.arange(0, PIECES)[:, None, None]
    x += token * LAYOUT.columns + piece * 32 + tl.arange(0, 16)[:, None]
    total = tl.zeros((PIECES, row.shape[0], token.shape[1]), tl.float32)
    for step in tl.range((LAYOUT.columns + LOOP.depth - 1) // LOOP.depth, num_stages=LOOP.stages):
        inside = (step * PIECES + piece < LAYOUT.columns // 32) | (LAYOUT.columns % LOOP.depth == 0)
        low_inputs = tl.load(x + step * LOOP.depth, inside & (token < tokens), 0.0)
        high_inputs = tl.load(x + step * LOOP.depth + 16, inside & (token < tokens), 0.0)
        low_codes, high_codes = piece_codes(words, step, LAYOUT, PIECES)
        low_codes, high_codes = _by_piece(low_codes), _by_piece(high_codes)
        low_factor, low_offset, high_factor, high_offset = piece_scales(words, step, LAYOUT, PIECES)
        low, high = piece_values(low_codes, high_codes, UPCAST, low_inputs)
        total = _add_products(total, low, high, low_inputs, high_inputs, low_factor, high_factor, LAYOUT.group)
        # A group's offset multiplies the sum of its inputs.
        if LAYOUT.mins:
            minus, _ = piece_values(low_codes, high_codes, MINUS_ONES, low_inputs)
            total = _add_products(total, minus, minus, low_inputs, high_inputs, low_offset, high_offset, LAYOUT.group)
    return tl.sum(total, 0)


@triton.jit
def _add_products(total, low, high, low_inputs, high_inputs, low_factor, high_factor, GROUP: tl.constexpr):
    if GROUP == 32:
        total += dot(high, high_inputs, dot(low, low_inputs)) * _by_piece(low_factor)
    else:
        total += dot(low, low_inputs) * _by_piece(low_factor)
        total += dot(high, high_inputs) * _by_piece(high_factor)
    return total


@triton.jit
def _by_piece(tile):
    """[rows, pieces, n] -> [pieces, rows, n], since each piece is one dot of a batch."""
    return tl.permute(tile, (1, 0, 2))


@triton.jit
def _dequantised_sums(x, data, row, token, tokens, LOOP: tl.constexpr):
    LAYOUT: tl.constexpr = LOOP.layout
    UPCAST: tl.constexpr = LOOP.upcast
    COLUMNS: tl.constexpr = LAYOUT.columns
    DEPTH: tl.constexpr = LOOP.depth
    total = tl.zeros((row.shape[0], token.shape[1]), tl.float32)
    for step in tl.range((COLUMNS + DEPTH - 1) // DEPTH, num_stages=LOOP.stages):
        column = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        inside = (token < tokens) & ((column < COLUMNS) | (COLUMNS % DEPTH == 0))
        inputs = tl.load(x + token * COLUMNS + column, inside, 0.0)
        total = dot(block_weights(data, row, step, LAYOUT, UPCAST, DEPTH).to(inputs.dtype), inputs, total)
        # Using the sum makes Triton wait for the dot, as in `tile_sums`.
        if LOOP.waits_for_dots:
            total = tl.where(step >= 0, total, 1.0)
    return total
