"""Trials of the router and of the experts. Each has its own, since rounding may tip a choice between two experts."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ExpertsBlock
from pagemill.engine.start.selftest.cases import copied, device_noise, make_matrix, make_norm, noise, uneven
from pagemill.engine.start.selftest.trial import Trial
from pagemill.kernels.layout import Capacity
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton.tuning import LEAST_EXPERT_TOKENS
from pagemill.kernels.weights import Experts, Matrix, Router

SPARE_EXPERTS = 3  # in a trial's stack, beside a token's: few are quick to make, and no variant depends on their number
ROUTED_TOKENS = 32  # that differ, in a trial of the router
MARGIN = 0.004  # between their logits, which is many times what a norm's last bit can change
INTERPRETED_TOKENS = 40  # that are not padding, on a CPU


def expert_trials(model: Decoder, limits: Capacity, dtype: torch.dtype) -> Iterator[Trial]:
    """The experts' are on the model's device, where the reference is quick, and the larger ones fill the card."""
    blocks = [block for block in model.all_blocks if isinstance(block, ExpertsBlock)]
    if not blocks:
        return
    counts = [max(least, 7) for least in LEAST_EXPERT_TOKENS if least <= limits.max_step_tokens]
    like, device = blocks[0].router, model.head.data.device
    router = make_router(like.matrix.rows - 1, like.top_k, like.matrix.columns, dtype)
    x = clear_choices(router, dtype)
    for tokens in counts:
        rows = torch.arange(tokens, dtype=torch.int32) % 5 - 1
        yield Trial("route", f"{tokens} tokens", (x[torch.arange(tokens) % len(x)], router, rows), effects=_choices)
    for name, stacks in {_described(block): block.stacks for block in blocks}.items():
        stacks = copied(noise_like(stacks, like.top_k + SPARE_EXPERTS, dtype), device)
        for tokens in counts:
            real = INTERPRETED_TOKENS if device.type == "cpu" else tokens
            routing = copied(make_routing(tokens, like.top_k + SPARE_EXPERTS, like.top_k, real), device)
            inputs = device_noise(tokens, like.matrix.columns, dtype=dtype, device=device)
            args = inputs, *routing, stacks, inputs.flip(1) / 8
            yield Trial("experts", f"{name}, {tokens} tokens", args, effects=_real_tokens)


def make_router(routed: int, top_k: int, width: int, dtype: torch.dtype) -> Router:
    return Router(make_norm(width), make_matrix(routed + 1, width, dtype), top_k)


def clear_choices(router: Router, dtype: torch.dtype) -> Tensor:
    """Tokens whose greatest logits lie well apart."""
    x = uneven(2 * ROUTED_TOKENS, router.matrix.columns, dtype=dtype)
    logits = ReferenceKernels().norm(x, router.norm).float() @ router.matrix.dense()[:-1].T
    gaps = -logits.sort(descending=True).values[:, : router.top_k + 1].diff()
    return x[(gaps > MARGIN).all(1)][:ROUTED_TOKENS]


def make_routing(tokens: int, routed: int, top_k: int, most_real: int) -> tuple[Tensor, Tensor]:
    """Ids and weights. Some experts are far likelier than others, none takes expert 1, and some tokens are padding."""
    liking = torch.linspace(2, 0, routed).index_fill(0, torch.tensor(1), -torch.inf)
    ids = (noise(tokens, routed, seed=1) + liking).topk(top_k).indices
    ids = torch.cat((ids, torch.full((tokens, 1), routed)), 1).int()
    ids[torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[min(most_real, tokens * 7 // 8) :]] = -1
    return ids, noise(tokens, top_k + 1, seed=2).sigmoid()


def noise_like(stacks: tuple[Experts, ...], routed: int, dtype: torch.dtype) -> tuple[Experts, ...]:
    """With that many routed experts."""
    fewer = stacks[-1].first + stacks[-1].count - 1 - routed

    def shrunk(stack: Experts) -> Experts:
        first, count = (stack.first - fewer, stack.count) if stack.first else (0, stack.count - fewer)

        def matrix(like: Matrix) -> Matrix:
            rows, zeros = like.rows // stack.count * count, like.zeros is not None
            return make_matrix(
                rows, like.columns, dtype, like.bits, like.group, zeros, False, like.fp8, like.block_rows
            )

        return replace(stack, first=first, count=count, gate_up=matrix(stack.gate_up), down=matrix(stack.down))

    return tuple(map(shrunk, stacks))


def _described(block: ExpertsBlock) -> str:
    return " and ".join(dict.fromkeys(matrix.kind for matrix in block.matrices))


def _choices(result: tuple[Tensor, Tensor, Tensor], x: Tensor, router: Router, rows: Tensor) -> list[Tensor]:
    normed, ids, weights = result
    return [normed, ids, weights[rows >= 0, :-1], weights[rows >= 0, -1]]


def _real_tokens(result: Tensor, x: Tensor, ids: Tensor, *args: object) -> list[Tensor]:
    return [result[ids[:, 0] >= 0]]
