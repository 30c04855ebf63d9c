"""Computes the logprobs of chosen tokens and of the top alternatives, in bounded memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pagemill.engine.ipc.messages import Logprob
from pagemill.engine.transfer import to_host

# Logits are upcast to float32 this many rows at a time, which is 64 MB at Qwen3.5's vocabulary.
SLAB_ROWS = 64
# This replaces -inf and NaN, which JSON cannot represent.
FLOOR = -9999.0


@dataclass(frozen=True)
class Scores:
    """Logprobs that are being copied to the host. They are valid once their step has been waited for."""

    # [rows, 1 + top]: the chosen token's logprob, and then the top ones.
    values: Tensor
    tokens: Tensor  # [rows, top]

    def read(self, rows: slice, top: int) -> list[Logprob]:
        pairs = zip(self.values[rows].tolist(), self.tokens[rows].tolist())
        return [Logprob(values[0], tokens[:top], values[1 : 1 + top]) for values, tokens in pairs]


def score(logits: Tensor, tokens: Tensor, top: int, token_count: int) -> Scores:
    """Computes the logprobs of `tokens` and of the top alternatives.

    `logits` is [rows, vocabulary] and `tokens` is [rows]. The logprob of a negative token is arbitrary.
    """
    values, best = [], []
    for slab, chosen in zip(logits.split(SLAB_ROWS), tokens.long().clamp(min=0).split(SLAB_ROWS)):
        logprobs = slab.log_softmax(-1, dtype=torch.float32)
        found = logprobs[:, :token_count].topk(min(top, token_count))
        values.append(torch.cat((logprobs.gather(1, chosen[:, None]), found.values), 1))
        best.append(found.indices)
    return Scores(to_host(torch.cat(values).nan_to_num(FLOOR, neginf=FLOOR)), to_host(torch.cat(best)))
