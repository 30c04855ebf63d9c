"""Gated DeltaNet for prefill rows: the chunked form, on the tensor cores.

For a chunk that starts from the matrix S, let g be the running sum of log decays, and F[i, j] = exp(g[i] - g[j]) for
j <= i. The corrected values u solve (I + beta F * k k' below the diagonal) u = beta (v - exp(g) k S). With T the
inverse of that triangle:

    u      = T beta v - T beta exp(g) k S    = values + w S
    output = exp(g) q S + (F * q k') u       = exp(g) q S + scores u
    next S = exp(g[-1]) S + k' F[-1] u

This is the WY form, with the sign taken into w.
Values, w and scores do not depend on S, so `convolve_chunks` and `solve_chunks` find them for all chunks at once.
`scan_chunks` carries S along each row. `gate_outputs` applies the norm, which spans several of the scan's programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.triton.deltanet_math import gates, half, silu, unit
from pagemill.kernels.triton.deltanet_state import as_stored, conv_at, piece, state_items
from pagemill.kernels.triton.launch import cdiv, dot, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import DeltaNet

# `_find_chunk` scans this many rows at a time.
ROWS = tl.constexpr(32)
# This many tokens are convolved at a time.
STEP = tl.constexpr(8)
# These index the vectors that each chunk has for each value head: beta, g in two parts, exp(g) and F[-1].
BETA, WHOLES, FRACTIONS, SINCE_START, UNTIL_END, VECTORS = (tl.constexpr(index) for index in range(6))


def deltanet_prefill(
    out: Tensor, mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool, tuning: Tuning
) -> None:
    layout = pool.layout
    heads, dim, sources = layout.value_heads, layout.state_dim, 2 * layout.key_heads + layout.value_heads
    # The chunk size divides the block size, so cutting a prompt at a block boundary changes no chunk and no bit.
    chunk = 16 if layout.item_bytes == 4 else 64
    chunks, columns = batch.tokens // chunk + batch.prefill_rows, min(dim, tuning.scan_columns())
    qkv = mixed.new_empty(batch.tokens, sources, dim)  # [tokens, convolved queries | keys | values]
    # [tokens, heads, w | scores], as the module's docstring defines them
    terms = mixed.new_empty(batch.tokens, heads, dim + chunk)
    vectors = mixed.new_empty(chunks, heads, VECTORS.value, chunk, dtype=torch.float32)
    rows = {"offsets": batch.offset, "counts": batch.count, "first_row": batch.decode_rows, "rows": batch.rows}
    state = {
        "starts": batch.start, "row_slots": batch.slot, "words": pool.words, "pieces": slots.pieces,
        "tables": slots.state_blocks, "table_width": slots.state_blocks.stride(0),  # [slots, state_blocks]
    }  # fmt: skip
    shape = {"KEY_HEADS": layout.key_heads, "HEADS": heads, "DIM": dim}
    launch(
        convolve_chunks, (sources, chunks),
        mixed,  # [tokens, queries | keys | values | z | a | b]
        qkv=qkv, vectors=vectors, conv=layer.conv, rates=layer.rate, dt_biases=layer.dt_bias,
        **rows, **state, aux_layer=layout.state_layers + layer.layer,
        **shape, CHUNK=chunk, BLOCK_WORDS=layout.block_words,
        CONV_LEN=layout.conv_len, LAST=power_of_two(layout.conv_len),
        launch_pdl=tuning.pdl,
    )  # fmt: skip
    # There is one stage, because the inverse's loop loads nothing and its dots feed each other, which is unsafe to
    # pipeline (see `Tuning.scan_columns`).
    launch(
        solve_chunks, (heads, chunks), qkv, terms=terms, vectors=vectors, **rows,
        **shape, CHUNK=chunk, LEVELS=chunk.bit_length() - 1, num_stages=1, launch_pdl=tuning.pdl,
    )  # fmt: skip
    # These programs are large, and a graph's rows are mostly padding, so the grid is capped at two programs per SM.
    at_once = min(batch.prefill_rows, cdiv(2 * tuning.sms, heads * dim // columns))
    launch(
        scan_chunks, (dim // columns, heads, at_once),
        out,  # [tokens, value_heads * dim]
        qkv=qkv, terms=terms, vectors=vectors, **rows, **state, layer=layer.layer,
        **shape, CHUNK=chunk, BLOCK_WORDS=layout.block_words, COLUMNS=columns, STAGES=tuning.scan_stages(),
        STATE_BYTES=layout.state_item_bytes, ROUND_EACH=tuning.deterministic and layout.state_item_bytes == 2,
        num_warps=8 if layout.item_bytes == 4 else 4, launch_pdl=tuning.pdl,
    )  # fmt: skip
    launch(
        gate_outputs, (batch.tokens,),
        out, mixed=mixed, norm=layer.norm.weight, eps=layer.norm.eps, token_rows=batch.row, first_row=batch.decode_rows,
        **shape, PADDED_HEADS=power_of_two(heads), launch_pdl=tuning.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_row", "rows", "table_width", "aux_layer"])
def convolve_chunks(
    mixed, qkv, vectors, conv, rates, dt_biases, offsets, counts, first_row, rows,
    starts, row_slots, words, tables, table_width, pieces, aux_layer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_WORDS: tl.constexpr, CONV_LEN: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """Convolves one query, key or value head over one chunk. A value head's program also computes its gates."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * DIM + 2 * HEADS
    await_inputs()
    source = tl.program_id(0)
    row, first = _find_chunk(offsets, counts, first_row, rows, CHUNK)
    if row < 0:
        return
    count, start, offset = tl.load(counts + row), tl.load(starts + row), tl.load(offsets + row).to(tl.int64)
    part = tl.minimum(source // KEY_HEADS, 2)
    # This many value heads each keep a copy of these channels in their conv state.
    sharing = tl.where(part < 2, HEADS // KEY_HEADS, 1)
    head = (source - part * KEY_HEADS) * sharing
    table, pieces = tables + tl.load(row_slots + row) * table_width, pieces + aux_layer * HEADS + head
    aux = piece(words, table, tl.load(pieces), BLOCK_WORDS)

    d = tl.arange(0, DIM)[None, :]
    inputs = mixed + offset * WIDTH + source * DIM
    # The taps are loaded in the inputs' shape, or the compiler would give the inputs the thread layout of one vector.
    taps_at = tl.broadcast_to(conv + source * DIM + d, [STEP, DIM])
    taps = [tl.load(taps_at + tap * CHANNELS) for tap in (0, 1, 2, 3)]
    for some in tl.range(first, tl.minimum(first + CHUNK, count), STEP, num_stages=1):
        t = some + tl.arange(0, STEP)[:, None]
        summed = tl.zeros([STEP, DIM], tl.float32)
        for tap in tl.static_range(4):
            back = t + (tap - 3)
            in_conv_state = conv_at(aux, start + back, mixed, CONV_LEN, DIM) + part * DIM
            at = tl.where(back >= 0, inputs + back.to(tl.int64) * WIDTH, in_conv_state)
            if WIDTH % 8 == 0:
                # The alignment is in bytes. The compiler loses track of it in the `tl.where`.
                at = tl.multiple_of(at, [16, 16])
            x = tl.load(at + d, mask=(t < count) & (start + back >= 0), other=0.0)
            summed = tl.fma(x.to(tl.float32), taps[tap], summed)
        convolved = silu(summed)
        convolved = tl.where(part < 2, unit(convolved), convolved)
        tl.store(qkv + (offset + t) * CHANNELS + source * DIM + d, convolved, mask=t < count)

    # No other chunk reads the conv state, so the first chunk can overwrite it with the row's last inputs.
    if first == 0:
        tl.debug_barrier()
        last = count - 1 - tl.arange(0, LAST)[:, None]
        kept = (last >= 0) & (last >= count - CONV_LEN)
        latest = tl.load(inputs + last.to(tl.int64) * WIDTH + d, mask=kept)
        for copy in range(sharing):
            owner = piece(words, table, tl.load(pieces + copy), BLOCK_WORDS)
            tl.store(conv_at(owner, start + last, mixed, CONV_LEN, DIM) + part * DIM + d, latest, mask=kept)

    if part == 2:
        token = first + tl.arange(0, CHUNK)
        gates_at, real = mixed + (offset + token) * WIDTH + (WIDTH - 2 * HEADS + head), token < count
        a, b = tl.load(gates_at, mask=real, other=0.0), tl.load(gates_at + HEADS, mask=real, other=0.0)
        fading, beta = gates(a, b, tl.load(rates + head), tl.load(dt_biases + head))
        vectors += (tl.program_id(1) * HEADS + head) * (VECTORS * CHUNK)
        _store_vectors(vectors, tl.where(real, fading, 0.0), beta, CHUNK)


@triton.jit(do_not_specialize=["first_row", "rows"])
def solve_chunks(
    qkv, terms, vectors, offsets, counts, first_row, rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """Computes w, the scores and T beta v for one value head of one chunk. T beta v replaces the values in place."""
    await_inputs()
    head = tl.program_id(0)
    row, first = _find_chunk(offsets, counts, first_row, rows, CHUNK)
    if row < 0:
        return
    i, d = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    token, real = tl.load(offsets + row).to(tl.int64) + first + i[:, None], first + i[:, None] < tl.load(counts + row)
    query_at, key_at, value_at = _sources(qkv, token, head, KEY_HEADS, HEADS, DIM)
    terms += (token * HEADS + head) * (DIM + CHUNK)
    vectors += (tl.program_id(1) * HEADS + head) * (VECTORS * CHUNK) + i
    query, key = tl.load(query_at + d, mask=real, other=0.0), tl.load(key_at + d, mask=real, other=0.0)
    beta = tl.load(vectors + BETA * CHUNK)
    wholes, fractions = tl.load(vectors + WHOLES * CHUNK), tl.load(vectors + FRACTIONS * CHUNK)
    gaps = (wholes[:, None] - wholes[None, :]) + (fractions[:, None] - fractions[None, :])
    between = tl.exp(tl.where(i[:, None] >= i[None, :], gaps, float("-inf")))

    tl.store(terms + DIM + i[None, :], dot(query, tl.trans(key)) * between, mask=real)
    below = tl.where(i[:, None] > i[None, :], dot(key, tl.trans(key)) * between * beta[:, None], 0.0)
    value = tl.load(value_at + d, mask=real, other=0.0)
    solver = _inverse(below, tl.float32 if key.dtype == tl.float32 else tl.float16, CHUNK, LEVELS) * beta[None, :]
    tl.store(value_at + d, _fine_dot(solver, value), mask=real)
    tl.store(terms + d, _fine_dot(solver * -tl.load(vectors + SINCE_START * CHUNK)[None, :], key), mask=real)


@triton.jit(do_not_specialize=["first_row", "rows", "table_width", "layer"])
def scan_chunks(
    out, qkv, terms, vectors, offsets, counts, first_row, rows,
    starts, row_slots, words, tables, table_width, pieces, layer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_WORDS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    STATE_BYTES: tl.constexpr, ROUND_EACH: tl.constexpr,
):  # fmt: skip
    """Carries COLUMNS columns of one value head's state matrix through a row's chunks.

    They are held transposed, as [COLUMNS, DIM]. Each dot then takes its left operand from the registers that the
    previous dot filled, and its right operand from prefetched memory.
    """
    kind: tl.constexpr = qkv.dtype.element_ty
    await_inputs()
    column, head = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    i, d = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    # Triton prefetches only operands of a dot, so the values are multiplied by an identity matrix.
    identity = (column[:, None] == column[None, :]).to(kind)
    for row in tl.range(first_row + tl.program_id(2), rows, tl.num_programs(2), num_stages=1):
        count = tl.load(counts + row)
        if count > 0:
            offset, table = tl.load(offsets + row), tables + tl.load(row_slots + row) * table_width
            matrix_at = piece(words, table, tl.load(pieces + layer * HEADS + head), BLOCK_WORDS)
            matrix_at = state_items(matrix_at, STATE_BYTES) + (d * DIM + column[:, None])
            matrix = tl.load(matrix_at, mask=tl.load(starts + row) > 0, other=0.0).to(tl.float32)
            for first in tl.range(0, count, CHUNK, num_stages=STAGES):
                token, real = (offset + first).to(tl.int64), first + i[:, None] < count
                query_at, key_at, value_at = _sources(qkv, token, head, KEY_HEADS, HEADS, DIM)
                terms_at = terms + (token * HEADS + head) * (DIM + CHUNK) + i[:, None] * (HEADS * (DIM + CHUNK))
                down = i[:, None] * ((2 * KEY_HEADS + HEADS) * DIM)
                w = tl.load(terms_at + d, mask=real, other=0.0)
                scores = tl.load(terms_at + DIM + i[None, :], mask=real, other=0.0)
                query = tl.load(query_at + (down + d), mask=real, other=0.0)
                key = tl.load(key_at + (down + d), mask=real, other=0.0)
                value = tl.load(value_at + (down + column[None, :]), mask=real, other=0.0)
                at = vectors + (_chunk_index(offset + first, row - first_row, CHUNK) * HEADS + head) * (VECTORS * CHUNK)
                since_start, until_end = tl.load(at + SINCE_START * CHUNK + i), tl.load(at + UNTIL_END * CHUNK + i)
                decay = tl.load(at + SINCE_START * CHUNK + CHUNK - 1)

                rounded = matrix.to(kind)
                corrected = dot(rounded, tl.trans(w), dot(identity, tl.trans(value)))
                read = dot(rounded, tl.trans(query)) * since_start[None, :]
                read = dot(corrected.to(kind), tl.trans(scores), read) * DIM**-0.5
                matrix = dot((corrected * until_end[None, :]).to(kind), key, matrix * decay)
                # Round the state as if the prompt had been cut after this chunk.
                if ROUND_EACH:
                    matrix = half(matrix).to(tl.float32)
                out_at = out + (token * HEADS + head) * DIM + (i[:, None] * (HEADS * DIM) + column[None, :])
                tl.store(out_at, tl.trans(read.to(kind)), mask=real)
            tl.store(matrix_at, as_stored(matrix, STATE_BYTES))


@triton.jit(do_not_specialize=["first_row"])
def gate_outputs(
    out, mixed, norm, eps, token_rows, first_row,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_HEADS: tl.constexpr,
):  # fmt: skip
    """Applies the gated RMS norm to all heads of one prefill token, in place."""
    Z_AT: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    if tl.load(token_rows + token) < first_row:
        return
    head, d = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, DIM)[None, :]
    at, real = out + token * (HEADS * DIM) + (head * DIM + d), head < HEADS
    read = tl.load(at, mask=real, other=0.0).to(tl.float32)
    z = tl.load(mixed + token * (Z_AT + HEADS * DIM + 2 * HEADS) + Z_AT + (head * DIM + d), mask=real, other=0.0)
    normed = read * tl.rsqrt(tl.sum(read * read, 1) / DIM + eps)[:, None] * tl.load(norm + d)
    # With few heads several warps read the same values, so all must finish reading before any stores.
    tl.debug_barrier()
    tl.store(at, normed * silu(z.to(tl.float32)), mask=real)


@triton.jit
def _chunk_index(token, prompt_row, CHUNK: tl.constexpr):
    """Returns the index of the chunk that starts at a token of the batch. Rows are in order, so it is unique."""
    return token // CHUNK + prompt_row


@triton.jit
def _find_chunk(offsets, counts, first_row, rows, CHUNK: tl.constexpr):
    """Returns the row of this program's chunk (-1 if there is none), and the chunk's first token in that row."""
    row = -1
    for some in range(first_row, rows, ROWS):
        each = some + tl.arange(0, ROWS)
        count = tl.load(counts + each, mask=each < rows, other=0)
        offset = tl.load(offsets + each, mask=each < rows, other=0)
        first = tl.program_id(1) - _chunk_index(offset, each - first_row, CHUNK)
        row = tl.maximum(row, tl.max(tl.where((first >= 0) & (first * CHUNK < count), each, -1)))
    offset = tl.load(offsets + tl.maximum(row, 0))
    return row, (tl.program_id(1) - _chunk_index(offset, row - first_row, CHUNK)) * CHUNK


@triton.jit
def _sources(qkv, token, head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Returns the addresses of a value head's query, key and value."""
    qkv += token * ((2 * KEY_HEADS + HEADS) * DIM)
    query_at = qkv + head // (HEADS // KEY_HEADS) * DIM
    return query_at, query_at + KEY_HEADS * DIM, qkv + (2 * KEY_HEADS + head) * DIM


@triton.jit
def _store_vectors(vectors, fading, beta, CHUNK: tl.constexpr):
    """Stores a chunk's beta and cumulative decays.

    After a token with a huge log decay, a plain running sum would be too large to register the small ones that follow.
    So integer parts, whose sums are exact, are summed separately from fractions.
    """
    i = tl.arange(0, CHUNK)
    fading = tl.maximum(fading, -128.0)
    whole = tl.ceil(fading)
    wholes, fractions = tl.cumsum(whole, 0), tl.cumsum(fading - whole, 0)
    to_come = (tl.sum(whole) - wholes) + (tl.sum(tl.where(i == CHUNK - 1, fractions, 0.0)) - fractions)
    tl.store(vectors + BETA * CHUNK + i, beta)
    tl.store(vectors + WHOLES * CHUNK + i, wholes)
    tl.store(vectors + FRACTIONS * CHUNK + i, fractions)
    tl.store(vectors + SINCE_START * CHUNK + i, tl.exp(wholes + fractions))
    tl.store(vectors + UNTIL_END * CHUNK + i, tl.exp(to_come))


@triton.jit
def _inverse(below, kind: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr):
    """Inverts I + `below` by block substitution: the inverses of two diagonal blocks give that of their union.

    No intermediate entry is much above 1, even if all keys are equal. So a bfloat16 model uses float16 here too, for
    its three extra bits of precision.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -below, 0.0)).to(kind)
    for level in range(1, LEVELS):
        corner = tl.where((i ^ j) >> level == 1, -below, 0.0).to(kind)
        inverse = dot(dot(inverse, corner).to(kind), inverse, inverse.to(tl.float32)).to(kind)
    return inverse.to(tl.float32)


@triton.jit
def _fine_dot(left, right):
    """Multiplies float32 `left` as a high and a low 16-bit part.

    Where a token repeats, these sums cancel, which would magnify the error of rounding `left` once.
    """
    high = left.to(right.dtype)
    total = dot(high, right)
    if right.dtype != tl.float32:
        total = dot((left - high).to(right.dtype), right, total)
    return total
