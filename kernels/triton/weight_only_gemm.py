"""The weight-only GEMM: a few tokens times int8, int4 or FP8 weights, in so few instructions that it is memory-bound.

A *piece* is a run of columns that share a scale. The scale multiplies the piece's sum instead of each weight, so a
weight only has to be upcast (`dequant_ptx.py`). Each step is a batch of small dots, one per piece, spread over the
warps.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.dequant_ptx import ones_ptx, upcast_ptx
from pagemill.kernels.triton.gemm import finish, tail_arguments, tail_gemm, tile_rows, tile_rows_on
from pagemill.kernels.triton.launch import cdiv, dot, launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tiles import WeightOnlyTile
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Matrix

LONGEST_PIECE = 128
# Without an explicit limit, ptxas spills a few registers to fit one more program on an SM.
REGISTERS = 232


def weight_only_gemm(
    x: Tensor, matrix: Matrix, swiglu: bool, add_to: Tensor | None, tile: WeightOnlyTile, tuning: Tuning
) -> Tensor:
    """Launches the weight-only GEMM. `x` is 16-bit [tokens, columns], and the tile holds all its tokens."""
    tokens, columns = x.shape
    width = matrix.rows // 2 if swiglu else matrix.rows
    assert tokens <= tile.tokens
    out = x.new_empty((tokens, width + matrix.tail_rows)) if add_to is None else add_to
    piece, rows = math.gcd(matrix.group, LONGEST_PIECE, tile.depth // tile.warps), tile_rows_on(x, matrix, tile.rows)
    tail_tiles, tail = tail_arguments(matrix, 16, tile.tokens)
    launch(
        _weight_only_gemm, (tail_tiles + cdiv(matrix.rows, rows),),
        x, out=out, tokens=tokens, width=width,  # [tokens, columns] -> [tokens, width | Matrix.tail]
        data=matrix.data, scales=matrix.scales, zeros=matrix.zeros, bias=matrix.bias,
        BLOCK_ROWS=matrix.block_rows, **tail,
        COLUMNS=columns, BITS=matrix.bits, GROUP=matrix.group, SWIGLU=swiglu, ADD=add_to is not None,
        UPCAST=upcast_ptx(matrix.format, x.dtype), ONES=ones_ptx(matrix.format, x.dtype),
        TOKENS=tile.tokens, ROWS=rows, PIECES=tile.depth // piece, PIECE=piece, STAGES=tile.stages,
        num_warps=tile.warps, maxnreg=REGISTERS, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _weight_only_gemm(
    x, data, scales, zeros, bias, out, tokens, width, tail,
    TAIL: tl.constexpr, TAIL_ROWS: tl.constexpr, TAIL_DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, UPCAST: tl.constexpr,
    ONES: tl.constexpr, SWIGLU: tl.constexpr, ADD: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    TAIL_TILES: tl.constexpr = (TAIL + TAIL_ROWS - 1) // TAIL_ROWS if TAIL else 0
    first = (tl.program_id(0) - TAIL_TILES) * (ROWS // 2 if SWIGLU else ROWS)
    row, token = tile_rows(first, width, ROWS, SWIGLU), tl.arange(0, TOKENS)[None, :]
    if TAIL > 0:
        await_inputs(HOLD_NEXT=True)
        if first < 0:
            tail_gemm(x, tail, out, tl.program_id(0), token, tokens, width, COLUMNS, TAIL, TAIL_ROWS, TAIL_DEPTH)
            return
    total = weight_only_sums(
        x, data, scales, zeros, row, token, tokens,
        COLUMNS, BITS, GROUP, BLOCK_ROWS, UPCAST, ONES, PIECES, PIECE, STAGES, AWAIT=TAIL == 0,
    )  # fmt: skip
    finish(total, bias, out, row, first, token, tokens, width, SWIGLU, ADD, TAIL)


@triton.jit
def weight_only_sums(
    x, data, scales, zeros, row, token, tokens,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, UPCAST: tl.constexpr,
    ONES: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr, AWAIT: tl.constexpr,
):  # fmt: skip
    """Multiplies matrix rows `row` [rows, 1] by rows `token` [1, lanes] of `x` -> float32 [rows, lanes]."""
    DEPTH: tl.constexpr = PIECES * PIECE
    # This is the first column of each run of columns that share a scale.
    piece = tl.arange(0, PIECES)[:, None, None] * PIECE
    PIECE_BYTES: tl.constexpr = PIECE * BITS // 8
    data += row * (COLUMNS * BITS // 8) + (piece // PIECE * PIECE_BYTES + tl.arange(0, PIECE_BYTES)[None, :])
    x += token * COLUMNS + piece + tl.arange(0, PIECE)[:, None]
    total = tl.zeros((PIECES, row.shape[0], token.shape[1]), tl.float32)
    if AWAIT:
        await_inputs(HOLD_NEXT=True)

    for step in tl.range((COLUMNS + DEPTH - 1) // DEPTH, num_stages=STAGES):
        inside = (step * DEPTH + piece < COLUMNS) | (COLUMNS % DEPTH == 0)
        codes = tl.load(data + step * (DEPTH * BITS // 8), inside, 0)
        inputs = tl.load(x + step * DEPTH, inside & (token < tokens), 0.0)
        if scales.dtype.element_ty == tl.float32:
            scale = _of_group(scales, row // BLOCK_ROWS, step, piece, inside, COLUMNS, GROUP, DEPTH, 1)
            scale = scale.to(tl.float32, bitcast=True)
        else:
            scale = _of_group(scales, row, step, piece, inside, COLUMNS, GROUP, DEPTH, 2)
            scale = scale.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        sums = dot(_upcast(codes, UPCAST, inputs, BITS), inputs)
        # The zero point is applied to the sum. Subtracting it from each weight would go through shared memory.
        if zeros is not None:
            zero = _of_group(zeros, row, step, piece, inside, COLUMNS, GROUP, DEPTH, 4) & 255
            shift = (zero | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2.0 ** (BITS - 1))
            sums -= shift * dot(_upcast(codes, ONES, inputs, BITS), inputs)
        total += sums * scale
    return tl.sum(total, 0)


@triton.jit
def _upcast(codes, ASSEMBLY: tl.constexpr, like, BITS: tl.constexpr):
    if BITS == 4:
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,=r,=r,r", [codes], (like.dtype, like.dtype), True, 4)
        weights = tl.reshape(tl.join(low, high), (codes.shape[0], codes.shape[1], 2 * codes.shape[2]))
    else:
        weights = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [codes], like.dtype, True, 4)
    return weights


@triton.jit
def _of_group(
    table, row, step, piece, inside,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, PER_WORD: tl.constexpr,
):  # fmt: skip
    """Loads each piece's entry of `table` [rows, groups] into the low bits of an int32 [pieces, rows, 1].

    Triton does not prefetch loads of under four bytes, so this reads the aligned word that holds the entry.
    """
    words = table.to(tl.pointer_type(tl.int32))
    # In this case, the entry's position within its word is the same in every loop iteration.
    if DEPTH % (GROUP * PER_WORD) == 0:
        index = row * (COLUMNS // GROUP) + piece // GROUP
        words += step * (DEPTH // (GROUP * PER_WORD))
    else:
        index = row * (COLUMNS // GROUP) + (step * DEPTH + piece) // GROUP
    word = tl.load(words + (index >> PER_WORD // 2), inside, 0)
    return word >> (index.to(tl.int32) & PER_WORD - 1) * (32 // PER_WORD)
