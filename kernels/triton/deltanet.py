"""Gated DeltaNet. Decode rows use the recurrence here or `deltanet_replay`, and prefill rows the chunked form."""

import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.triton.deltanet_math import gates, half, silu, unit
from pagemill.kernels.triton.deltanet_prefill import deltanet_prefill
from pagemill.kernels.triton.deltanet_replay import deltanet_replay, replay_obstacle, replay_options
from pagemill.kernels.triton.deltanet_state import as_stored, conv_at, load_update, piece, state_items, store_update
from pagemill.kernels.triton.launch import launch
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import DeltaNet


def deltanet(mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool, tuning: Tuning) -> Tensor:
    layout = pool.layout
    out = mixed.new_empty(batch.tokens, layout.value_heads * layout.state_dim)
    # The grid is capped at four waves of two programs per SM. A program for each padding row of a graph costs more.
    at_once = min(batch.decode_rows, max(1, 8 * tuning.sms // layout.value_heads))
    if tuning.replay_from is not None and tuning.replay_from <= batch.tokens and not replay_obstacle(layout, tuning):
        kernel, options = deltanet_replay, replay_options(layout, batch.tokens, tuning)
    else:
        round_each = tuning.deterministic and layout.state_item_bytes == 2
        kernel, options = deltanet_generate, {"num_warps": tuning.recurrence_warps, "ROUND_EACH": round_each}
    launch(
        kernel, (layout.value_heads, at_once),
        mixed,  # [tokens, queries | keys | values | z | a | b]
        out=out,  # [tokens, value_heads * dim]
        conv=layer.conv, rates=layer.rate, dt_biases=layer.dt_bias, norm=layer.norm.weight, eps=layer.norm.eps,
        offsets=batch.offset, counts=batch.count, starts=batch.start, row_slots=batch.slot, rows=batch.decode_rows,
        slots_num_updates=slots.num_updates, words=pool.words, tables=slots.state_blocks,
        table_width=slots.state_blocks.stride(0), pieces=slots.pieces,
        layer=layer.layer, aux_layer=layout.state_layers + layer.layer,
        KEY_HEADS=layout.key_heads, HEADS=layout.value_heads, DIM=layout.state_dim, BLOCK_WORDS=layout.block_words,
        CONV_LEN=layout.conv_len, UPDATES=layout.max_updates, UPDATES_AT=layout.updates_at, DECAYS_AT=layout.decays_at,
        STATE_BYTES=layout.state_item_bytes, launch_pdl=tuning.pdl, **options,
    )  # fmt: skip
    if batch.prefill_rows:
        deltanet_prefill(out, mixed, layer, batch, slots, pool, tuning)
    return out


@triton.jit(do_not_specialize=["rows", "table_width", "layer", "aux_layer"])
def deltanet_generate(
    mixed, out, conv, rates, dt_biases, norm, eps, offsets, counts, starts, row_slots, rows, slots_num_updates,
    words, tables, table_width, pieces, layer, aux_layer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_WORDS: tl.constexpr,
    CONV_LEN: tl.constexpr, UPDATES: tl.constexpr, UPDATES_AT: tl.constexpr, DECAYS_AT: tl.constexpr,
    STATE_BYTES: tl.constexpr, ROUND_EACH: tl.constexpr,
):  # fmt: skip
    """Runs the recurrence for one value head of several decode rows.

    The [DIM, DIM] state matrix fills the registers, so too few programs are resident to hide memory latency. All of a
    row's loads are therefore issued before any is used.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GATES_AT: tl.constexpr = CHANNELS + HEADS * DIM
    WIDTH: tl.constexpr = GATES_AT + 2 * HEADS
    head, d = tl.program_id(0), tl.arange(0, DIM)
    rate, dt_bias = tl.load(rates + head), tl.load(dt_biases + head)
    # The query, key, value and z are the four rows of one [4, DIM] tile. z skips the convolution.
    part = tl.arange(0, 4)[:, None]
    convolved, inside = part < 3, part * DIM + d[None, :]
    key_head = head // (HEADS // KEY_HEADS)
    column = tl.where(part < 2, part * KEY_HEADS + key_head, 2 * KEY_HEADS + (part - 2) * HEADS + head) * DIM + d
    taps = [tl.load(conv + tap * CHANNELS + column, mask=convolved, other=0.0) for tap in (0, 1, 2, 3)]
    scales = tl.load(norm + d)
    await_inputs()
    matrix_word, aux_word = tl.load(pieces + layer * HEADS + head), tl.load(pieces + aux_layer * HEADS + head)

    for row in tl.range(tl.program_id(1), rows, tl.num_programs(1), num_stages=1):
        count, start, slot = tl.load(counts + row), tl.load(starts + row), tl.load(row_slots + row)
        offset = tl.load(offsets + row).to(tl.int64)
        if count > 0:
            buffered, table = tl.load(slots_num_updates + slot), tables + slot * table_width
            matrix_at = state_items(piece(words, table, matrix_word, BLOCK_WORDS), STATE_BYTES)
            matrix_at += d[:, None] * DIM + d[None, :]
            aux = piece(words, table, aux_word, BLOCK_WORDS)
            matrix = tl.load(matrix_at).to(tl.float32)
            earlier = tl.where(convolved, start, 0)
            oldest = tl.load(conv_at(aux, start - 3, mixed, CONV_LEN, DIM) + inside, mask=earlier >= 3, other=0.0)
            older = tl.load(conv_at(aux, start - 2, mixed, CONV_LEN, DIM) + inside, mask=earlier >= 2, other=0.0)
            old = tl.load(conv_at(aux, start - 1, mixed, CONV_LEN, DIM) + inside, mask=earlier >= 1, other=0.0)
            x, a, b = _inputs(mixed + offset * WIDTH, column, GATES_AT + head, HEADS)

            # With one pipeline stage for each entry, all buffered updates are loading before the first is applied.
            for index in tl.range(buffered, num_stages=UPDATES + 1):
                faded = matrix * tl.load(aux + DECAYS_AT + index)
                key, correction = load_update(aux + UPDATES_AT, index, d, None, DIM, STATE_BYTES)
                matrix = _updated(faded, key, correction, ROUND_EACH)
            # Every warp must have read the conv state and the update buffer before any overwrites them.
            tl.debug_barrier()

            # If the update buffer would overflow, the first token's update is written to the state matrix instead. Its
            # buffer index is then -1.
            first_entry = tl.where(buffered + count > UPDATES, -1, buffered)
            for t in tl.range(count, num_stages=1):
                tl.store(conv_at(aux, start + t, mixed, CONV_LEN, DIM) + inside, x, mask=convolved)
                summed = oldest * taps[0] + older * taps[1] + old * taps[2] + x * taps[3]
                parts = silu(tl.where(convolved, summed, x.to(tl.float32)))
                parts = tl.where(part < 2, unit(parts), parts)
                _, key, value, z = _unstack(parts, DIM)
                fading, beta = gates(a, b, rate, dt_bias)
                oldest, older, old = older, old, x
                following = offset + tl.minimum(t + 1, count - 1)
                x, a, b = _inputs(mixed + following * WIDTH, column, GATES_AT + head, HEADS)

                decay, entry = tl.exp(fading), first_entry + t
                faded = matrix * decay
                key = as_stored(key, STATE_BYTES)
                correction = as_stored(beta * (value - tl.sum(faded * key[:, None], 0)), STATE_BYTES)
                matrix = _updated(faded, key, correction, ROUND_EACH)
                if entry < 0:
                    tl.store(matrix_at, as_stored(matrix, STATE_BYTES))
                else:
                    store_update(aux + UPDATES_AT, entry, d, key, correction, None, DIM, STATE_BYTES)
                    tl.store(aux + DECAYS_AT + entry, decay)
                # The query is extracted this late because the registers cannot hold it beside the key.
                query = _unstack(parts * DIM**-0.5, DIM)[0]
                read = tl.sum(matrix * query[:, None], 0)
                normed = read * tl.rsqrt(tl.sum(read * read) / DIM + eps) * scales
                tl.store(out + ((offset + t) * HEADS + head) * DIM + d, normed * z)


@triton.jit
def _inputs(token, column, gate, HEADS: tl.constexpr):
    return tl.load(token + column), tl.load(token + gate), tl.load(token + gate + HEADS)


@triton.jit
def _updated(faded, key, correction, ROUND: tl.constexpr):
    """Applies one rank-1 update. The explicit FMA gives the same bits whether or not the update was buffered."""
    matrix = tl.fma(key.to(tl.float32)[:, None], correction.to(tl.float32)[None, :], faded)
    if ROUND:
        matrix = half(matrix).to(tl.float32)
    return matrix


@triton.jit
def _unstack(parts, DIM: tl.constexpr):
    """Splits a [4, DIM] tile into four [DIM] vectors."""
    even, odd = tl.split(tl.reshape(tl.trans(parts), [DIM, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth
