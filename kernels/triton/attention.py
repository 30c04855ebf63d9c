"""Paged attention. Decode rows and prefill rows go through the same two kernels, with tiles of different shapes.

A *row* is one sequence of the batch, and a *query row* is one query head of one token. The query rows that share a KV
head, token after token, are cut into *tiles*, so a decode row with a few drafts is one tile. As in flash-decoding, the
context is cut into *segments*, which are dealt round-robin to the row's *splits*. A program takes one split of one tile
in one KV head, and `merge_splits` joins the splits' outputs by their log-sum-exps.

A row gets splits in proportion to its share of the step's work. The device counts them, so the grid and the scratch do
not depend on lengths, and a CUDA graph can replay the launch. In deterministic mode a row has one split for each
segment, up to a fixed number: a segment then stays in its split as the row grows, and a masked key changes no bit.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.triton.dequant_ptx import kv_upcast_ptx
from pagemill.kernels.triton.e4m3 import upcast_kv
from pagemill.kernels.triton.launch import cdiv, dot, launch, power_of_two
from pagemill.kernels.triton.long_context import Partial, attend_prefix, cudnn_keys
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.ring import RING_ARGUMENTS, ring_page, table_arguments
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Attention

BLOCK = tl.constexpr(BLOCK_TOKENS)
# `_find` scans this many rows at a time.
ROWS = tl.constexpr(256)
# The initial running max is finite, so that subtracting it never gives NaN.
LOWEST = tl.constexpr(-1e30)
# Segment sizes are in tokens. With smaller ones, the merge would cost more than the split saves.
DECODE_SEGMENT, PREFILL_SEGMENT = 128, 512
# In deterministic mode a long decode row is split over this many programs, and every row needs scratch for them.
FIXED_PROGRAMS = 64


def attention(
    queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool, tuning: Tuning
) -> Tensor:
    out = torch.empty_like(queries)
    attend = partial(_attend, out, queries, qkv, layer, batch, slots, pool, tuning)
    attend(range(batch.decode_rows))
    first = batch.decode_rows
    for row, chunk in enumerate(batch.chunks, first):
        if cudnn_keys(chunk.start, chunk.count, tuning) and not layer.first_position:
            attend(range(first, row))
            attend(range(row, row + 1), attend_prefix(queries, chunk, layer.layer, slots, pool, tuning))
            first = row + 1
    attend(range(first, batch.rows))
    return out.flatten(1)


def _attend(
    out: Tensor, queries: Tensor, qkv: Tensor, layer: Attention, batch: Batch, slots: Slots, pool: Pool, tuning: Tuning,
    span: range, prefix: Partial | None = None,
) -> None:  # fmt: skip
    """Attends for the rows in `span`, which are all decode rows or all prefill rows.

    `prefix` is cuDNN's result over the first keys of a single prefill row.
    """
    if not span:
        return
    first_row, rows, decoding = span.start, len(span), span.start < batch.decode_rows
    layout = pool.layout
    kv_heads, dim, group = layout.kv_heads, layout.head_dim, layer.heads // layout.kv_heads
    if decoding:
        tile = tuning.decode_tile(batch.tokens, group, layout)
        segment, q_rows = DECODE_SEGMENT, tile.lines
        # The number of tiles is bounded both by the longest row that there can be, and by the batch's tokens.
        tiles = min(rows * cdiv(group * (1 + layout.max_drafts), q_rows), batch.tokens * group // q_rows + rows)
    else:
        tile = tuning.attention_tile(False, dim, layout.item_bytes, layout.fp8_kv)
        segment, q_rows = PREFILL_SEGMENT, tile.lines
        tiles = batch.tokens * group // q_rows + rows
    # A work item is one split of one tile. It needs an entry of `partials`, unless it is that tile's only split.
    if tuning.deterministic:
        fixed = cdiv(FIXED_PROGRAMS, kv_heads) if decoding else 1
        items, max_partials = tiles * fixed, tiles * fixed if fixed > 1 else 1
    else:
        fixed, max_partials = 0, cdiv(tile.per_sm * tuning.sms, kv_heads)
        items = tiles + max_partials
    shared = {
        "qkv": qkv if layer.gated else None,  # [tokens, queries with their gates | keys | values]
        # This holds each split's output.
        "partials": out.new_empty(max_partials, kv_heads, q_rows, dim, dtype=torch.float32),
        # This holds each split's base-2 log-sum-exp.
        "lses": out.new_empty(max_partials, kv_heads, q_rows, dtype=torch.float32),
        # This holds each row's first entry of `partials`, and its number of splits.
        "plans": out.new_empty(batch.rows, 2, dtype=torch.int32),
        "offsets": batch.offset, "counts": batch.count, "first_row": first_row,
        "KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "Q_ROWS": q_rows, "launch_pdl": tuning.pdl,
    }  # fmt: skip
    prefix_len, prefix_means, prefix_lses = prefix or (None, None, None)
    launch(
        attend_splits, (items * kv_heads,),
        out, queries=queries,  # [tokens, heads, head_dim]
        **shared, rows=rows, max_partials=max_partials, starts=batch.start, row_slots=batch.slot,
        **table_arguments(layer, slots), window=layer.ring.window if layer.ring else None, CAUSAL=layer.causal,
        pool=pool.kv_items, block_items=pool.kv_items.stride(0), layer=layer.layer,
        first_position=layer.first_position, prefix_len=prefix_len, prefix_means=prefix_means, prefix_lses=prefix_lses,
        UPCAST=kv_upcast_ptx(layout.fp8_kv, queries.dtype),
        TILE=max(16, power_of_two(q_rows)), KEYS=tile.keys, SEGMENT=segment, FIXED=fixed,
        SCALE=math.log2(math.e) * dim**-0.5, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if fixed != 1:
        # A decode row has few query rows and may have many splits. A prefill row has many query rows and few splits.
        together, splits = (1, 32) if decoding else (16, 2)
        most = cdiv(min(batch.tokens, 1 + layout.max_drafts if decoding else batch.tokens) * layer.heads, together)
        programs = min(most, max(layer.heads, 16 * tuning.sms // rows))
        launch(merge_splits, (rows, programs), out, **shared, TILE=together, SPLITS=splits, num_stages=1)


# These integers vary between calls, so Triton must not compile a variant for their values.
VARYING = ["first_row", "rows", "max_partials", "table_width", "layer", "first_position", "prefix_len", "window"]


@triton.jit(do_not_specialize=VARYING + RING_ARGUMENTS)
def attend_splits(
    out, qkv, partials, lses, plans, offsets, counts, first_row, rows, max_partials, starts, row_slots,
    queries, block_tables, table_width, pool, block_items, layer, first_position, prefix_len, prefix_means, prefix_lses,
    window, ring_first, ring_pages, ring_stride, block_pages, CAUSAL: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_ROWS: tl.constexpr, TILE: tl.constexpr,
    KEYS: tl.constexpr, SEGMENT: tl.constexpr, FIXED: tl.constexpr, SCALE: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """Flash attention for one tile over one split's segments, with keys and values read through the block table.

    A tile has Q_ROWS query rows, padded to TILE, and takes KEYS keys a step. GROUP query heads share a KV head. FIXED
    is the most splits of a row in deterministic mode, and otherwise 0. SCALE includes log2(e), for `exp2`.

    Only a block drafter's layers have a sliding `window`, whose KV is in a ring buffer (`ring.py`), or turn CAUSAL off.
    """
    await_inputs()
    # Find this program's row, tile and split. The grid is an upper bound, so some programs have none.
    item, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, item, first_partial, work = _find(
        item, starts + first_row, counts + first_row, rows, max_partials, window, GROUP, Q_ROWS, SEGMENT, FIXED
    )
    if row >= rows:
        return
    row += first_row
    start, count = tl.load(starts + row), tl.load(counts + row)
    block_table = block_tables + tl.load(row_slots + row) * table_width
    tiles, segments = _extent(start, count, window, GROUP, Q_ROWS, SEGMENT)
    splits = _splits(segments, work, max_partials, FIXED)
    # One program of each row records how it was split, for `merge_splits`.
    if item == 0 and head == 0:
        tl.store(plans + 2 * row, first_partial)
        tl.store(plans + 2 * row + 1, splits)
    # The last tile attends to the most keys, so it is scheduled first.
    tile, split = tiles - 1 - item // splits, item % splits
    # cuDNN has covered the first `prefix_len` keys, so positions are counted from there.
    if prefix_means is not None:
        start, block_table = start - prefix_len, block_table + prefix_len // BLOCK
    # In a sliding layer, positions are counted from the block in which the first query's window begins.
    if window is not None:
        skipped = _before_window(start, window)
        start -= skipped
        first_position = start - window + 1

    within, d = tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    q_row = tile * Q_ROWS + within
    real = (within < Q_ROWS) & (q_row < count * GROUP)
    token, query_head = tl.load(offsets + row).to(tl.int64) + q_row // GROUP, head * GROUP + q_row % GROUP
    query_at = (token * (KV_HEADS * GROUP) + query_head)[:, None] * DIM + d
    query = tl.load(queries + query_at, mask=real[:, None], other=0.0)
    # The causal mask: the tile sees keys before `end`, and each query row those up to its `last`.
    end = start + tl.minimum(count, tl.cdiv((tile + 1) * Q_ROWS, GROUP))
    last, seen_by_all = tl.minimum(start + q_row // GROUP, end - 1), start + tile * Q_ROWS // GROUP
    if not CAUSAL:
        end = start + count
        last, seen_by_all = tl.full([TILE], -1, tl.int32) + end, end

    # Online softmax: the running max, the sum of exponentials, and the values weighted by them.
    pool += (layer * 2 * KV_HEADS + head) * (BLOCK * DIM)
    row_max, row_sum = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, DIM], tl.float32)
    # The first split resumes the softmax from cuDNN's result.
    if prefix_means is not None:
        prefix_at, resumes = q_row // GROUP * (KV_HEADS * GROUP) + query_head, real & (split == 0)
        row_max, row_sum = tl.load(prefix_lses + prefix_at, resumes, LOWEST), resumes.to(tl.float32)
        acc = tl.load(prefix_means + prefix_at.to(tl.int64)[:, None] * DIM + d, resumes[:, None], 0.0)
    # This split has segments `split`, `split + splits` and so on: one from each full round, then its part of the last.
    keys = end // (splits * SEGMENT) * SEGMENT
    keys += tl.minimum(tl.maximum(end % (splits * SEGMENT) - split * SEGMENT, 0), SEGMENT)
    for step in range(tl.cdiv(keys, KEYS)):
        first = (step * KEYS // SEGMENT * splits + split) * SEGMENT + step * KEYS % SEGMENT
        if window is None:
            page_at = tl.load(block_table + first // BLOCK).to(tl.int64) * block_items
        else:
            page_at = ring_page(
                block_table, skipped + first, ring_first, ring_pages, ring_stride, block_pages, block_items,
                2 * KV_HEADS * BLOCK * DIM,
            )  # fmt: skip
        key_at = pool + (page_at + first % BLOCK * DIM) + (tl.arange(0, KEYS)[:, None] * DIM + d)
        position = first + tl.arange(0, KEYS)
        # The rest of a block may hold NaN, so the loads are masked, and not only the scores.
        written = ((position >= first_position) & (position < end))[:, None]
        key = tl.load(key_at, mask=written, other=0.0)
        value = tl.load(key_at + KV_HEADS * BLOCK * DIM, mask=written, other=0.0)
        scores = dot(query, tl.trans(upcast_kv(key, UPCAST, out)))
        # Only loop iterations that cross `first_position` or the diagonal need a mask.
        if (first < first_position) | (first + KEYS > seen_by_all):
            visible = (position[None, :] >= first_position) & (position[None, :] <= last[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        # Each query's window begins one key later than that of the token before it.
        if window is not None:  # noqa: SIM102
            if first < end - window:
                distance = (start + q_row // GROUP)[:, None] - position[None, :]
                scores = tl.where(distance < window, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        probs, rescale = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None])), tl.exp2(row_max - new_max)
        acc = dot(probs.to(query.dtype), upcast_kv(value, UPCAST, out), acc * rescale[:, None])
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)

    mean = acc * _inverse(row_sum)[:, None]
    # With one split there is nothing to merge.
    if splits == 1:
        _finish(out, qkv, mean, token, query_head, real, KV_HEADS, GROUP, DIM)
    else:
        at = ((first_partial + tile * splits + split).to(tl.int64) * KV_HEADS + head) * Q_ROWS + within
        tl.store(partials + at[:, None] * DIM + d, mean, mask=real[:, None])
        tl.store(lses + at, row_max + tl.log2(row_sum), mask=real)


@triton.jit(do_not_specialize=["first_row"])
def merge_splits(
    out, qkv, partials, lses, plans, offsets, counts, first_row,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_ROWS: tl.constexpr, TILE: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Merges a row's splits by their log-sum-exps. The row's programs stride over its query rows.

    Merging an output with empty splits leaves it bitwise unchanged.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    await_inputs()
    row = first_row + tl.program_id(0)
    count, offset = tl.load(counts + row), tl.load(offsets + row).to(tl.int64)
    first_partial, splits = tl.load(plans + 2 * row), tl.load(plans + 2 * row + 1)
    if count == 0 or splits == 1:
        return
    for first in range(tl.program_id(1) * TILE, count * HEADS, tl.num_programs(1) * TILE):
        index = first + tl.arange(0, TILE)
        token, head, real = index // HEADS, index % HEADS, index < count * HEADS
        q_row = token * GROUP + head % GROUP
        partial = (first_partial + q_row // Q_ROWS * splits).to(tl.int64)
        q_row_at = (partial * KV_HEADS + head // GROUP) * Q_ROWS + q_row % Q_ROWS
        row_max, row_sum = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
        acc = tl.zeros([TILE, DIM], tl.float32)
        for first_split in range(0, splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[:, None]
            at, there = q_row_at[None, :] + split * (KV_HEADS * Q_ROWS), real[None, :] & (split < splits)
            lse = tl.load(lses + at, mask=there, other=float("-inf"))
            means = tl.load(partials + at[:, :, None] * DIM + tl.arange(0, DIM), mask=there[:, :, None], other=0.0)
            new_max = tl.maximum(row_max, tl.max(lse, 0))
            probs, rescale = tl.exp2(lse - new_max[None, :]), tl.exp2(row_max - new_max)
            acc = acc * rescale[:, None] + tl.sum(means * probs[:, :, None], 0)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 0)
        _finish(out, qkv, acc * _inverse(row_sum)[:, None], offset + token, head, real, KV_HEADS, GROUP, DIM)


@triton.jit
def _find(
    item, starts, counts, rows, max_partials, window,
    GROUP: tl.constexpr, Q_ROWS: tl.constexpr, SEGMENT: tl.constexpr, FIXED: tl.constexpr,
):  # fmt: skip
    """Locates a work item, by a prefix sum of each row's tiles times its splits.

    Returns its row (`rows` or more if there is none), its index in that row, the row's first entry of `partials`, and
    the step's total work in tiles times segments.
    """
    work = 0
    if FIXED == 0:
        for first in range(0, rows, ROWS):
            tiles, segments = _extents(starts, counts, first, rows, window, GROUP, Q_ROWS, SEGMENT)
            work += tl.sum(tiles * segments)
    row, first_item, first_partial, counted = 0, 0, 0, 0
    for first in range(0, rows, ROWS):
        tiles, segments = _extents(starts, counts, first, rows, window, GROUP, Q_ROWS, SEGMENT)
        splits = _splits(segments, work, max_partials, FIXED)
        items = tiles * splits
        earlier = counted + tl.cumsum(items, 0) <= item
        row += tl.sum(earlier.to(tl.int32))
        first_item += tl.sum(tl.where(earlier, items, 0))
        first_partial += tl.sum(tl.where(earlier & (splits > 1), items, 0))
        counted += tl.sum(items)
    return row, item - first_item, first_partial, work


@triton.jit
def _extents(starts, counts, first, rows, window, GROUP: tl.constexpr, Q_ROWS: tl.constexpr, SEGMENT: tl.constexpr):
    row = first + tl.arange(0, ROWS)
    start, count = tl.load(starts + row, mask=row < rows, other=0), tl.load(counts + row, mask=row < rows, other=0)
    return _extent(start, count, window, GROUP, Q_ROWS, SEGMENT)


@triton.jit
def _extent(start, count, window, GROUP: tl.constexpr, Q_ROWS: tl.constexpr, SEGMENT: tl.constexpr):
    """Returns a row's numbers of tiles and segments."""
    if window is not None:
        start -= _before_window(start, window)
    return tl.cdiv(count * GROUP, Q_ROWS), tl.cdiv(start + count, SEGMENT)


