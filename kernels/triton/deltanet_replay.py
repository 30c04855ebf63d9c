"""Gated DeltaNet's decode step on the tensor cores, where checking drafts costs about as much as one token.

The state is never brought up to date in registers. Let S be the stored matrix, and k, u and g the keys, corrected
values and running log decays of the later updates: first the buffered ones, then the step's. At update t, a vector p
(a *probe*) reads

    p S[t] = exp(g[t]) p S + sum over j <= t of exp(g[t] - g[j]) (p . k[j]) u[j]

so the step's keys and queries, as the rows of one tile, pass over the matrix once. Dots take float16 operands whatever
the state's dtype, and accumulate in float32. The state is left as `deltanet_generate` would leave it, so steps may
alternate between the two kernels.

A row with more tokens than a tile holds is processed in two chunks, one after the other. The first chunk leaves the
state as a step of its own would, and the second continues from there.

No dot has 64 rows, so none becomes a wgmma or uses tensor memory: see `EARLY_REUSE` and `Tuning.scan_columns`.
"""

import triton
import triton.language as tl

from pagemill.kernels.layout import Layout
from pagemill.kernels.triton.deltanet_math import gates, half, silu, unit
from pagemill.kernels.triton.deltanet_state import as_stored, conv_at, load_update, piece, state_items, store_update
from pagemill.kernels.triton.launch import dot
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning

# A tile holds this many of a row's tokens. The wide one has twice the warps, so it suits only a few rows.
NARROW_TOKENS, WIDE_TOKENS = 8, 16
# This many rows of the matrix are written back at a time.
SLAB = tl.constexpr(32)


def replay_obstacle(layout: Layout, tuning: Tuning) -> str | None:
    """Returns the reason why `Tuning.replay_from` has no effect, or None if it has one."""
    if tuning.deterministic:
        return "its results depend on how full the update buffer is, which --deterministic forbids"
    if layout.item_bytes != 2:
        return "it needs a 16-bit dtype"
    if layout.state_dim < SLAB.value:
        return f"it needs heads of size {SLAB.value} or more"
    if not 0 < layout.max_updates <= NARROW_TOKENS or layout.max_drafts >= WIDE_TOKENS:
        return f"it needs an update buffer of 1 to {NARROW_TOKENS} entries, and under {WIDE_TOKENS} drafts"
    return None


def replay_options(layout: Layout, tokens: int, tuning: Tuning) -> dict[str, int]:
    """Returns the tile for a batch of `tokens` tokens."""
    has_long_rows = layout.max_drafts >= NARROW_TOKENS
    if has_long_rows and NARROW_TOKENS < tokens <= tuning.wide_replay_until:
        return {"TOKENS": WIDE_TOKENS, "CHUNKS": 1, "num_warps": 8}
    return {"TOKENS": NARROW_TOKENS, "CHUNKS": 2 if has_long_rows else 1, "num_warps": 4}


@triton.jit(do_not_specialize=["rows", "table_width", "layer", "aux_layer"])
def deltanet_replay(
    mixed, out, conv, rates, dt_biases, norm, eps, offsets, counts, starts, row_slots, rows, slots_num_updates,
    words, tables, table_width, pieces, layer, aux_layer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_WORDS: tl.constexpr,
    CONV_LEN: tl.constexpr, UPDATES: tl.constexpr, UPDATES_AT: tl.constexpr,
    DECAYS_AT: tl.constexpr, STATE_BYTES: tl.constexpr, TOKENS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Decodes one value head of several rows. A row is held in [TILE, DIM] tiles, whose halves are:

    probes        the tokens' keys               their queries
    values        the tokens' values             their z
    keys          the tokens' keys               the buffered keys
    settled       the tokens' corrected values   the buffered corrected values

    Each half has TOKENS rows. A row of the batch has at most CHUNKS * TOKENS tokens, and as many buffered updates.
    """
    TILE: tl.constexpr = 2 * TOKENS
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GATES_AT: tl.constexpr = CHANNELS + HEADS * DIM
    WIDTH: tl.constexpr = GATES_AT + 2 * HEADS
    head, i, d = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    token, is_key = i % TOKENS, i < TOKENS
    # These are the offsets of the two tiles' rows, within a token's inputs and within an entry of the conv state.
    probe_column = (tl.where(is_key, KEY_HEADS, 0) + head // (HEADS // KEY_HEADS)) * DIM
    value_column = (tl.where(is_key, 0, HEADS) + 2 * KEY_HEADS + head) * DIM
    probe_slot, value_slot = is_key.to(tl.int32) * DIM, 2 * DIM
    rate, dt_bias = tl.load(rates + head), tl.load(dt_biases + head)
    await_inputs()
    matrix_word, aux_word = tl.load(pieces + layer * HEADS + head), tl.load(pieces + aux_layer * HEADS + head)
    # A program takes all the chunks of one row, and then those of the row that is `stride` further on.
    first_row, stride, end = tl.program_id(1), tl.num_programs(1), rows
    if CHUNKS > 1:
        end = first_row + tl.cdiv(rows - first_row, stride) * stride * CHUNKS

    # Loop-invariant code motion is off, because hoisted addresses would fill the registers.
    for at in tl.range(first_row, end, stride, num_stages=1, disable_licm=True):
        # Earlier chunks have processed `done` of the row's tokens, and `left` remain.
        row, done = at, 0
        if CHUNKS > 1:
            row, done = first_row + at // stride // CHUNKS * stride, at // stride % CHUNKS * TOKENS
        left, start, slot = tl.load(counts + row) - done, tl.load(starts + row) + done, tl.load(row_slots + row)
        offset = tl.load(offsets + row).to(tl.int64) + done
        count = tl.minimum(left, TOKENS) if CHUNKS > 1 else left
        if count > 0:
            buffered, table = tl.load(slots_num_updates + slot), tables + slot * table_width
            matrix_at = state_items(piece(words, table, matrix_word, BLOCK_WORDS), STATE_BYTES)
            aux = piece(words, table, aux_word, BLOCK_WORDS)
            inputs, real = mixed + offset * WIDTH, token < count
            if CHUNKS > 1:
                overflows = buffered + left > UPDATES
                if done > 0:
                    # The first chunk wrote its first token to the matrix, and left the others in the update buffer.
                    buffered, overflows = done - 1, False
                elif buffered > TOKENS:
                    # The tile has no room for so many updates, so they go into the matrix first.
                    _apply_buffer(matrix_at, aux + UPDATES_AT, aux + DECAYS_AT, buffered, TILE, DIM, STATE_BYTES)
                    buffered = 0
                # Every warp must have written the state before any reads it.
                tl.debug_barrier()

            probe_window = _window(
                inputs, probe_column, aux, probe_slot, start, token, real, real, WIDTH, CONV_LEN, DIM
            )
            value_window = _window(
                inputs, value_column, aux, value_slot, start, token, real, real & is_key, WIDTH, CONV_LEN, DIM
            )
            gates_at = inputs + token * WIDTH + GATES_AT + head
            a, b = tl.load(gates_at, mask=real, other=0.0), tl.load(gates_at + HEADS, mask=real, other=0.0)
            in_buffer = ~is_key & (token < buffered)
            old_decays = tl.load(aux + DECAYS_AT + token, mask=in_buffer, other=1.0)
            old_keys, old_corrections = load_update(
                aux + UPDATES_AT, token[:, None], d, in_buffer[:, None], DIM, STATE_BYTES
            )

            probes = unit(silu(_convolved(probe_window, conv + probe_column[:, None] + d, CHANNELS)))
            value_taps = conv + tl.broadcast_to((2 * KEY_HEADS + head) * DIM + d, [TILE, DIM])
            values = _convolved(value_window, value_taps, CHANNELS)
            # z is not convolved.
            values = silu(tl.where(is_key[:, None], values, value_window[3].to(tl.float32)))
            # Every warp must have read the conv state and the update buffer before any overwrites them.
            tl.debug_barrier()
            slots = conv_at(aux, start + token, mixed, CONV_LEN, DIM)
            tl.store((slots + probe_slot)[:, None] + d, probe_window[3], mask=real[:, None])
            tl.store((slots + value_slot)[:, None] + d, value_window[3], mask=(real & is_key)[:, None])

            # The matrix is loaded late: held beside the convolution's inputs, it would lower occupancy.
            matrix = tl.load(matrix_at + tl.arange(0, DIM)[:, None] * DIM + d)
            # Multiplying by 1 stops the compiler from moving the matrix through shared memory before the cast.
            if STATE_BYTES == 4:
                matrix = half(matrix * tl.minimum(count, 1))

            fading, beta = gates(a, b, rate, dt_bias)
            # A log decay of -32 already erases the state, and the floor keeps differences of the sums precise.
            steps = tl.maximum(tl.where(is_key, fading, tl.log(old_decays)), -32.0)
            # `order` is each update's time, with the buffered ones first, and `now` is each probe's.
            order = tl.where(is_key, token + TOKENS, token)
            now = (token + TOKENS)[:, None]
            at_update = tl.sum(tl.where(order[None, :] <= order[:, None], steps[None, :], 0.0), 1)
            at_probe = tl.sum(tl.where(order[None, :] <= now, steps[None, :], 0.0), 1)
            # A query sees its own token's update, and a key does not.
            sees = order[None, :] < now + tl.where(is_key, 0, 1)[:, None]
            between = tl.exp(tl.where(sees, at_probe[:, None] - at_update[None, :], float("-inf")))

            # The first dot's shape decides the warp layout of them all, so the widest comes first.
            probes16 = probes.to(tl.float16)
            keys = tl.where(is_key[:, None], probes16, old_keys.to(tl.float16))
            from_matrix = dot(probes16, matrix) * tl.exp(at_probe)[:, None]
            scores = (dot(probes16, tl.trans(keys)) * between).to(tl.float16)
            settled = half(old_corrections)
            corrections, read = tl.zeros([TILE, DIM], tl.float32), dot(scores, settled, from_matrix)
            # Each iteration makes one more token's corrected value final.
            for _ in tl.range(count, num_stages=1):
                corrections = tl.where(real, beta, 0.0)[:, None] * (values - read)
                settled = tl.where(is_key[:, None], half(corrections), settled)
                read = dot(scores, settled, from_matrix)

            read *= DIM**-0.5
            normed = read * tl.rsqrt(tl.sum(read * read, 1) / DIM + eps)[:, None] * tl.load(norm + d)
            out_at = out + ((offset + token[:, None]) * HEADS + head) * DIM + d
            tl.store(out_at, normed * values, mask=(real & ~is_key)[:, None])

            full = overflows if CHUNKS > 1 else buffered + count > UPDATES
            # If the update buffer is full, the first token's update is written to the state matrix instead. Its buffer
            # index is then -1.
            entry = tl.where(full, -1, buffered) + token
            appended = real & is_key & (entry >= 0)
            store_update(aux + UPDATES_AT, entry[:, None], d, probes, corrections, appended[:, None], DIM, STATE_BYTES)
            tl.store(aux + DECAYS_AT + entry, tl.exp(fading), mask=appended)
            if full:
                # Every warp must have read the matrix before any overwrites it.
                tl.debug_barrier()
                at_first = tl.sum(tl.where(i == 0, at_update, 0.0))
                weights = tl.exp(tl.where(order <= TOKENS, at_first - at_update, float("-inf")))
                faded_keys = (keys * weights[:, None]).to(tl.float16)
                _write_back(matrix_at, tl.exp(at_first), faded_keys, settled, DIM, STATE_BYTES)


@triton.jit
def _window(
    inputs, column, aux, slot, start, token, real, convolved,
    WIDTH: tl.constexpr, CONV_LEN: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Loads the convolution's four inputs for each tile row, oldest first, using the conv state for earlier steps."""
    window = ()  # type: tuple
    for tap in tl.static_range(4):
        back = token + (tap - 3)
        at = tl.where(
            back >= 0, inputs + back * WIDTH + column, conv_at(aux, start + back, inputs, CONV_LEN, DIM) + slot
        )
        if WIDTH % 8 == 0:
            # The alignment is in bytes. The compiler loses track of it in the `tl.where`.
            at = tl.multiple_of(at, 16)
        wanted = real if tap == 3 else convolved & (start + back >= 0)
        window += (tl.load(at[:, None] + tl.arange(0, DIM)[None, :], mask=wanted[:, None], other=0.0),)
    return window


@triton.jit
def _convolved(window, taps_at, CHANNELS: tl.constexpr):
    summed = tl.zeros(taps_at.shape, tl.float32)
    for tap in tl.static_range(4):
        summed = tl.fma(window[tap].to(tl.float32), tl.load(taps_at + tap * CHANNELS), summed)
    return summed


@triton.jit
def _apply_buffer(
    matrix_at, updates, decays, buffered, TILE: tl.constexpr, DIM: tl.constexpr, STATE_BYTES: tl.constexpr
):
    """Writes all the buffered updates, up to TILE of them, into the matrix."""
    entry, d = tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    steps = tl.log(tl.load(decays + entry, mask=entry < buffered, other=1.0))
    keys, corrections = load_update(updates, entry[:, None], d, (entry < buffered)[:, None], DIM, STATE_BYTES)
    weights = tl.exp(tl.sum(tl.where(entry[None, :] > entry[:, None], steps[None, :], 0.0), 1))
    faded_keys = (keys * weights[:, None]).to(tl.float16)
    _write_back(matrix_at, tl.exp(tl.sum(steps)), faded_keys, half(corrections), DIM, STATE_BYTES)


@triton.jit
def _write_back(matrix_at, decay, keys, corrections, DIM: tl.constexpr, STATE_BYTES: tl.constexpr):
    """Stores matrix * decay + keys.T @ corrections. The matrix was just read, so it comes from the L2 cache."""
    for first in tl.range(0, DIM, SLAB, num_stages=3):
        slab_rows = first + tl.arange(0, SLAB)[:, None]
        at = matrix_at + slab_rows * DIM + tl.arange(0, DIM)[None, :]
        slab_keys = tl.gather(tl.trans(keys), tl.broadcast_to(slab_rows, [SLAB, keys.shape[0]]), 0)
        tl.store(at, as_stored(dot(slab_keys, corrections, tl.load(at).to(tl.float32) * decay), STATE_BYTES))
