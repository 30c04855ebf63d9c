"""Sampling in two launches, with one pass over the logits and no sort.

`_scan` spreads each row over many programs. It leaves the greatest logit of every group of 64, and for every chunk the
token that would win if there were no filter. `_choose` then reads only groups whose greatest logit could matter:

- top_k: the k best tokens lie in the k best groups, where a bisection finds the k-th logit.
- top_p: the winner is tested, by adding up the probability above it. If it fails then so does everything below it, and
  the best token above it is tested next. That takes 1 + ln(1 / top_p) rounds on average.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemill.kernels import batch as contract
from pagemill.kernels.batch import Batch, Slots
from pagemill.kernels.triton.launch import cdiv, launch, power_of_two
from pagemill.kernels.triton.pdl import await_inputs
from pagemill.kernels.triton.tuning import Tuning

# A group is this many consecutive logits.
GROUP = tl.constexpr(64)
# A chunk has this many groups, and so does one round of loads.
SPAN = tl.constexpr(64)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
INVALID = tl.constexpr(contract.INVALID)
MAX_COUNT = tl.constexpr(contract.MAX_COUNT)


def sample(
    logits: Tensor,
    logits_indices: Tensor,
    batch: Batch,
    slots: Slots,
    token_count: int,
    tuning: Tuning,
    drafting: bool = False,
) -> Tensor:
    samples, width = logits.shape
    chunks = cdiv(width, SPAN.value * GROUP.value)
    room = power_of_two(chunks)
    peaks = logits.new_empty((samples, room * SPAN.value), dtype=torch.float32)
    summaries = logits.new_empty((samples, 4, room), dtype=torch.float32)
    listed = torch.empty_like(peaks, dtype=torch.int32)
    out = logits_indices.new_empty(samples)
    shared = {
        "logits_indices": logits_indices,  # [samples]
        "peaks": peaks,  # [samples, groups]: each group's greatest logit
        "summaries": summaries,  # [samples, 4 (greatest logit, sum of exp, winner's logit, winner), chunks]
        "tokens": batch.token, "positions": batch.position, "rows": batch.row, "slots": batch.slot,
        "offsets": batch.offset, "decode_rows": batch.decode_rows, "token_count": token_count, "seeds": slots.seed,
        "top_ks": slots.top_k, "sampling_params": slots.sampling_params,
        "token_counts": slots.token_counts, "counts_stride": slots.token_counts.stride(0),
    }  # fmt: skip
    # Both kernels must round a penalised logit identically, so neither may use fused multiply-adds.
    options = {"WIDTH": width, "CHUNKS": room, "num_stages": 1, "enable_fp_fusion": False, "launch_pdl": tuning.pdl}
    launch(_scan, (samples, chunks), logits, **shared, **options, num_warps=8)
    launch(
        _choose, (samples,), logits, **shared, listed=listed, out=out, drafting=int(drafting), **options, num_warps=16
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["decode_rows", "token_count"], do_not_specialize_on_alignment=["logits_indices"])
def _scan(
    logits, logits_indices, peaks, summaries, tokens, positions, rows, slots, offsets,
    seeds, top_ks, sampling_params, token_counts, counts_stride, decode_rows, token_count,
    WIDTH: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    await_inputs()
    sample, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.load(logits_indices + sample)
    if index < 0:
        return
    slot, source = _source(
        logits + sample * WIDTH,
        index,
        tokens,
        rows,
        slots,
        offsets,
        sampling_params,
        token_counts,
        counts_stride,
        decode_rows,
    )
    temperature = tl.load(sampling_params + slot * 6)
    top_k = tl.load(top_ks + slot)

    groups = chunk * SPAN + tl.arange(0, SPAN)
    ids, x = _read(source, groups, token_count, WIDTH)
    x = tl.where(x != x, INF, x)
    group_peaks = tl.max(x, 1)
    peak = tl.max(group_peaks)
    summary = summaries + sample * 4 * CHUNKS + chunk
    tl.store(summary, peak)
    if temperature == 0:
        tl.store(summary + 3 * CHUNKS, _first(x == peak, ids).to(tl.float32))
    else:
        tl.store(peaks + sample * CHUNKS * SPAN + groups, group_peaks)
        if (top_k <= 0) | (top_k >= token_count):
            scaled = _scaled(x, peak, temperature)
            score = scaled + _gumbel(_key(seeds + slot * 2, positions + index), ids)
            winner = _first(score == tl.max(score), ids)
            tl.store(summary + CHUNKS, tl.sum(tl.exp(scaled)))
            tl.store(summary + 2 * CHUNKS, tl.max(tl.where(ids == winner, x, -INF)))
            # float32 holds the id exactly, since a vocabulary has under 2**24 tokens.
            tl.store(summary + 3 * CHUNKS, winner.to(tl.float32))


@triton.jit(
    do_not_specialize=["decode_rows", "token_count", "drafting"], do_not_specialize_on_alignment=["logits_indices"]
)
def _choose(
    logits, logits_indices, peaks, summaries, tokens, positions, rows, slots, offsets,
    seeds, top_ks, sampling_params, token_counts, counts_stride, decode_rows, token_count, listed, out, drafting,
    WIDTH: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    await_inputs()
    sample = tl.program_id(0).to(tl.int64)
    index = tl.load(logits_indices + sample)
    if index < 0:
        tl.store(out + sample, 0)
        return
    slot, source = _source(
        logits + sample * WIDTH,
        index,
        tokens,
        rows,
        slots,
        offsets,
        sampling_params,
        token_counts,
        counts_stride,
        decode_rows,
    )
    temperature = tl.load(sampling_params + slot * 6)
    chunks = tl.arange(0, CHUNKS)
    real = chunks * SPAN * GROUP < WIDTH
    summary = summaries + sample * 4 * CHUNKS + chunks
    chunk_peaks = tl.load(summary, real, -INF)
    best = tl.max(chunk_peaks)
    if tl.abs(best) == INF:
        _keep(tl.where(drafting != 0, 0, INVALID), out + sample, tokens + index, drafting)
        return
    if temperature == 0:
        winners = tl.load(summary + 3 * CHUNKS, real, 0).to(tl.int32)
        _keep(_first(chunk_peaks == best, winners), out + sample, tokens + index, drafting)
        return

    top_k = tl.load(top_ks + slot)
    top_p = tl.load(sampling_params + slot * 6 + 1)
    # min_p becomes a floor on the scaled logit.
    least = tl.log(tl.load(sampling_params + slot * 6 + 2))
    key = _key(seeds + slot * 2, positions + index)
    groups = tl.arange(0, CHUNKS * SPAN)
    group_peaks = tl.load(peaks + sample * CHUNKS * SPAN + groups, groups * GROUP < WIDTH, -INF)
    listed += sample * CHUNKS * SPAN
    row = (source, listed, token_count, best, temperature)

    if (top_k > 0) & (top_k < token_count):
        floor = _bound(group_peaks, best, top_k)
        count = _list(listed, group_peaks >= floor, groups)
        below = _below_kth(row, count, floor, top_k, WIDTH)
        total = _mass(row, count, below, WIDTH)
        token, logit = _winner(row, count, below, least, key, WIDTH)
    else:
        total = tl.sum(tl.load(summary + CHUNKS, real, 0) * tl.exp(_scaled(chunk_peaks, best, temperature)))
        x = tl.load(summary + 2 * CHUNKS, real, -INF)
        ids = tl.load(summary + 3 * CHUNKS, real, 0).to(tl.int32)
        score = _scaled(x, best, temperature) + _gumbel(key, ids)
        token = _first(score == tl.max(score), ids)
        logit = tl.max(tl.where(ids == token, x, -INF))

    unchecked = (logit < best) & ((top_p < 1) | (_scaled(logit, best, temperature) < least))
    while unchecked:
        count = _list(listed, group_peaks > logit, groups)
        unchecked = _scaled(logit, best, temperature) < least
        if not unchecked:
            unchecked = _mass(row, count, logit, WIDTH) >= top_p * total
        if unchecked:
            token, logit = _winner(row, count, logit, least, key, WIDTH)
            unchecked = (logit < best) & (top_p < 1)
    _keep(token, out + sample, tokens + index, drafting)


@triton.jit
def _keep(token, out, batch_token, drafting):
    """Stores the sample. A draft also becomes the batch's next token, which no other program of this launch reads."""
    tl.store(out, token)
    tl.store(batch_token + 1, token, drafting != 0)


