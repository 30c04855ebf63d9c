"""Gated DeltaNet. Generation rows take the recurrence, here, and prompt rows the chunked form."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Seats
from pagemill.kernels.triton.deltanet_parts import gates, piece, ring_at, silu, unit
from pagemill.kernels.triton.deltanet_prompt import deltanet_prompt
from pagemill.kernels.triton.launch import launch
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import DeltaNet


def deltanet(mixed: Tensor, layer: DeltaNet, batch: Batch, seats: Seats, pool: Pool, tuning: Tuning) -> Tensor:
    layout = pool.layout
    out = mixed.new_empty(batch.tokens, layout.value_heads * layout.state_dim)
    launch(
        deltanet_generate, (batch.generation_rows * layout.value_heads,),
        mixed, out, layer.conv, layer.rate, layer.dt_bias, layer.norm.weight, layer.norm.eps,
        batch.offset, batch.count, batch.start, batch.seat, seats.logged,
        pool.words, seats.state_blocks, seats.state_blocks.stride(0), seats.pieces, seats.pieces.stride(0), layer.layer,
        KEY_HEADS=layout.key_heads, HEADS=layout.value_heads, DIM=layout.state_dim, BLOCK_WORDS=layout.block_words,
        RING=layout.ring, LOG=layout.log, LOG_AT=layout.log_at, DECAYS_AT=layout.decays_at,
        num_warps=tuning.recurrence_warps,
    )  # fmt: skip
    if batch.prompt_rows:
        deltanet_prompt(out, mixed, layer, batch, seats, pool, tuning)
    return out


@triton.jit(do_not_specialize=["table_width", "sides", "layer"])
def deltanet_generate(
    mixed, out, conv, rates, dt_biases, norm, eps, offsets, counts, starts, row_seats, seats_logged,
    words, tables, table_width, pieces, sides, layer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_WORDS: tl.constexpr,
    RING: tl.constexpr, LOG: tl.constexpr, LOG_AT: tl.constexpr, DECAYS_AT: tl.constexpr,
):  # fmt: skip
    """One value head of one row. Its matrix fills the registers, so few programs share a multiprocessor and none can
    hide another's waits: everything is asked for before anything is used."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GATES_AT: tl.constexpr = CHANNELS + HEADS * DIM
    WIDTH: tl.constexpr = GATES_AT + 2 * HEADS
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    count, start, seat = tl.load(counts + row), tl.load(starts + row), tl.load(row_seats + row)
    offset = tl.load(offsets + row).to(tl.int64)
    pieces += layer * HEADS + head
    matrix_word, side_word = tl.load(pieces), tl.load(pieces + sides)
    if count == 0:
        return
    logged = tl.load(seats_logged + seat)
    table, d = tables + seat * table_width, tl.arange(0, DIM)
    matrix_at = piece(words, table, matrix_word, BLOCK_WORDS) + (d[:, None] * DIM + d[None, :])
    side = piece(words, table, side_word, BLOCK_WORDS)
    matrix = tl.load(matrix_at, eviction_policy="evict_first")

    # The query, key, value and z go side by side in one tile; z skips the convolution.
    part = tl.arange(0, 4)[:, None]
    convolved, inside = part < 3, part * DIM + d[None, :]
    key_head = head // (HEADS // KEY_HEADS)
    column = tl.where(part < 2, part * KEY_HEADS + key_head, 2 * KEY_HEADS + (part - 2) * HEADS + head) * DIM + d
    earlier = tl.where(convolved, start, 0)
    oldest = tl.load(ring_at(side, start - 3, mixed, RING, DIM) + inside, mask=earlier >= 3, other=0.0)
    older = tl.load(ring_at(side, start - 2, mixed, RING, DIM) + inside, mask=earlier >= 2, other=0.0)
    old = tl.load(ring_at(side, start - 1, mixed, RING, DIM) + inside, mask=earlier >= 1, other=0.0)
    taps = [tl.load(conv + tap * CHANNELS + column, mask=convolved, other=0.0) for tap in (0, 1, 2, 3)]
    rate, dt_bias, scales = tl.load(rates + head), tl.load(dt_biases + head), tl.load(norm + d)
    mixed += offset * WIDTH
    x, a, b = tl.load(mixed + column), tl.load(mixed + GATES_AT + head), tl.load(mixed + GATES_AT + HEADS + head)

    # With a stage for each entry, the whole log is on its way before the first is applied.
    for entry in tl.range(logged, num_stages=LOG + 1):
        entry_at = side + LOG_AT + entry * (2 * DIM) + d
        faded = matrix * tl.load(side + DECAYS_AT + entry)
        matrix = _written(faded, tl.load(entry_at), tl.load(entry_at + DIM))
    tl.debug_barrier()  # every warp has read the ring and the log before any overwrites them

    settled = logged + count > LOG
    first_entry = tl.where(settled, -1, logged)
    for t in tl.range(count, num_stages=1):
        tl.store(ring_at(side, start + t, mixed, RING, DIM) + inside, x, mask=convolved)
        summed = oldest * taps[0] + older * taps[1] + old * taps[2] + x * taps[3]
        parts = silu(tl.where(convolved, summed, x.to(tl.float32)))
        query, key, value, z = _apart(tl.where(part < 2, unit(parts), parts), DIM)
        fading, beta = gates(a, b, rate, dt_bias)
        decay = tl.exp(fading)

        following, more = mixed + (t + 1) * WIDTH, t + 1 < count
        oldest, older, old, x = older, old, x, tl.load(following + column, mask=more)
        a, b = tl.load(following + GATES_AT + head, mask=more), tl.load(following + GATES_AT + HEADS + head, mask=more)

        faded = matrix * decay
        correction = beta * (value - tl.sum(faded * key[:, None], 0))
        matrix = _written(faded, key, correction)
        entry = first_entry + t
        if entry < 0:
            tl.store(matrix_at, matrix, eviction_policy="evict_first")
        else:
            tl.store(side + LOG_AT + entry * (2 * DIM) + d, key)
            tl.store(side + LOG_AT + entry * (2 * DIM) + DIM + d, correction)
            tl.store(side + DECAYS_AT + entry, decay)
        read = tl.sum(matrix * query[:, None], 0) * DIM**-0.5
        normed = read * tl.rsqrt(tl.sum(read * read) / DIM + eps) * scales
        tl.store(out + ((offset + t) * HEADS + head) * DIM + d, normed * z)


@triton.jit
def _written(faded, key, correction):
    """The fused multiply-add is spelled out, so that an update has the same bits when it comes from the log."""
    return tl.fma(key[:, None], correction[None, :], faded)


@triton.jit
def _apart(parts, DIM: tl.constexpr):
    """[4, DIM] -> four times [DIM]"""
    even, odd = tl.split(tl.reshape(tl.trans(parts), [DIM, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth
