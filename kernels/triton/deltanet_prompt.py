"""Gated DeltaNet for prompt rows: the chunked form, on the tensor cores.

For a chunk that starts from the matrix S, let g be the running sum of log decays, and F[i, j] = exp(g[i] - g[j]) for
j <= i. The corrected values u solve (I + beta F * k k' below the diagonal) u = beta (v - exp(g) k S). With T the
inverse of that triangle:

    u      = T beta v - T beta exp(g) k S            = values + erasers S
    output = exp(g) q S + (F * q k') u               = queries S + scores u
    next S = exp(g[-1]) S + (F[-1] k)' u             = decay S + keys' u

The terms on the right do not depend on S. `prepare_chunks` finds them for all chunks at once, `scan_chunks` carries S
along each row, and `gate_outputs` applies the norm, which needs the columns that the scan keeps in separate programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Seats
from pagemill.kernels.triton.deltanet_parts import gates, piece, ring_at, silu, unit
from pagemill.kernels.triton.launch import cdiv, dot, launch, power_of_two
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import DeltaNet

ROWS = tl.constexpr(32)  # looked at together by a program that seeks its chunk
# What `prepare_chunks` leaves for each token and head, in units of the head's size. The scores are a chunk long.
QUERIES, KEYS, ERASERS, VALUES, SCORES = (tl.constexpr(index) for index in range(5))


def deltanet_prompt(
    out: Tensor, mixed: Tensor, layer: DeltaNet, batch: Batch, seats: Seats, pool: Pool, tuning: Tuning
) -> None:
    layout = pool.layout
    heads, dim = layout.value_heads, layout.state_dim
    # A chunk divides a block, so a prompt that is cut between blocks has the same chunks, and the same bits.
    chunk = 128 // mixed.element_size()
    columns = min(dim, chunk)
    terms = mixed.new_empty(batch.tokens, heads, SCORES.value * dim + chunk)
    decays = mixed.new_empty(batch.tokens, heads, dtype=torch.float32)  # of a whole chunk, at its first token
    shared = (
        mixed, terms, decays, batch.offset, batch.count, batch.start, batch.seat, batch.generation_rows, batch.rows,
        pool.words, seats.state_blocks, seats.state_blocks.stride(0), seats.pieces, seats.pieces.stride(0), layer.layer,
    )  # fmt: skip
    shape = {"KEY_HEADS": layout.key_heads, "HEADS": heads, "DIM": dim}
    more = {"BLOCK_WORDS": layout.block_words, "RING": layout.ring, "CHUNK": chunk}
    launch(
        prepare_chunks, (heads, batch.tokens // chunk + batch.prompt_rows),
        *shared, layer.conv, layer.rate, layer.dt_bias, **shape, **more, LEVELS=chunk.bit_length() - 1, num_stages=1,
    )  # fmt: skip
    # These programs are large, and a graph's rows are mostly padding: start no more than will fill the device twice.
    at_once = min(batch.prompt_rows, cdiv(2 * tuning.sms, heads * dim // columns))
    launch(
        scan_chunks, (dim // columns, heads, at_once),
        *shared, out, **shape, **more, COLUMNS=columns, LAST=power_of_two(layout.ring),
        num_stages=tuning.scan_stages(mixed.element_size()),
    )  # fmt: skip
    launch(
        gate_outputs, (batch.tokens,),
        out, mixed, layer.norm.weight, layer.norm.eps, batch.row, batch.generation_rows,
        **shape, LINES=power_of_two(heads),
    )  # fmt: skip


VARYING = ["first_row", "rows", "table_width", "sides", "layer"]


@triton.jit(do_not_specialize=VARYING)
def prepare_chunks(
    mixed, terms, decays, offsets, counts, starts, row_seats, first_row, rows,
    words, tables, table_width, pieces, sides, layer, conv, rates, dt_biases,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_WORDS: tl.constexpr, RING: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """One value head of one chunk. Past the row's end, keys and log decays are zero."""
    GATES_AT: tl.constexpr = 2 * (KEY_HEADS + HEADS) * DIM
    WIDTH: tl.constexpr = GATES_AT + 2 * HEADS
    kind: tl.constexpr = mixed.dtype.element_ty
    head = tl.program_id(0)
    row, first = _find_chunk(tl.program_id(1), counts, first_row, rows, CHUNK)
    if row >= rows:
        return
    count, start, offset = tl.load(counts + row), tl.load(starts + row), tl.load(offsets + row).to(tl.int64)
    table = tables + tl.load(row_seats + row) * table_width
    side = piece(words, table, tl.load(pieces + sides + layer * HEADS + head), BLOCK_WORDS)
    i, d = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    t = first + i
    real, inputs = t < count, mixed + offset * WIDTH
    terms += ((offset + t) * HEADS + head)[:, None] * (SCORES * DIM + CHUNK)

    gates_at = inputs + t.to(tl.int64) * WIDTH + GATES_AT + head
    a, b = tl.load(gates_at, mask=real, other=0.0), tl.load(gates_at + HEADS, mask=real, other=0.0)
    fading, beta = gates(a, b, tl.load(rates + head), tl.load(dt_biases + head))
    since_start, until_end, between, decay = _fades(tl.where(real, fading, 0.0), CHUNK)
    tl.store(decays + (offset + first) * HEADS + head, decay)

    key_head = head // (HEADS // KEY_HEADS)
    key = _convolved(inputs, side, conv, 1, KEY_HEADS + key_head, t, start, count, KEY_HEADS, HEADS, DIM, RING)
    key = unit(key).to(kind)
    tl.store(terms + KEYS * DIM + d, key * until_end[:, None], mask=real[:, None])
    query = unit(_convolved(inputs, side, conv, 0, key_head, t, start, count, KEY_HEADS, HEADS, DIM, RING)).to(kind)
    tl.store(terms + QUERIES * DIM + d, query * since_start[:, None], mask=real[:, None])
    tl.store(terms + SCORES * DIM + i[None, :], dot(query, tl.trans(key)) * between, mask=real[:, None])

    below = tl.where(i[:, None] > i[None, :], dot(key, tl.trans(key)) * between * beta[:, None], 0.0)
    solver = _inverse(below, tl.float32 if kind == tl.float32 else tl.float16, CHUNK, LEVELS) * beta[None, :]
    tl.store(terms + ERASERS * DIM + d, _fine_dot(solver * -since_start[None, :], key), mask=real[:, None])
    value = _convolved(inputs, side, conv, 2, 2 * KEY_HEADS + head, t, start, count, KEY_HEADS, HEADS, DIM, RING)
    tl.store(terms + VALUES * DIM + d, _fine_dot(solver, value.to(kind)), mask=real[:, None])


