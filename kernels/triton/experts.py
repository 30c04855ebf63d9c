"""The grouped GEMMs of a mixture of experts: the dense GEMMs' loops, over tiles of tokens that share an expert.

The grid covers the most tiles that the step's tokens could need, and a program whose tile is empty returns at once. So
one CUDA graph serves any routing, and reads only the chosen experts. Each (token, expert) pair has its own output row,
and a last launch adds the rows in order, so that no sum depends on the batch or on the order of programs.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.block_gemm import MOST_REGISTERS, block_sums, loop_for, swiglu_sums
from pagemill.kernels.triton.dequant_ptx import ones_ptx, upcast_ptx
from pagemill.kernels.triton.fp8_gemm import FP8, can_use_fp8, fp8_sums, rounded
from pagemill.kernels.triton.gemm import finish, tile_rows, tile_sums
from pagemill.kernels.triton.launch import cdiv, launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.routing import Groups, group
from pagemill.kernels.triton.tiles import Fp8Tile, GemmTile, WeightOnlyTile
from pagemill.kernels.triton.token_ranges import UNGROUPED_TOKENS
from pagemill.kernels.triton.tuning import FP8_EXPERT_TILES, Tuning
from pagemill.kernels.triton.weight_only_gemm import LONGEST_PIECE, REGISTERS, weight_only_sums
from pagemill.kernels.weights import FP8_BLOCK, Experts, Matrix

# One program of `_add_experts` sums this many columns, which is 16 bytes for each thread.
COLUMNS = 1024
Tile = GemmTile | WeightOnlyTile | Fp8Tile


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...], add_to: Tensor, tuning: Tuning
) -> Tensor:
    (tokens, width), slots = x.shape, ids.shape[1]
    results = x.new_empty((tokens * slots, width))
    for stack in stacks:
        up = gate_up_tile(stack, tokens, x.dtype, tuning)
        down = tuning.expert_tile(stack.down.format, False, tokens, x.element_size())
        groups = group(ids, stack, up.tokens, tuning) if tokens > UNGROUPED_TOKENS else None
        activated = x.new_empty((tokens * slots, stack.down.columns))
        _gemm(x, stack.gate_up, activated, ids, stack, groups, up, tuning)
        _gemm(activated, stack.down, results, ids, stack, groups, down, tuning)
    launch(
        _add_experts, (tokens, cdiv(width, COLUMNS)), results, ids=ids, weights=weights, out=add_to,
        WIDTH=width, SLOTS=slots, BLOCK=COLUMNS, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return add_to


def gate_up_tile(stack: Experts, tokens: int, dtype: torch.dtype, tuning: Tuning) -> Tile:
    """Returns the tile for the experts' `gate_up` GEMM.

    Only `gate_up` uses FP8 arithmetic: it is two thirds of the work, and its input is quantised only once.
    """
    matrix, tile = stack.gate_up, tuning.expert_tile(stack.gate_up.format, True, tokens, dtype.itemsize)
    within_blocks = stack.down.columns % matrix.block_rows == 0
    return FP8_EXPERT_TILES.get(tile.tokens, tile) if can_use_fp8(matrix, dtype, tuning) and within_blocks else tile


def _gemm(
    x: Tensor, matrix: Matrix, out: Tensor, ids: Tensor, stack: Experts, groups: Groups | None,
    tile: Tile, tuning: Tuning,
) -> None:  # fmt: skip
    """Launches one grouped GEMM.

    `out` has a row for each (token, expert) pair. So has `x`, except in `gate_up`, where it has one per token.
    """
    tokens, slots = ids.shape
    assert tile.tokens == groups.tile_pairs.shape[1] if groups else tile.tokens >= tokens
    tiles = len(groups.tile_sizes) if groups else tokens * len(stack.slots)
    loop: dict[str, Any] = dict.fromkeys(("code_scales", "DEPTH", "PIECE", "UPCAST", "ONES", "SPLIT", "WAIT"))
    loop |= {"data": matrix.data, "padded": 0, "up": None, "LOOP": None, "UP_LOOP": None}
    if isinstance(tile, Fp8Tile):
        x, code_scales = rounded(x, FP8_BLOCK, tuning)
        loop |= {"data": matrix.data.view(FP8), "code_scales": code_scales, "padded": len(x)}
    elif matrix.layout:
        loop |= {"LOOP": loop_for(matrix, tile, x.dtype, tuning), "maxnreg": MOST_REGISTERS}
        if matrix.tail:
            loop |= {"up": matrix.tail.data, "UP_LOOP": loop_for(matrix.tail, tile, x.dtype, tuning)}
    elif isinstance(tile, WeightOnlyTile):
        loop |= {"UPCAST": upcast_ptx(matrix.format, x.dtype), "ONES": ones_ptx(matrix.format, x.dtype)}
        piece = math.gcd(matrix.group, LONGEST_PIECE, tile.depth // tile.warps)
        loop |= {"DEPTH": tile.depth, "PIECE": piece, "maxnreg": REGISTERS}
    else:
        loop |= {"DEPTH": tile.depth, "PIECE": math.gcd(matrix.group, tile.depth), "SPLIT": tile.split}
        loop |= {"WAIT": matrix.quantised and tuning.waits_for_dots, "num_stages": tile.stages}
    launch(
        _expert_gemm, (tiles * cdiv(matrix.rows // stack.count, tile.rows),),
        x, scales=matrix.scales, zeros=matrix.zeros, out=out, ids=ids, tokens=tokens,
        first_expert=stack.first, **(groups._asdict() if groups else dict.fromkeys(Groups._fields)),
        SLOTS=slots, FIRST_SLOT=stack.slots.start, STOP_SLOT=stack.slots.stop,
        COLUMNS=matrix.columns, WIDTH=out.shape[1], SWIGLU=matrix is stack.gate_up,
        BITS=matrix.bits, FP8=matrix.fp8, GROUP=matrix.group, BLOCK_ROWS=matrix.block_rows,
        TOKENS=tile.tokens, ROWS=tile.rows, STAGES=tile.stages, **loop,
        num_warps=tile.warps, launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "first_expert", "padded"])
def _expert_gemm(
    x, data, scales, zeros, out, ids, tokens, first_expert, tile_experts, tile_sizes, tile_pairs, code_scales, padded,
    up, LOOP: tl.constexpr, UP_LOOP: tl.constexpr,
    SLOTS: tl.constexpr, FIRST_SLOT: tl.constexpr, STOP_SLOT: tl.constexpr,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, SWIGLU: tl.constexpr,
    BITS: tl.constexpr, FP8: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    UPCAST: tl.constexpr, ONES: tl.constexpr, PIECE: tl.constexpr, SPLIT: tl.constexpr, WAIT: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = ROWS // 2 if SWIGLU and UP_LOOP is None else ROWS
    ROW_TILES: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    # Adjacent programs share their tokens, and an expert's tiles are consecutive, so both operands stay in L2.
    tile, first = tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES * OUTPUTS
    # An idle lane gets the out-of-range index `pairs`, so its loads and stores are masked.
    lane, pairs = tl.arange(0, TOKENS)[None, :], tokens * SLOTS
    await_inputs(HOLD_NEXT=True)

    # When tokens are not grouped by expert, each (token, expert) pair has its own program. The first program of each
    # expert computes all of that expert's pairs.
    if tile_pairs is None:
        own = tile % tokens * SLOTS + FIRST_SLOT + tile // tokens
        expert, pair = tl.load(ids + own), tl.zeros_like(lane) + pairs
        for slot in tl.static_range(FIRST_SLOT, STOP_SLOT):
            named = tl.load(ids + lane * SLOTS + slot, lane < tokens, -1)
            pair = tl.where(named == expert, lane * SLOTS + slot, pair)
        works = (expert >= 0) & (tl.min(pair) == own)
    else:
        expert, size = tl.load(tile_experts + tile), tl.load(tile_sizes + tile)
        pair = tl.where(lane < size, tl.load(tile_pairs + tile * TOKENS + lane), pairs)
        works = size > 0
    if not works:
        return
    # This many rows of the stacked matrix belong to earlier experts.
    before = (expert - first_expert) * (2 * WIDTH if SWIGLU else WIDTH)
    row = before + tile_rows(first, WIDTH, ROWS, SWIGLU)
    token, inputs = (pair // SLOTS if SWIGLU else pair).to(tl.int64), tokens if SWIGLU else pairs
    if UP_LOOP is not None:
        row = (expert - first_expert) * WIDTH + tile_rows(first, WIDTH, ROWS, False)
        total = swiglu_sums(x, data, up, row, token, inputs, LOOP, UP_LOOP)
    elif LOOP is not None:
        total = block_sums(x, data, row, token, inputs, LOOP)
    elif code_scales is not None:
        total = fp8_sums(
            x, code_scales, padded, data, scales, row, before + first, WIDTH, token, inputs,
            COLUMNS, BLOCK_ROWS > 1, SWIGLU, STAGES,
        )  # fmt: skip
    elif UPCAST is None:
        total = tile_sums(
            x, data, scales, zeros, row, token, inputs,
            COLUMNS, BITS, FP8, GROUP, BLOCK_ROWS, PIECE, DEPTH, SPLIT, WAIT,
        )  # fmt: skip
    else:
        total = weight_only_sums(
            x, data, scales, zeros, row, token, inputs,
            COLUMNS, BITS, GROUP, BLOCK_ROWS, UPCAST, ONES, DEPTH // PIECE, PIECE, STAGES, AWAIT=False,
        )  # fmt: skip
    finish(total, None, out, row, first, pair.to(tl.int64), pairs, WIDTH, SWIGLU and UP_LOOP is None, False)


@triton.jit
def _add_experts(results, ids, weights, out, WIDTH: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = tl.load(out + token * WIDTH + column, inside).to(tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        total += tl.load(weights + pair) * tl.load(results + pair * WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside & (tl.load(ids + token * SLOTS) >= 0))