@triton.jit
def _source(logits, index, tokens, rows, slots, offsets, sampling_params, token_counts, counts_stride, decode_rows):
    """Returns the slot, and the arguments for `_read`. The row's drafts before `index` are not counted yet."""
    row = tl.load(rows + index)
    slot = tl.load(slots + row).to(tl.int64)
    offset = tl.load(offsets + row)
    drafts = tl.where(row < decode_rows, index - offset, 0)
    presence, frequency = tl.load(sampling_params + slot * 6 + 3), tl.load(sampling_params + slot * 6 + 4)
    repetition = tl.load(sampling_params + slot * 6 + 5)
    return slot, (
        logits,
        token_counts + slot * counts_stride,
        tokens + offset + 1,
        drafts,
        presence,
        frequency,
        repetition,
    )


@triton.jit
def _read(source, groups, token_count, WIDTH: tl.constexpr):
    """Returns the groups' token ids and penalised logits, each [groups, GROUP]. Ids past the vocabulary get -inf."""
    logits, token_counts, draft_tokens, drafts, presence, frequency, repetition = source
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    # The load is masked by WIDTH, because a mask by `token_count` would prevent vectorised loads.
    x = tl.load(logits + ids, ids < WIDTH, 0.0).to(tl.float32)
    if (presence != 0) | (frequency != 0) | (repetition != 1):
        marks = tl.load(token_counts + ids, ids < WIDTH, 0).to(tl.int32)
        for draft in range(drafts):
            marks += tl.where(ids == tl.load(draft_tokens + draft), 2, 0)
        count = tl.minimum(marks >> 1, MAX_COUNT)
        if repetition != 1:
            x = tl.where(marks > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        x = x - frequency * count.to(tl.float32) - tl.where(count > 0, presence, 0.0)
    return ids, tl.where(ids < token_count, x, -INF)


@triton.jit
def _list(listed, wanted, groups):
    """Writes the indices of the wanted groups contiguously to `listed`, and returns how many there are."""
    ones = wanted.to(tl.int32)
    # Other warps may still be reading the previous list.
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, groups, wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _read_listed(row, first, count, WIDTH: tl.constexpr):
    at = first + tl.arange(0, SPAN)
    return _read(row[0], tl.load(row[1] + at, at < count, WIDTH // GROUP + 1), row[2], WIDTH)


@triton.jit
def _bound(group_peaks, best, top_k):
    """Bisects for a logit that at least `top_k` groups reach, and if possible not many more."""
    finite = group_peaks > -INF
    low, high = tl.min(tl.where(finite, group_peaks, INF)), best
    reach = tl.sum(finite.to(tl.int32))
    low = tl.where(reach >= top_k, low, LOWEST)
    halvings = 0
    while (reach > top_k + 4) & (halvings < 24):
        middle = 0.5 * low + 0.5 * high
        count = tl.sum((group_peaks >= middle).to(tl.int32))
        enough = count >= top_k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
        reach = tl.where(enough, count, reach)
        halvings += 1
    return low


@triton.jit
def _below_kth(row, count, floor, top_k, WIDTH: tl.constexpr):
    """Returns a threshold that only the `top_k` greatest logits and their ties exceed. The k-th is at least `floor`."""
    _, low, below = _split(row, count, floor, WIDTH)
    high = row[3]
    # Both bounds are actual logits, and the k-th lies between them.
    while low < high:
        middle = 0.5 * low + 0.5 * high
        reach, least_above, most_below = _split(row, count, tl.where(middle > low, middle, high), WIDTH)
        enough = reach >= top_k
        low, below = tl.where(enough, least_above, low), tl.where(enough, most_below, below)
        high = tl.where(reach == top_k, low, tl.where(enough, high, most_below))
    return below


@triton.jit
def _split(row, count, pivot, WIDTH: tl.constexpr):
    """Returns how many listed logits reach `pivot`, the least of those, and the greatest of the others."""
    reach, least, most = 0, tl.full((), INF, tl.float32), tl.full((), -INF, tl.float32)
    for first in range(0, count, SPAN):
        _, x = _read_listed(row, first, count, WIDTH)
        reach += tl.sum((x >= pivot).to(tl.int32))
        least = tl.minimum(least, tl.min(tl.where(x >= pivot, x, INF)))
        most = tl.maximum(most, tl.max(tl.where(x >= pivot, -INF, x)))
    return reach, least, most


@triton.jit
def _mass(row, count, above, WIDTH: tl.constexpr):
    total = tl.zeros((SPAN, GROUP), tl.float32)
    for first in range(0, count, SPAN):
        _, x = _read_listed(row, first, count, WIDTH)
        total += tl.where(x > above, tl.exp(_scaled(x, row[3], row[4])), 0.0)
    return tl.sum(total)


@triton.jit
def _winner(row, count, above, least, key, WIDTH: tl.constexpr):
    """Returns the listed token with the best Gumbel score among those over both floors, and its logit."""
    token, logit, top = 0, row[3], tl.full((), -INF, tl.float32)
    for first in range(0, count, SPAN):
        ids, x = _read_listed(row, first, count, WIDTH)
        scaled = _scaled(x, row[3], row[4])
        score = tl.where((x > above) & (scaled >= least), scaled + _gumbel(key, ids), -INF)
        peak = tl.max(score)
        if peak > top:
            token, top = _first(score == peak, ids), peak
            logit = tl.max(tl.where(ids == token, x, -INF))
    return token, logit


@triton.jit
def _first(found, ids):
    return tl.min(tl.where(found, ids, 1 << 24))


@triton.jit
def _scaled(x, best, temperature):
    return tl.where(x > -INF, tl.div_rn(x - best, temperature), -INF)


@triton.jit
def _key(seed, position):
    first = _mix(tl.load(seed).to(tl.uint32) ^ _mix((tl.load(position) + 1).to(tl.uint32)))
    return first, _mix(tl.load(seed + 1).to(tl.uint32) + first)


@triton.jit
def _gumbel(key, ids):
    bits = _mix(_mix(ids.to(tl.uint32) ^ key[0]) + key[1])
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