@triton.jit(do_not_specialize=VARYING)
def scan_chunks(
    mixed, terms, decays, offsets, counts, starts, row_seats, first_row, rows,
    words, tables, table_width, pieces, sides, layer, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_WORDS: tl.constexpr, RING: tl.constexpr,
    CHUNK: tl.constexpr, COLUMNS: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """Some columns of one value head's matrix. They are held transposed: each product then takes its left side from
    the registers that the last one filled, and its right side from memory that was fetched ahead."""
    WIDTH: tl.constexpr = 2 * (KEY_HEADS + HEADS) * DIM + 2 * HEADS
    kind: tl.constexpr = mixed.dtype.element_ty
    column, head = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    i, d = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    pieces += layer * HEADS + head
    for row in tl.range(first_row + tl.program_id(2), rows, tl.num_programs(2), num_stages=1):
        count = tl.load(counts + row)
        if count > 0:
            start, offset = tl.load(starts + row), tl.load(offsets + row).to(tl.int64)
            table = tables + tl.load(row_seats + row) * table_width
            matrix_at = piece(words, table, tl.load(pieces), BLOCK_WORDS) + (d * DIM + column[:, None])
            matrix = tl.load(matrix_at, mask=start > 0, other=0.0)
            for first in range(0, count, CHUNK):
                line, real = ((offset + first + i) * HEADS + head)[:, None], (first + i < count)[:, None]
                at = terms + line * (SCORES * DIM + CHUNK)
                erasers = tl.load(at + ERASERS * DIM + d, mask=real, other=0.0)
                values = tl.load(at + VALUES * DIM + column[None, :], mask=real, other=0.0)
                queries = tl.load(at + QUERIES * DIM + d, mask=real, other=0.0)
                scores = tl.load(at + SCORES * DIM + i[None, :], mask=real, other=0.0)
                keys = tl.load(at + KEYS * DIM + d, mask=real, other=0.0)
                decay = tl.load(decays + (offset + first) * HEADS + head)
                rounded = matrix.to(kind)
                corrected = dot(rounded, tl.trans(erasers), tl.trans(values).to(tl.float32)).to(kind)
                read = dot(corrected, tl.trans(scores), dot(rounded, tl.trans(queries)))
                matrix = dot(corrected, keys, matrix * decay)
                tl.store(out + line * DIM + column[None, :], tl.trans((read * DIM**-0.5).to(kind)), mask=real)
            tl.store(matrix_at, matrix)

            # The ring takes the row's last inputs only now, because `prepare_chunks` had to read the ones before.
            side = piece(words, table, tl.load(pieces + sides), BLOCK_WORDS)
            t = count - 1 - tl.arange(0, LAST)[:, None]
            kept = (t >= 0) & (t >= count - RING)
            for part in tl.static_range(3):
                source = part * KEY_HEADS + (head if part == 2 else head // (HEADS // KEY_HEADS))
                x = tl.load(mixed + (offset + t) * WIDTH + source * DIM + column[None, :], mask=kept)
                tl.store(ring_at(side, start + t, mixed, RING, DIM) + part * DIM + column[None, :], x, mask=kept)


@triton.jit(do_not_specialize=["first_row"])
def gate_outputs(
    out, mixed, norm, eps, token_rows, first_row,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """The gated norm of one prompt token's heads, in place."""
    Z_AT: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    token = tl.program_id(0).to(tl.int64)
    if tl.load(token_rows + token) < first_row:
        return
    head, d = tl.arange(0, LINES)[:, None], tl.arange(0, DIM)[None, :]
    at, real = out + token * (HEADS * DIM) + (head * DIM + d), head < HEADS
    read = tl.load(at, mask=real, other=0.0).to(tl.float32)
    z = tl.load(mixed + token * (Z_AT + HEADS * DIM + 2 * HEADS) + Z_AT + (head * DIM + d), mask=real, other=0.0)
    normed = read * tl.rsqrt(tl.sum(read * read, 1) / DIM + eps)[:, None] * tl.load(norm + d)
    tl.debug_barrier()  # with few heads, several warps read the same values
    tl.store(at, normed * silu(z.to(tl.float32)), mask=real)


@triton.jit
def _find_chunk(index, counts, first_row, rows, CHUNK: tl.constexpr):
    """The row of the step's chunk `index` (`rows` or more if there is none), and the chunk's first token there."""
    row, skipped, counted = first_row, 0, 0
    for first in range(first_row, rows, ROWS):
        some = first + tl.arange(0, ROWS)
        chunks = tl.cdiv(tl.load(counts + some, mask=some < rows, other=0), CHUNK)
        earlier = counted + tl.cumsum(chunks, 0) <= index
        row += tl.sum(earlier.to(tl.int32))
        skipped += tl.sum(tl.where(earlier, chunks, 0))
        counted += tl.sum(chunks)
    return row, (index - skipped) * CHUNK


@triton.jit
def _convolved(
    inputs, side, conv, PART: tl.constexpr, source, t, start, count,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """Head `source` of the projection, convolved at the row's tokens `t` -> float32 [tokens, DIM]"""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * DIM + 2 * HEADS
    d = tl.arange(0, DIM)[None, :]
    summed = tl.zeros([t.shape[0], DIM], tl.float32)
    for tap in tl.static_range(4):
        back = t[:, None] + (tap - 3)
        in_step = inputs + back.to(tl.int64) * WIDTH + source * DIM
        at = tl.where(back >= 0, in_step, ring_at(side, start + back, inputs, RING, DIM) + PART * DIM)
        if WIDTH % 8 == 0:
            at = tl.multiple_of(at, [16, 16])  # bytes; the compiler loses track of them in the choice
        x = tl.load(at + d, mask=(t[:, None] < count) & (start + back >= 0), other=0.0)
        summed += x * tl.load(conv + tap * CHANNELS + source * DIM + d)
    return silu(summed)


@triton.jit
def _fades(fading, CHUNK: tl.constexpr):
    """From log decays: exp(g), F[-1], F and exp(g[-1]). Only differences that are at most 0 are exponentiated.

    After one token that forgets everything, a plain running sum is too large to hold the small terms that follow. So
    whole parts, whose sums are exact, are kept apart from fractions.
    """
    fading = tl.maximum(fading, -128.0)
    whole = tl.ceil(fading)
    wholes, fractions = tl.cumsum(whole, 0), tl.cumsum(fading - whole, 0)
    i = tl.arange(0, CHUNK)
    all_wholes, all_fractions = tl.sum(whole), tl.sum(tl.where(i == CHUNK - 1, fractions, 0.0))
    gaps = (wholes[:, None] - wholes[None, :]) + (fractions[:, None] - fractions[None, :])
    return (
        tl.exp(wholes + fractions),
        tl.exp((all_wholes - wholes) + (all_fractions - fractions)),
        tl.exp(tl.where(i[:, None] >= i[None, :], gaps, float("-inf"))),
        tl.exp(all_wholes + all_fractions),
    )


@triton.jit
def _inverse(below, kind: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr):
    """Of I + `below`, by substitution: the inverses of two blocks on the diagonal give that of the block of both.

    Every entry on the way is about 1 at most, even if all keys are equal, so float16 holds them. One step of refinement
    then wins back the digits that it dropped.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    identity = (i == j).to(tl.float32)
    inverse = (identity - tl.where(i ^ j == 1, below, 0.0)).to(kind)
    for level in range(1, LEVELS):
        corner = tl.where((i ^ j) >> level == 1, -below, 0.0).to(kind)
        inverse = dot(dot(inverse, corner).to(kind), inverse, inverse.to(tl.float32)).to(kind)
    wide = inverse.to(tl.float32)
    if kind != tl.float32:
        wide = dot(inverse, (identity - wide - _fine_dot(below, inverse)).to(kind), wide)
    return wide


@triton.jit
def _fine_dot(left, right):
    """float32 `left` goes in as two halves. In a run of one token these sums cancel, and would magnify its rounding."""
    high = left.to(right.dtype)
    product = dot(high, right)
    if right.dtype != tl.float32:
        product = dot((left - high).to(right.dtype), right, product)
    return product
