"""A mixture of experts: routing, and the chosen experts' MLPs."""

import torch
from torch import Tensor

from pagemill.kernels.reference.dense import gemm, swiglu
from pagemill.kernels.weights import Experts


def choose(logits: Tensor, top_k: int, token_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the chosen experts and their weights, each [tokens, top_k + 1].

    The logits are float32 [tokens, routed experts + 1].
    """
    routed, shared = logits[:, :-1], logits[:, -1:]
    best, ids = (part[:, :top_k] for part in routed.sort(dim=-1, descending=True, stable=True))
    ids = torch.cat((ids, torch.full_like(ids[:, :1], routed.shape[1])), -1)
    return ids.int().masked_fill(token_rows[:, None] < 0, -1), torch.cat((best.softmax(-1), shared.sigmoid()), -1)


def mix(x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Experts, ...]) -> Tensor:
    """Returns the weighted sum of each token's experts, as float32 [tokens, hidden_size]."""
    results = x.new_zeros((*ids.shape, x.shape[1]))
    for stack in stacks:
        for expert in ids[:, stack.slots].unique().tolist():
            if expert >= 0:
                tokens, slots = (ids == expert).nonzero(as_tuple=True)
                gate_up, down = stack.matrices(expert)
                results[tokens, slots] = gemm(swiglu(gemm(x[tokens], gate_up)), down)
    return (results * weights[..., None]).sum(1)
