"""Computes the logprobs of chosen tokens and of their alternatives, in bounded memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.ipc.messages import Logprob
from pagemill.engine.transfer import to_device, to_host

# Logits are upcast to float32 this many rows at a time, which is 64 MB at Qwen3.5's vocabulary.
SLAB_ROWS = 64
# This replaces -inf and NaN, which JSON cannot represent.
FLOOR = -9999.0


@dataclass(frozen=True)
class Scores:
    """Logprobs that are being copied to the host. They are valid once their step has been waited for."""

    # [rows, 1 + top + listed]: the chosen token's logprob, then the top ones, and then those of the listed tokens.
    values: Tensor
    # [rows, 1 + top]: the chosen token's rank, and then the top tokens.
    tokens: Tensor

    def read(self, rows: slice, top: int, listed: list[int] | None = None) -> list[Logprob]:
        """Each token's alternatives are the `listed` tokens if there are any, and otherwise the `top` most likely."""
        first = self.tokens.shape[1] if listed else 1
        count = len(listed) if listed else top
        values, ranks = self.values[rows, 0].tolist(), self.tokens[rows, 0].tolist()
        top_tokens = [listed] * len(values) if listed else self.tokens[rows, 1 : 1 + top].tolist()
        return list(map(Logprob, values, ranks, top_tokens, self.values[rows, first : first + count].tolist()))


def score(slabs: Iterable[Tensor], tokens: Tensor, top: int, token_count: int, listed: list[list[int]]) -> Scores:
    """Computes the logprobs of `tokens`, of the top alternatives, and of the tokens that `listed` has for each row.

    `slabs` yields the logits, [rows, vocabulary], a few rows at a time. The logprob of a negative token is arbitrary.
    """
    chosen_tokens, listed_tokens = tokens.long().clamp(min=0)[:, None], _padded(listed, tokens.device)
    values, best, first = [], [], 0
    for slab in slabs:
        rows = slice(first, first + len(slab))
        logprobs = slab.log_softmax(-1, dtype=torch.float32)
        chosen = logprobs.gather(1, chosen_tokens[rows])
        # Ranks ignore the head's padding rows. A prompt may hold such an id, which then adds itself to the count.
        real = logprobs[:, :token_count]
        ranks = (real >= chosen).sum(1, keepdim=True, dtype=torch.int32) + (chosen_tokens[rows] >= token_count)
        found = real.topk(min(top, token_count))
        of_listed = [] if listed_tokens is None else [logprobs.gather(1, listed_tokens[rows])]
        values.append(torch.cat((chosen, found.values, *of_listed), 1))
        best.append(torch.cat((ranks, found.indices.int()), 1))
        first = rows.stop
    return Scores(to_host(torch.cat(values).nan_to_num(FLOOR, neginf=FLOOR)), to_host(torch.cat(best)))


def _padded(lists: list[list[int]], device: torch.device) -> Tensor | None:
    """Returns the lists as the rows of a tensor, or None if all are empty."""
    if not any(lists):
        return None
    table = np.zeros((len(lists), max(map(len, lists))), np.int64)
    for row, tokens in zip(table, lists):
        row[: len(tokens)] = tokens
    return to_device(table, device)
