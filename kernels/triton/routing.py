"""Chooses each token's experts, and groups the tokens by expert, without any read by the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.triton import rowwise
from pagemill.kernels.triton.gemm import gemm
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.token_ranges import UNGROUPED_TOKENS
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Experts, Router

# Each program holds this many rows of the router in its registers.
ROUTER_ROWS = 4
# A program scans this many ids at a time.
SCAN = 2048
LEAST_KEY = tl.constexpr(-(2**31))


class Groups(NamedTuple):
    """Tiles of tokens that share an expert, in int32.

    A *pair* is an index into `ids`: a token and one of its chosen experts.
    """

    tile_experts: Tensor  # [tiles]
    tile_sizes: Tensor  # [tiles], 0 or less for an empty tile
    tile_pairs: Tensor  # [tiles, tokens in a tile], uninitialised past a tile's size


def route(x: Tensor, router: Router, token_rows: Tensor, tuning: Tuning) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, width), rows, slots = x.shape, router.matrix.rows, router.top_k + 1
    logits = x.new_empty((tokens, rows), dtype=torch.float32)
    if tokens <= UNGROUPED_TOKENS and not tuning.deterministic:
        normed = torch.empty_like(x)
        launch(
            _router_logits, (cdiv(rows, ROUTER_ROWS), tokens),
            x, norm=router.norm.weight, eps=router.norm.eps, matrix=router.matrix.data, normed=normed, logits=logits,
            WIDTH=width, BLOCK=power_of_two(width), LOGITS=rows, ROWS=ROUTER_ROWS,
            num_warps=rowwise.warps_for(width), launch_pdl=tuning.pdl,
        )  # fmt: skip
    else:
        normed = rowwise.norm(x, router.norm, tuning)
        gemm(normed, router.matrix, False, None, tuning.router_tile(tokens, x.element_size()), tuning, out=logits)
    ids, weights = (x.new_empty((tokens, slots), dtype=dtype) for dtype in (torch.int32, torch.float32))
    launch(
        _choose_experts, (tokens,), logits, token_rows=token_rows, ids=ids, weights=weights,  # each [tokens, top_k + 1]
        ROUTED=rows - 1, BLOCK=power_of_two(rows - 1), TOP_K=router.top_k, SLOTS=power_of_two(slots),
        num_warps=1, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return normed, ids, weights


@triton.jit
def _router_logits(
    x, norm, eps, matrix, normed, logits,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, LOGITS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Minimises latency for few tokens: each program repeats the norm, and loads its weights before the PDL wait."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    rows = tl.load(matrix + row * WIDTH + column, (row < LOGITS) & (column < WIDTH), 0.0)
    scale = tl.load(norm + column, column < WIDTH, 0.0)
    await_inputs()
    token = tl.program_id(1)
    value = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    value = (value * tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps) * scale).to(x.dtype.element_ty)
    tl.store(normed + token * WIDTH + column, value, (column < WIDTH) & (tl.program_id(0) == 0))
    sums = tl.sum(rows.to(tl.float32) * value.to(tl.float32), 1, keep_dims=True)
    tl.store(logits + token * LOGITS + row, sums, row < LOGITS)


@triton.jit(do_not_specialize_on_alignment=["token_rows"])
def _choose_experts(
    logits, token_rows, ids, weights,
    ROUTED: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """One warp picks a token's top-k. It compares integers, whose warp reduction is one instruction and has no NaN."""
    await_inputs()
    token, expert, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    logits += token * (ROUTED + 1)
    real, shared = tl.load(token_rows + token) >= 0, tl.load(logits + ROUTED)
    keys = _ordered(tl.load(logits + expert, expert < ROUTED).to(tl.int32, bitcast=True))
    keys = tl.where(expert < ROUTED, tl.maximum(keys, LEAST_KEY + 1), LEAST_KEY)
    chosen, best = tl.full((SLOTS,), ROUTED, tl.int32), tl.zeros((SLOTS,), tl.int32)
    for rank in tl.static_range(TOP_K):
        key = tl.max(keys)
        first = tl.min(tl.where(keys == key, expert, BLOCK))
        keys = tl.where(expert == first, LEAST_KEY, keys)
        chosen, best = tl.where(slot == rank, first, chosen), tl.where(slot == rank, key, best)
    values = tl.where(slot < TOP_K, _ordered(best).to(tl.float32, bitcast=True), -float("inf"))
    shares = tl.exp(values - tl.max(values))
    at = token * (TOP_K + 1) + slot
    tl.store(ids + at, tl.where(real, chosen, -1), slot <= TOP_K)
    tl.store(weights + at, tl.where(slot < TOP_K, shares / tl.sum(shares), tl.sigmoid(shared)), slot <= TOP_K)


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer that sorts in the same order. The mapping is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def group(ids: Tensor, stack: Experts, tile_tokens: int, tuning: Tuning) -> Groups:
    tiles = len(ids) * len(stack.slots) // tile_tokens + stack.count
    groups = Groups(ids.new_empty(tiles), ids.new_empty(tiles), ids.new_empty((tiles, tile_tokens)))
    launch(
        _group, (stack.count,), ids, pairs=ids.numel(), first_expert=stack.first, tiles=tiles, **groups._asdict(),
        TOKENS=tile_tokens, BLOCK=SCAN, num_warps=8, launch_pdl=tuning.pdl,
    )  # fmt: skip
    return groups


@triton.jit(do_not_specialize=["pairs", "first_expert", "tiles"])
def _group(
    ids, pairs, first_expert, tiles, tile_experts, tile_sizes, tile_pairs, TOKENS: tl.constexpr, BLOCK: tl.constexpr
):
    """Groups the (token, expert) pairs by expert. Each program lists one expert's pairs, without atomics.

    If `before` pairs belong to earlier experts, this expert's tiles begin at `before // TOKENS` plus its own index.
    That leaves each expert room for all its pairs, and at most one empty tile.
    """
    await_inputs()
    index, lane = tl.program_id(0), tl.arange(0, BLOCK)
    expert, earlier = first_expert + index, tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        named = tl.load(ids + start + lane, start + lane < pairs, -1)
        earlier += ((first_expert <= named) & (named < expert)).to(tl.int32)
    before, count = tl.sum(earlier), 0
    first_tile = before // TOKENS + index
    for start in range(0, pairs, BLOCK):
        own = (tl.load(ids + start + lane, start + lane < pairs, -1) == expert).to(tl.int32)
        tl.store(tile_pairs + first_tile * TOKENS + count + tl.cumsum(own, 0) - 1, start + lane, own > 0)
        count += tl.sum(own)
    stop = tl.where(index == tl.num_programs(0) - 1, tiles, (before + count) // TOKENS + index + 1)
    for start in range(first_tile, stop, BLOCK):
        tile = start + lane
        tl.store(tile_experts + tile, expert, tile < stop)
        tl.store(tile_sizes + tile, count - (tile - first_tile) * TOKENS, tile < stop)
