"""Kernels that carry a sequence's length, last token and counts from step to step without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels import batch as contract
from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.rowwise import normed, warps_for
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Norm

FROM_SLOT = tl.constexpr(contract.FROM_SLOT)
REJECTED = tl.constexpr(contract.REJECTED)
MAX_COUNT = tl.constexpr(contract.MAX_COUNT)
BEGIN_ITEMS = 256
COPY_WORDS = 4096


def begin_step(batch: Batch, slots: Slots, tuning: Tuning) -> None:
    launch(
        _begin, (cdiv(max(batch.tokens, batch.rows), BEGIN_ITEMS),),
        batch.token, positions=batch.position, rows=batch.row,  # [tokens]
        slots=batch.slot, offsets=batch.offset, starts=batch.start,  # [rows]
        lengths=slots.length, last_tokens=slots.token,  # [slots]
        token_count=batch.tokens, row_count=batch.rows, BLOCK=BEGIN_ITEMS, launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["token_count", "row_count"])
def _begin(
    tokens, positions, rows, slots, offsets, starts, lengths, last_tokens, token_count, row_count, BLOCK: tl.constexpr
):
    await_inputs()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + at, at < token_count, -1)
    real = row >= 0
    slot = tl.load(slots + row, real, 0)
    # Another program may already have replaced FROM_SLOT here, but with the same value.
    start = tl.load(starts + row, real, 0)
    start = tl.where(start == FROM_SLOT, tl.load(lengths + slot), start)
    tl.store(positions + at, tl.where(real, start + at - tl.load(offsets + row, real, 0), 0), at < token_count)
    tl.store(tokens + at, tl.load(last_tokens + slot), tl.load(tokens + at, real, 0) == FROM_SLOT)

    unknown = tl.load(starts + at, at < row_count, 0) == FROM_SLOT
    tl.store(starts + at, tl.load(lengths + tl.load(slots + at, unknown, 0)), unknown)


def end_step(sampled: Tensor, hidden: Tensor, batch: Batch, slots: Slots, pool: Pool, tuning: Tuning) -> None:
    layout = pool.layout
    # There is one warp, because the kernel overwrites values that it has read, and a second warp might read them late.
    launch(
        _end, (batch.rows,),
        sampled,  # [samples]
        hidden=hidden, tokens=batch.token,  # [tokens, width] and [tokens]
        slots=batch.slot, offsets=batch.offset, counts=batch.count, starts=batch.start,  # [rows]
        first_samples=batch.first_sample, lengths=slots.length, last_tokens=slots.token, num_updates=slots.num_updates,
        sampling_params=slots.sampling_params, token_counts=slots.token_counts,
        counts_stride=slots.token_counts.stride(0), decode_rows=batch.decode_rows, **_hidden_place(slots, pool),
        UPDATES=layout.max_updates, SAMPLES=power_of_two(2 + layout.max_drafts), WIDTH=layout.hidden, num_warps=1,
        launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["decode_rows", "table_width", "entry"], do_not_specialize_on_alignment=["sampled"])
def _end(
    sampled, hidden, tokens, slots, offsets, counts, starts, first_samples,
    lengths, last_tokens, num_updates, sampling_params, token_counts, counts_stride, decode_rows,
    words, tables, table_width, entry, block_words, within,
    UPDATES: tl.constexpr, SAMPLES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    await_inputs()
    row = tl.program_id(0)
    count = tl.load(counts + row)
    if count == 0:
        return
    slot, offset, first_sample = tl.load(slots + row).to(tl.int64), tl.load(offsets + row), tl.load(first_samples + row)
    decoding = row < decode_rows
    at = tl.arange(0, SAMPLES)
    taken = tl.where(first_sample < 0, 0, tl.where(decoding, count, 1))
    samples = tl.load(sampled + first_sample + at, at < taken, -1)
    drafted = at + 1 < taken
    right = drafted & (samples == tl.load(tokens + offset + 1 + at, drafted, 0))
    accepted = tl.min(tl.where(right, SAMPLES, at))
    kept = tl.where(decoding, 1 + accepted, count)
    tl.store(sampled + first_sample + at, REJECTED, (at > accepted) & (at < taken))

    buffered = tl.load(num_updates + slot)
    buffered = tl.where(buffered + count <= UPDATES, buffered + kept, kept - 1)
    tl.store(num_updates + slot, tl.where(decoding, buffered, 0))
    tl.store(lengths + slot, tl.load(starts + row) + kept)
    # The next step is already queued and will embed this token, so INVALID is stored as 0.
    tl.store(last_tokens + slot, tl.max(tl.where(at == accepted, samples, 0)), taken > 0)

    penalties = sampling_params + slot * 6 + 3
    if (tl.load(penalties) != 0) | (tl.load(penalties + 1) != 0) | (tl.load(penalties + 2) != 1):
        new = (at <= accepted) & (samples >= 0)
        # A token that occurs twice is stored twice, with the same value.
        times = tl.sum(((samples[:, None] == samples[None, :]) & new[None, :]).to(tl.int32), 1)
        marks = tl.load(token_counts + slot * counts_stride + samples, new, 0).to(tl.int32)
        marks = 2 * tl.minimum((marks >> 1) + times, MAX_COUNT) + (marks & 1)
        tl.store(token_counts + slot * counts_stride + samples, marks.to(tl.int16), new)

    if WIDTH > 0:
        saved = words + tl.load(tables + slot * table_width + entry).to(tl.int64) * block_words + within
        for first in tl.static_range(0, WIDTH, 1024):
            column = first + tl.arange(0, 1024)
            last = tl.load(hidden + (offset + kept - 1).to(tl.int64) * WIDTH + column, column < WIDTH)
            tl.store(saved + column, last.to(tl.float32), column < WIDTH)


def mtp_input(
    embedded: Tensor, hidden: Tensor | None, norms: tuple[Norm, Norm], batch: Batch, slots: Slots, pool: Pool,
    tuning: Tuning,
) -> Tensor:  # fmt: skip
    tokens, width = embedded.shape
    out = embedded.new_empty((tokens, 2 * width))
    launch(
        _mtp_input, (tokens,),
        embedded, hidden=embedded if hidden is None else hidden, out=out,  # [tokens, width]; `out` is twice as wide
        embedded_weight=norms[0].weight, embedded_eps=norms[0].eps,
        hidden_weight=norms[1].weight, hidden_eps=norms[1].eps,
        rows=batch.row, slots=batch.slot, offsets=batch.offset, starts=batch.start, **_hidden_place(slots, pool),
        WIDTH=width, BLOCK=power_of_two(width), num_warps=warps_for(width), launch_pdl=tuning.pdl,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_width", "entry"])
def _mtp_input(
    embedded, hidden, out, embedded_weight, hidden_weight, rows, slots, offsets, starts, embedded_eps, hidden_eps,
    words, tables, table_width, entry, block_words, within, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(embedded + token * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * 2 * WIDTH + column, normed(x, embedded_weight, embedded_eps, column, WIDTH), inside)

    before = tl.zeros((BLOCK,), tl.float32)
    row = tl.load(rows + token)
    if row >= 0:
        if token > tl.load(offsets + row):
            before = tl.load(hidden + (token - 1) * WIDTH + column, inside, 0.0).to(tl.float32)
        elif tl.load(starts + row) > 0:
            block = tl.load(tables + tl.load(slots + row) * table_width + entry).to(tl.int64)
            before = tl.load(words + block * block_words + within + column, inside, 0.0)
    tl.store(out + (token * 2 + 1) * WIDTH + column, normed(before, hidden_weight, hidden_eps, column, WIDTH), inside)


def _hidden_place(slots: Slots, pool: Pool) -> dict[str, Tensor | int]:
    """Returns the kernel arguments that locate a sequence's last hidden state in the pool.

    `entry` indexes the sequence's state blocks, and `within` is the offset into that block, in 4-byte words.
    """
    layout = pool.layout
    entry, within = divmod(layout.hidden_at, layout.block_words) if layout.hidden else (0, 0)
    return {
        "words": pool.words, "tables": slots.state_blocks, "table_width": layout.state_blocks,
        "entry": entry, "block_words": layout.block_words, "within": within,
    }  # fmt: skip


def copy_blocks(pairs: Tensor, pool: Pool, tuning: Tuning) -> None:
    size = pool.layout.block_words
    launch(
        _copy, (len(pairs), cdiv(size, COPY_WORDS)),
        pool.data.view(torch.int32), pairs=pairs,  # [blocks, block_words] and [copies, 2]
        BLOCK_WORDS=size, BLOCK=COPY_WORDS, num_warps=8, launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["pairs"])
def _copy(words, pairs, BLOCK_WORDS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    source = tl.load(pairs + 2 * tl.program_id(0)).to(tl.int64)
    destination = tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = at < BLOCK_WORDS
    tl.store(words + destination * BLOCK_WORDS + at, tl.load(words + source * BLOCK_WORDS + at, inside), inside)