@triton.jit
def _before_window(start, window):
    """Returns how many tokens, in whole blocks, come before the window of the query at `start`."""
    return tl.maximum(start - window + 1, 0) // BLOCK * BLOCK


@triton.jit
def _splits(segments, work, max_partials, FIXED: tl.constexpr):
    """Returns a row's number of splits. Each share is rounded down, so all rows together fit `max_partials`."""
    most = FIXED if FIXED > 0 else segments * max_partials // tl.maximum(work, 1)
    return tl.maximum(tl.minimum(segments, most), 1)


@triton.jit
def _inverse(row_sum):
    """Returns 1 / row_sum, or 0 for a query row that attends to no key."""
    return tl.where(row_sum > 0, 1 / row_sum, 0.0)


@triton.jit
def _finish(out, qkv, mean, token, head, real, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr):
    """Applies the output gate, if the layer has one, and stores the result."""
    d = tl.arange(0, DIM)[None, :]
    if qkv is not None:
        gate_at = (token * (KV_HEADS * (2 * GROUP + 2)) + 2 * head + 1)[:, None] * DIM + d
        mean *= tl.sigmoid(tl.load(qkv + gate_at, mask=real[:, None], other=0.0).to(tl.float32))
    tl.store(out + (token * (KV_HEADS * GROUP) + head)[:, None] * DIM + d, mean, mask=real[:, None])
