"""Paged attention. Decode rows and prefill rows go through the same two kernels, with tiles of different shapes.

A *line* is one query head of one token. The lines that share a KV head, token after token, are cut into *tiles*, so a
decode row with its drafts is one tile. The context is cut into *runs*, which are dealt out in turn to the row's
*splits*. A program takes one split of one tile in one KV head, and `merge_splits` joins what they found.

A row has as many splits as its share of the step's work earns it, so grid and scratch are bounded whatever the lengths.
In deterministic mode it has one for each run, up to a fixed number. A run then goes to the same split however long the
row has grown, and a key that a line may not see leaves every bit of that line as it was.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Seats
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.triton.far_attention import Partial, attend_far, far_keys
from pagemill.kernels.triton.launch import cdiv, dot, launch, power_of_two
from pagemill.kernels.triton.overlap import await_inputs
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Attention

BLOCK = tl.constexpr(BLOCK_TOKENS)
ROWS = tl.constexpr(256)  # looked at together by a program that seeks its work
LOWEST = tl.constexpr(-1e30)  # the top score of no keys: finite, so that differences from it are never NaN
DECODE_SEGMENT, PREFILL_SEGMENT = 128, 512  # tokens: less would not repay the merge
FIXED_PROGRAMS = 64  # for one long decode row in deterministic mode, where every row needs scratch for as many


def attention(
    queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, seats: Seats, pool: Pool, tuning: Tuning
) -> Tensor:
    out = torch.empty_like(queries)
    attend = partial(_attend, out, queries, qkv, layer, batch, seats, pool, tuning)
    attend(range(batch.decode_rows))
    first = batch.decode_rows
    for row, chunk in enumerate(batch.chunks, first):
        if far_keys(chunk.start, chunk.count, tuning) and not layer.first_position:
            attend(range(first, row))
            attend(range(row, row + 1), attend_far(queries, chunk, layer.layer, seats, pool, tuning))
            first = row + 1
    attend(range(first, batch.rows))
    return out.flatten(1)


def _attend(
    out: Tensor, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, seats: Seats, pool: Pool, tuning: Tuning,
    span: range, far: Partial | None = None,
) -> None:  # fmt: skip
    """For rows of one kind. `far` is what one row has found already."""
    if not span:
        return
    first_row, rows, generating = span.start, len(span), span.start < batch.decode_rows
    layout = pool.layout
    kv_heads, dim, group = layout.kv_heads, layout.head_dim, layer.heads // layout.kv_heads
    tile = tuning.attention_tile(generating, dim, layout.item_bytes)
    if generating:
        run, row_lines = DECODE_SEGMENT, group * (1 + layout.max_drafts)
        lines = min(row_lines, tile.lines)
        tiles = rows * cdiv(row_lines, lines)
    else:
        run, lines = PREFILL_SEGMENT, tile.lines
        tiles = batch.tokens * group // lines + rows
    # Each split of a tile that has several takes a slot of scratch.
    if tuning.deterministic:
        fixed = cdiv(FIXED_PROGRAMS, kv_heads) if generating else 1
        items, slots = tiles * fixed, tiles * fixed if fixed > 1 else 1
    else:
        fixed, slots = 0, cdiv(tile.per_sm * tuning.sms, kv_heads)
        items = tiles + slots
    partials = out.new_empty(slots, kv_heads, lines, dim, dtype=torch.float32)
    weights = out.new_empty(slots, kv_heads, lines, dtype=torch.float32)
    plans = out.new_empty(batch.rows, 2, dtype=torch.int32)
    shared = (out, qkv if layer.gated else None, partials, weights, plans, batch.offset, batch.count, first_row)
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "LINES": lines, "launch_pdl": tuning.overlap}
    launch(
        attend_splits, (items * kv_heads,),
        *shared, rows, slots, batch.start, batch.seat, queries, seats.kv_blocks, seats.kv_blocks.stride(0),
        pool.data, pool.data.stride(0), layer.layer, layer.first_position, *(far or (None, None, None)),
        **shape, TILE=max(16, power_of_two(lines)), KEYS=tile.keys, RUN=run, FIXED=fixed,
        SCALE=math.log2(math.e) * dim**-0.5, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if fixed != 1:
        # A decode row has few lines and may have many splits, and a prefill row the other way round.
        together, splits = (1, 32) if generating else (16, 2)
        most = cdiv(min(batch.tokens, 1 + layout.max_drafts if generating else batch.tokens) * layer.heads, together)
        programs = min(most, max(layer.heads, 16 * tuning.sms // rows))
        launch(merge_splits, (rows, programs), *shared, **shape, TILE=together, SPLITS=splits, num_stages=1)


@triton.jit(do_not_specialize=["first_row", "rows", "slots", "table_width", "layer", "first_position", "far_count"])
def attend_splits(
    out, qkv, partials, weights, plans, offsets, counts, first_row, rows, slots, starts, row_seats,
    queries, tables, table_width, pool, block_items, layer, first_position, far_count, far_means, far_log_sums,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, TILE: tl.constexpr,
    KEYS: tl.constexpr, RUN: tl.constexpr, FIXED: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    """A tile with one split is finished here. Others leave their mean value and its log2 weight in a slot."""
    await_inputs()
    item, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, item, first_slot, work = _find(
        item, starts + first_row, counts + first_row, rows, slots, GROUP, LINES, RUN, FIXED
    )
    if row >= rows:
        return
    row += first_row
    start, count = tl.load(starts + row), tl.load(counts + row)
    table = tables + tl.load(row_seats + row) * table_width
    tiles, runs = _extent(start, count, GROUP, LINES, RUN)
    splits = _splits(runs, work, slots, FIXED)
    if item == 0 and head == 0:
        tl.store(plans + 2 * row, first_slot)
        tl.store(plans + 2 * row + 1, splits)
    tile, split = tiles - 1 - item // splits, item % splits  # the last tile has most to do, so it starts first
    if far_means is not None:
        start, table = start - far_count, table + far_count // BLOCK

    within, d = tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    line = tile * LINES + within
    real = (within < LINES) & (line < count * GROUP)
    token, query_head = tl.load(offsets + row).to(tl.int64) + line // GROUP, head * GROUP + line % GROUP
    query_at = (token * (KV_HEADS * GROUP) + query_head)[:, None] * DIM + d
    query = tl.load(queries + query_at, mask=real[:, None], other=0.0)
    end = start + tl.minimum(count, tl.cdiv((tile + 1) * LINES, GROUP))
    last, seen_by_all = tl.minimum(start + line // GROUP, end - 1), start + tile * LINES // GROUP

    pool += (layer * 2 * KV_HEADS + head) * (BLOCK * DIM)
    top, total = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
    found = tl.zeros([TILE, DIM], tl.float32)
    if far_means is not None:  # the first split goes on from there
        far_at, resumes = line // GROUP * (KV_HEADS * GROUP) + query_head, real & (split == 0)
        top, total = tl.load(far_log_sums + far_at, resumes, LOWEST), resumes.to(tl.float32)
        found = tl.load(far_means + far_at.to(tl.int64)[:, None] * DIM + d, resumes[:, None], 0.0)
    keys = end // (splits * RUN) * RUN + tl.minimum(tl.maximum(end % (splits * RUN) - split * RUN, 0), RUN)
    for step in range(tl.cdiv(keys, KEYS)):
        first = (step * KEYS // RUN * splits + split) * RUN + step * KEYS % RUN
        block = tl.load(table + first // BLOCK).to(tl.int64)
        key_at = pool + (block * block_items + first % BLOCK * DIM) + (tl.arange(0, KEYS)[:, None] * DIM + d)
        position = first + tl.arange(0, KEYS)
        written = ((position >= first_position) & (position < end))[:, None]
        key = tl.load(key_at, mask=written, other=0.0)
        value = tl.load(key_at + KV_HEADS * BLOCK * DIM, mask=written, other=0.0)
        scores = dot(query, tl.trans(key))
        if (first < first_position) | (first + KEYS > seen_by_all):
            seen = (position[None, :] >= first_position) & (position[None, :] <= last[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * SCALE)
        shares, kept = tl.exp2(tl.fma(scores, SCALE, -higher[:, None])), tl.exp2(top - higher)
        found = dot(shares.to(value.dtype), value, found * kept[:, None])
        top, total = higher, total * kept + tl.sum(shares, 1)

    mean = found * _inverse(total)[:, None]
    if splits == 1:
        _finish(out, qkv, mean, token, query_head, real, KV_HEADS, GROUP, DIM)
    else:
        at = ((first_slot + tile * splits + split).to(tl.int64) * KV_HEADS + head) * LINES + within
        tl.store(partials + at[:, None] * DIM + d, mean, mask=real[:, None])
        tl.store(weights + at, top + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["first_row"])
def merge_splits(
    out, qkv, partials, weights, plans, offsets, counts, first_row,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, TILE: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """The programs of a row stride over its tokens' heads. Beside empty splits, one split's mean keeps its bits."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    await_inputs()
    row = first_row + tl.program_id(0)
    count, offset = tl.load(counts + row), tl.load(offsets + row).to(tl.int64)
    first_slot, splits = tl.load(plans + 2 * row), tl.load(plans + 2 * row + 1)
    if count == 0 or splits == 1:
        return
    for first in range(tl.program_id(1) * TILE, count * HEADS, tl.num_programs(1) * TILE):
        index = first + tl.arange(0, TILE)
        token, head, real = index // HEADS, index % HEADS, index < count * HEADS
        line = token * GROUP + head % GROUP
        line_at = ((first_slot + line // LINES * splits).to(tl.int64) * KV_HEADS + head // GROUP) * LINES + line % LINES
        top, total = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
        found = tl.zeros([TILE, DIM], tl.float32)
        for first_split in range(0, splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[:, None]
            at, there = line_at[None, :] + split * (KV_HEADS * LINES), real[None, :] & (split < splits)
            weight = tl.load(weights + at, mask=there, other=float("-inf"))
            means = tl.load(partials + at[:, :, None] * DIM + tl.arange(0, DIM), mask=there[:, :, None], other=0.0)
            higher = tl.maximum(top, tl.max(weight, 0))
            shares, kept = tl.exp2(weight - higher[None, :]), tl.exp2(top - higher)
            found = found * kept[:, None] + tl.sum(means * shares[:, :, None], 0)
            top, total = higher, total * kept + tl.sum(shares, 0)
        _finish(out, qkv, found * _inverse(total)[:, None], offset + token, head, real, KV_HEADS, GROUP, DIM)


@triton.jit
def _find(
    item, starts, counts, rows, slots, GROUP: tl.constexpr, LINES: tl.constexpr, RUN: tl.constexpr, FIXED: tl.constexpr
):
    """Count off the splits of every tile, row after row, as far as `item`.

    Returns its row (`rows` or more if there is none), its index in that row, the row's first slot, and the step's work.
    """
    work = 0
    if FIXED == 0:
        for first in range(0, rows, ROWS):
            tiles, runs = _extents(starts, counts, first, rows, GROUP, LINES, RUN)
            work += tl.sum(tiles * runs)
    row, first_item, first_slot, counted = 0, 0, 0, 0
    for first in range(0, rows, ROWS):
        tiles, runs = _extents(starts, counts, first, rows, GROUP, LINES, RUN)
        splits = _splits(runs, work, slots, FIXED)
        items = tiles * splits
        earlier = counted + tl.cumsum(items, 0) <= item
        row += tl.sum(earlier.to(tl.int32))
        first_item += tl.sum(tl.where(earlier, items, 0))
        first_slot += tl.sum(tl.where(earlier & (splits > 1), items, 0))
        counted += tl.sum(items)
    return row, item - first_item, first_slot, work


@triton.jit
def _extents(starts, counts, first, rows, GROUP: tl.constexpr, LINES: tl.constexpr, RUN: tl.constexpr):
    row = first + tl.arange(0, ROWS)
    start, count = tl.load(starts + row, mask=row < rows, other=0), tl.load(counts + row, mask=row < rows, other=0)
    return _extent(start, count, GROUP, LINES, RUN)


@triton.jit
def _extent(start, count, GROUP: tl.constexpr, LINES: tl.constexpr, RUN: tl.constexpr):
    """A row's tiles and runs."""
    return tl.cdiv(count * GROUP, LINES), tl.cdiv(start + count, RUN)


@triton.jit
def _splits(runs, work, slots, FIXED: tl.constexpr):
    """Shares of the work are rounded down, so together they fit the slots."""
    most = FIXED if FIXED > 0 else runs * slots // tl.maximum(work, 1)
    return tl.maximum(tl.minimum(runs, most), 1)


@triton.jit
def _inverse(total):
    """A line that sees no key gives zeros."""
    return tl.where(total > 0, 1 / total, 0.0)


@triton.jit
def _finish(out, qkv, mean, token, head, real, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr):
    d = tl.arange(0, DIM)[None, :]
    if qkv is not None:
        gate_at = (token * (KV_HEADS * (2 * GROUP + 2)) + 2 * head + 1)[:, None] * DIM + d
        mean *= tl.sigmoid(tl.load(qkv + gate_at, mask=real[:, None], other=0.0).to(tl.float32))
    tl.store(out + (token * (KV_HEADS * GROUP) + head)[:, None] * DIM + d, mean, mask=real[:, None])
