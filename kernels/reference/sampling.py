"""Gumbel-max sampling: the sampled token has the largest logit plus Gumbel noise.

The noise is a function of the seed, the position and the token id. So a token never depends on its batch or on drafts,
and a draft that is sampled from nearly the same logits is nearly always the same token.
"""

import math

import torch
from torch import Tensor

from pagemill.kernels.batch import INVALID, MAX_COUNT, Batch, Slots

WORD = 0xFFFFFFFF
NO_PENALTY = [0.0, 0.0, 1.0]


def sample(logits: Tensor, logits_indices: Tensor, batch: Batch, slots: Slots, token_count: int) -> Tensor:
    rows = zip(logits[:, :token_count], logits_indices.tolist())
    tokens = [_sample_row(row.float(), index, batch, slots) if index >= 0 else 0 for row, index in rows]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _sample_row(logits: Tensor, index: int, batch: Batch, slots: Slots) -> int:
    row = int(batch.row[index])
    slot = int(batch.slot[row])
    temperature, top_p, min_p, *penalties = slots.sampling_params[slot].tolist()
    if penalties != NO_PENALTY:
        # This token follows the drafts before it in its row, which `token_counts` does not include yet.
        drafts = batch.token[int(batch.offset[row]) + 1 : index + 1].tolist() if row < batch.decode_rows else []
        logits = _penalised(logits, slots.token_counts[slot], drafts, *penalties)
    best = float(logits.max())
    if not math.isfinite(best):
        return INVALID
    if temperature == 0:
        return int(logits.argmax())
    kept = _kept((logits - best) / temperature, int(slots.top_k[slot]), top_p, min_p)
    noise = gumbel(slots.seed[slot].tolist(), int(batch.position[index]), torch.arange(len(kept), device=kept.device))
    return int((kept + noise).argmax())


def _penalised(
    logits: Tensor, token_counts: Tensor, drafts: list[int], presence: float, frequency: float, repetition: float
) -> Tensor:
    token_counts = token_counts.to(torch.int32)
    for token in drafts:
        token_counts[token] += 2
    token_counts = token_counts[: len(logits)]
    count = (token_counts >> 1).clamp(max=MAX_COUNT)
    logits = torch.where(token_counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * count - presence * (count > 0)


def _kept(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Applies the top_k, top_p and min_p filters.

    Each filter is a threshold on the logit, so ties are kept or dropped together. top_p applies after top_k.
    """
    floor = math.log(min_p) if min_p else -math.inf
    if top_k or top_p < 1:
        ordered = scaled.sort(descending=True).values
        if 0 < top_k < len(ordered):
            ordered = ordered[ordered >= ordered[top_k - 1]]
        if top_p < 1:
            mass = ordered.double().softmax(0)
            ordered = ordered[: max(1, int((mass.cumsum(0) - mass < top_p).sum()))]
        floor = max(floor, float(ordered[-1]))
    return scaled.masked_fill(scaled < floor, -torch.inf)


def gumbel(seed: list[int], position: int, tokens: Tensor) -> Tensor:
    """Hashes to noise in unsigned 32-bit arithmetic. `position` is that of the token which the logits follow."""
    first = _mix(torch.tensor(seed[0] & WORD) ^ _mix(torch.tensor(position + 1)))
    second = _mix(torch.tensor(seed[1] & WORD) + first & WORD)
    bits = _mix(_mix(tokens ^ int(first)) + int(second) & WORD)
    # These values are exact in float32, and never 0 or 1.
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16
