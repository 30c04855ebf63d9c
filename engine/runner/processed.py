"""Computes processed logits: those that a token was sampled from, after penalties, temperature and filters.

The sampling kernels never store them, so they are computed again here for `--logprobs-mode processed_logprobs`.
`kernels/reference/sampling.py` defines the arithmetic. The settings are read from the device's tables, and the host's
copies only decide which steps can be skipped.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.transfer import to_device
from pagemill.kernels.batch import MAX_COUNT

# This many rows are processed at once, without and with penalties or filters. Either needs no more memory than one slab
# of raw logprobs, which the profile run measures. Filters need several temporaries, and may sort the vocabulary.
PLAIN_ROWS, FILTERED_ROWS = 32, 8


def processed_logits(
    logits: Tensor,
    rows: Tensor,
    logits_indices: Tensor,
    sampled: Tensor,
    samples: list[tuple[Sampling, int]],
    step: ForwardContext,
    token_count: int,
) -> Iterator[Tensor]:
    """Yields float32 slabs for these `rows` of `logits`, with -inf for each token that could not be sampled.

    `logits_indices` and `sampled` have an entry for each row of `logits`. `samples` has one for each of `rows`: its
    request's settings, and the number of drafts that precede it.
    """
    settings = [sampling for sampling, _ in samples]
    penalised = any(each.penalised for each in settings)
    sorted_count = max(_sorted_count(each, token_count) for each in settings)
    filtered = sorted_count > 0 or any(each.min_p for each in settings)
    most_drafts = max(drafts for _, drafts in samples)
    drafts = to_device(np.array([drafts for _, drafts in samples]), logits.device)

    size = FILTERED_ROWS if penalised or filtered else PLAIN_ROWS
    for own_rows, own_drafts in zip(rows.split(size), drafts.split(size)):
        indices = logits_indices[own_rows].long()
        slots = step.batch.slot[step.batch.row[indices]]
        temperature, top_p, min_p, *penalties = step.slots.sampling_params[slots].split(1, 1)
        slab = logits[own_rows].float()
        slab[:, token_count:].fill_(-torch.inf)
        if penalised:
            counts = _token_counts(step, slots, indices, own_drafts, most_drafts)
            slab = _penalised(slab, counts, *penalties)
        # As in vLLM, a greedy request gets the logprobs of temperature 1, without filters.
        greedy = temperature == 0
        slab.sub_(slab.amax(1, keepdim=True)).div_(temperature.masked_fill(greedy, 1))
        if filtered:
            floor = min_p.log()
            if sorted_count:
                top_k = step.slots.top_k[slots][:, None]
                floor = floor.maximum(_least_kept(slab, top_k, top_p, sorted_count))
            # The kernel sums in another order, so at the edge of top-p it may have sampled a token just below this.
            floor = floor.minimum(slab.gather(1, sampled[own_rows].long().clamp(min=0)[:, None]))
            slab.masked_fill_(slab < floor.masked_fill(greedy, -torch.inf), -torch.inf)
        yield slab


def _sorted_count(sampling: Sampling, token_count: int) -> int:
    """Returns how many of the largest logits top-k and top-p need in order. A top-k of 0 or -1 is off."""
    if sampling.top_k > 0:
        return min(sampling.top_k, token_count)
    return token_count if sampling.top_p < 1 else 0


def _token_counts(step: ForwardContext, slots: Tensor, indices: Tensor, drafts: Tensor, most_drafts: int) -> Tensor:
    """Returns each sample's row of `Slots.token_counts`, having added the drafts that precede the sample.

    An entry is twice the token's count in the output, plus one if it is in the prompt.
    """
    counts = step.slots.token_counts[slots].int()
    if most_drafts:
        back = torch.arange(most_drafts, device=counts.device)
        tokens = step.batch.token[(indices[:, None] - back).clamp(min=0)]
        counts.scatter_add_(1, tokens.long().clamp(min=0), 2 * (back < drafts[:, None]).int())
    return counts


def _penalised(logits: Tensor, counts: Tensor, presence: Tensor, frequency: Tensor, repetition: Tensor) -> Tensor:
    in_output = (counts >> 1).clamp(max=MAX_COUNT)
    logits = torch.where(counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * in_output - presence * (in_output > 0)


def _least_kept(scaled: Tensor, top_k: Tensor, top_p: Tensor, count: int) -> Tensor:
    """Returns the least logit that top-k and then top-p keep, [rows, 1]. It is among the `count` largest, or -inf."""
    ordered = scaled.topk(count).values
    after_top_k = ordered.gather(1, (top_k.long() - 1).clamp(0, count - 1)).masked_fill(top_k == 0, -torch.inf)
    total = scaled.masked_fill(scaled < after_top_k, -torch.inf).logsumexp(1, keepdim=True)
    mass = (ordered - total).exp()
    kept = (mass.cumsum(1) - mass < top_p).sum(1, keepdim=True)
    after_top_p = ordered.gather(1, (kept - 1).clamp(min=0)).masked_fill(top_p >= 1, -torch.inf)
    return after_top_k.maximum(after_top_p)
