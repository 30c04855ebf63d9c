"""LoRA in two launches: `_shrink` computes x A', and `_expand` multiplies that by B and adds it to the base output.

A program takes a tile of tokens, and loops over the adapters that occur in it. With few tokens, a tile's adapters are
spread over several programs, and so are A's columns, whose partial sums `_expand` adds in a fixed order. No dot has 64
rows, so none becomes a wgmma or uses tensor memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton.launch import cdiv, dot, launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import RANK_STEP, Lora

# Different kernel variants run above this many tokens. It is one of GEMM_STEPS, so that the warm-up compiles both sets.
FEW_TOKENS = 256
MOST_PARTS = 4  # A fused projection has up to this many modules, each with its own A and B.
DEPTH, ROWS = 128, 128  # These are the tile sizes along the inputs of `_shrink`, and the outputs of `_expand`.
# Without an explicit limit, ptxas may spill a few registers to fit one more program on an SM.
REGISTERS = 168
STEP = tl.constexpr(RANK_STEP)
NO_SLOT = tl.constexpr(2**30)


def add_update(x: Tensor, y: Tensor, lora: Lora, slots: Tensor, tuning: Tuning) -> None:
    """Adds B A x to `y` in place, with the adapter that `slots` names for each token."""
    (tokens, columns), (slot_count, a_rows, _) = x.shape, lora.a.shape
    # A's columns are divided among `split` programs, and the LoRA slots among `slot_programs`.
    if tokens <= FEW_TOKENS or tuning.deterministic:
        tile, split, slot_programs = 16, 8, min(slot_count, 8)
    else:
        tile, split, slot_programs = 32, 1, 1
    split, tiles = min(split, cdiv(columns, DEPTH)), cdiv(tokens, tile)
    shrunk = x.new_empty((split, tokens, a_rows), dtype=torch.float32)
    shared = {"slots": slots, "ranks": lora.ranks, "shrunk": shrunk, "tokens": tokens, "launch_pdl": tuning.pdl}
    shared |= {"PARTS": len(lora.parts), "RANK": lora.b.shape[1], "TOKENS": tile, "SPLIT": split}
    grid = tiles, a_rows // RANK_STEP * split, slot_programs
    launch(_shrink, grid, x, a=lora.a, COLUMNS=columns, DEPTH=DEPTH, **shared)
    sizes = {f"ROWS{index}": lora.parts[index] if index < len(lora.parts) else 0 for index in range(MOST_PARTS)}
    grid = tiles, sum(cdiv(rows, ROWS) for rows in lora.parts), slot_programs
    launch(_expand, grid, y, b=lora.b, BLOCK=ROWS, maxnreg=REGISTERS, **sizes, **shared)


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x, a, slots, ranks, shrunk, tokens,  # [tokens, columns] -> float32 [SPLIT, tokens, PARTS * RANK]
    COLUMNS: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr,
    TOKENS: tl.constexpr, SPLIT: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token, slot_of = _tile(slots, tokens, TOKENS)
    first, share = tl.program_id(1) // SPLIT * STEP, tl.program_id(1) % SPLIT
    line = first + tl.arange(0, STEP)[None, :]
    slot = _next_slot(slot_of, -1)
    while slot < NO_SLOT:
        if first < PARTS * tl.load(ranks + slot):
            total = tl.zeros((TOKENS, STEP), tl.float32)
            rows = a + (slot.to(tl.int64) * (PARTS * RANK) + line) * COLUMNS
            for step in range((COLUMNS + SPLIT * DEPTH - 1) // (SPLIT * DEPTH)):
                column = (step * SPLIT + share) * DEPTH + tl.arange(0, DEPTH)
                inside = column < COLUMNS
                inputs = tl.load(x + token * COLUMNS + column[None, :], (slot_of == slot) & inside[None, :], 0.0)
                total = dot(inputs, tl.load(rows + column[:, None], inside[:, None], 0.0), total)
            tl.store(shrunk + (share * tokens + token) * (PARTS * RANK) + line, total, slot_of == slot)
        slot = _next_slot(slot_of, slot)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    y, b, slots, ranks, shrunk, tokens,  # float32 [SPLIT, tokens, PARTS * RANK] -> [tokens, the parts' rows]
    ROWS0: tl.constexpr, ROWS1: tl.constexpr, ROWS2: tl.constexpr, ROWS3: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    WIDTH: tl.constexpr = ROWS0 + ROWS1 + ROWS2 + ROWS3
    token, slot_of = _tile(slots, tokens, TOKENS)
    # Find the part that holds this tile. No tile spans two parts.
    part, first, end = 0, tl.program_id(1) * BLOCK, ROWS0
    part, first, end = _past(part, first, end, ROWS0, ROWS0, ROWS1, BLOCK)
    part, first, end = _past(part, first, end, ROWS0 + ROWS1, ROWS1, ROWS2, BLOCK)
    part, first, end = _past(part, first, end, ROWS0 + ROWS1 + ROWS2, ROWS2, ROWS3, BLOCK)
    row, line = first + tl.arange(0, BLOCK)[None, :], tl.arange(0, STEP)
    slot = _next_slot(slot_of, -1)
    while slot < NO_SLOT:
        rank = tl.multiple_of(tl.load(ranks + slot), STEP)
        mine = (slot_of == slot) & (rank > 0)
        total = tl.load(y + token * WIDTH + row, mine & (row < end), 0.0).to(tl.float32)
        for at in tl.range(0, rank, STEP, num_stages=1):
            weights = tl.load(b + (slot.to(tl.int64) * RANK + at + line[:, None]) * WIDTH + row, row < end, 0.0)
            small = tl.zeros((TOKENS, STEP), tl.float32)
            for share in tl.static_range(SPLIT):
                sums = shrunk + (share * tokens + token) * (PARTS * RANK)
                small += tl.load(sums + part * rank + at + line[None, :], mine, 0.0)
            total = dot(small.to(weights.dtype), weights, total)
        tl.store(y + token * WIDTH + row, total, mine & (row < end))
        slot = _next_slot(slot_of, slot)


@triton.jit
def _tile(slots, tokens, TOKENS: tl.constexpr):
    """Returns this program's tokens, int64 [TOKENS, 1], and their slots: -1 for none, or for another program's."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    slot_of = tl.load(slots + token, token < tokens, -1)
    return token, tl.where(slot_of % tl.num_programs(2) == tl.program_id(2), slot_of, -1)


@triton.jit
def _next_slot(slot_of, after):
    return tl.min(tl.where(slot_of > after, slot_of, NO_SLOT))


@triton.jit
def _past(part, first, end, EDGE: tl.constexpr, SIZE: tl.constexpr, NEXT: tl.constexpr, BLOCK: tl.constexpr):
    """Moves a tile to the next part if it starts past EDGE, where a part of SIZE rows ends.

    That part's last tile overhangs its end, so the overhang is subtracted.
    """
    if NEXT > 0:
        past = first >= EDGE
        OVERHANG: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK * BLOCK - SIZE
        part, end = part + past.to(tl.int32), tl.where(past, EDGE + NEXT, end)
        first = tl.where(past, first - OVERHANG, first)
    return part, first, end
