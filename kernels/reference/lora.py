"""The low-rank updates of adapters."""

import torch
from torch import Tensor

from pagemill.kernels.weights import Lora


def update(x: Tensor, lora: Lora, slots: Tensor) -> Tensor:
    """Returns float32 [tokens, rows]. Every slot is computed for every token, so that no shape depends on a value."""
    total = x.new_zeros((len(x), sum(lora.parts)), dtype=torch.float32)
    line = torch.arange(lora.b.shape[1], device=x.device)
    for slot, (a, b, rank) in enumerate(zip(lora.a, lora.b, lora.ranks)):
        used = (line < rank)[:, None]
        pieces = [
            (x.float() @ a[part * rank + line].float().where(used, 0).T) @ columns.float().where(used, 0)
            for part, columns in enumerate(b.split(list(lora.parts), 1))
        ]
        total = torch.cat(pieces, 1).where(slots[:, None] == slot, total)
    return total
