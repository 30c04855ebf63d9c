"""Test cases for the router and the experts. They are tested apart, since rounding may flip a routing choice."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pagemill.engine.host_weights.placer import staged_copy
from pagemill.engine.model import Model
from pagemill.engine.models.layers import ExpertsBlock
from pagemill.engine.tuning.selftest import cases
from pagemill.engine.tuning.selftest.cases import (
    copied,
    device_noise,
    make_matrix,
    make_matrix_like,
    make_norm,
    noise,
    uneven,
)
from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.kernels.layout import Capacity
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton.routing import SCAN
from pagemill.kernels.triton.staging import BYTES, PROGRAMS
from pagemill.kernels.triton.token_ranges import LEAST_EXPERT_TOKENS, LEAST_PDL_TOKENS
from pagemill.kernels.weights import Experts, Matrix, Router, chained

# A test has this many experts beyond top-k. A few are quick to make, and no compiled variant depends on their number.
SPARE_EXPERTS = 3
# A test of the router has this many distinct tokens.
ROUTED_TOKENS = 32
# Their top logits are at least this far apart, which is many times what the norm's rounding can change.
MARGIN = 0.004
# On a CPU, all but this many tokens are padding, to keep the interpreter quick.
INTERPRETED_TOKENS = 40


def expert_tests(model: Model, limits: Capacity, dtype: torch.dtype) -> Iterator[KernelTest]:
    blocks = [block for block in model.all_blocks if isinstance(block, ExpertsBlock)]
    if not blocks:
        return
    # A pruned model's MTP head has more experts than its other layers.
    for like in {block.router.matrix.rows: block.router for block in blocks}.values():
        router = make_router(like.matrix.rows - 1, like.top_k, like.matrix.columns, dtype)
        x = clear_choices(router, dtype)
        for tokens in _token_counts(limits):
            rows = torch.arange(tokens, dtype=torch.int32) % 5 - 1
            args = x[torch.arange(tokens) % len(x)], router, rows
            yield KernelTest("route", f"{tokens} tokens", args, effects=_choices)
    if any(block.stacks[0].staging for block in blocks):
        yield copy_test(like.top_k)
    yield from expert_gemm_tests(model, limits, dtype)


def expert_gemm_tests(
    model: Model, limits: Capacity, dtype: torch.dtype, in_format: Callable[[Matrix], Matrix] = lambda own: own
) -> Iterator[KernelTest]:
    """Builds the tests of the experts' GEMMs.

    The inputs are on the model's device, where the reference is quick. The larger tests occupy every SM.
    """
    blocks = [block for block in model.all_blocks if isinstance(block, ExpertsBlock)]
    for block in {block.form: block for block in blocks}.values():
        top_k, device = block.router.top_k, model.device
        stacks = copied(_noise_like(block.stacks, top_k + SPARE_EXPERTS, dtype, in_format), device)
        name = " and ".join(dict.fromkeys(stack.gate_up.kind for stack in stacks))
        if block.stacks[0].staging:
            stacks, name = (staged_copy(stacks[0]), *stacks[1:]), f"{name}, in host memory"
        for tokens in _token_counts(limits):
            real = INTERPRETED_TOKENS if device.type == "cpu" else tokens
            routing = copied(make_routing(tokens, top_k + SPARE_EXPERTS, top_k, real), device)
            x = device_noise(tokens, model.config.hidden_size, dtype=dtype, device=device)
            args = x, *routing, stacks, x.flip(1) / 8
            yield KernelTest("experts", f"{name}, {tokens} tokens", args, effects=_real_tokens)


def copy_test(top_k: int) -> KernelTest:
    """An expert's size is no multiple of what a program copies at once, and the ids need several scans."""
    routed, size = top_k + SPARE_EXPERTS, (PROGRAMS + 1) * BYTES + 48
    ids = torch.full((SCAN // top_k + 2, top_k + 1), -1, dtype=torch.int32)
    ids[0, 0], ids[-1] = 0, torch.arange(routed - top_k, routed + 1)
    source = (40 * noise(routed, size)).abs().to(torch.uint8)

    def chosen(_: None, ids: Tensor, source: Tensor, target: Tensor) -> list[Tensor]:
        return [target[0], target[routed - top_k :]]

    return KernelTest("copy_experts", "", (ids, source, torch.zeros_like(source)), effects=chosen)


def _token_counts(limits: Capacity) -> list[int]:
    return cases.token_counts(LEAST_EXPERT_TOKENS + LEAST_PDL_TOKENS, limits.max_step_tokens)


def make_router(routed: int, top_k: int, width: int, dtype: torch.dtype) -> Router:
    return Router(make_norm(width), make_matrix(routed + 1, width, dtype), top_k)


def clear_choices(router: Router, dtype: torch.dtype) -> Tensor:
    """Returns tokens whose top router logits are well separated."""
    x = uneven(2 * ROUTED_TOKENS, router.matrix.columns, dtype=dtype)
    logits = ReferenceKernels().norm(x, router.norm).float() @ router.matrix.dense()[:-1].T
    gaps = -logits.sort(descending=True).values[:, : router.top_k + 1].diff()
    return x[(gaps > MARGIN).all(1)][:ROUTED_TOKENS]


def make_routing(tokens: int, routed: int, top_k: int, most_real: int) -> tuple[Tensor, Tensor]:
    """Returns ids and weights. The load is skewed, expert 1 gets no token, and some tokens are padding."""
    bias = torch.linspace(2, 0, routed).index_fill(0, torch.tensor(1), -torch.inf)
    ids = (noise(tokens, routed, seed=1) + bias).topk(top_k).indices
    ids = torch.cat((ids, torch.full((tokens, 1), routed)), 1).int()
    ids[torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[min(most_real, tokens * 7 // 8) :]] = -1
    return ids, noise(tokens, top_k + 1, seed=2).sigmoid()


def _noise_like(
    stacks: tuple[Experts, ...], routed: int, dtype: torch.dtype, in_format: Callable[[Matrix], Matrix]
) -> tuple[Experts, ...]:
    """Returns random stacks of the same shapes, with only `routed` routed experts."""
    fewer = stacks[-1].first + stacks[-1].count - 1 - routed

    def shrunk(stack: Experts) -> Experts:
        first, count = (stack.first - fewer, stack.count) if stack.first else (0, stack.count - fewer)

        def matrix(own: Matrix) -> Matrix:
            rows = own.rows // stack.count * count
            return chained([make_matrix_like(in_format(part), rows, dtype, at) for at, part in enumerate(own.chain)])

        return Experts(first, count, stack.slots, matrix(stack.gate_up), matrix(stack.down))

    return tuple(map(shrunk, stacks))


def _choices(result: tuple[Tensor, Tensor, Tensor], x: Tensor, router: Router, rows: Tensor) -> list[Tensor]:
    normed, ids, weights = result
    return [normed, ids, weights[rows >= 0, :-1], weights[rows >= 0, -1]]


def _real_tokens(result: Tensor, x: Tensor, ids: Tensor, *args: object) -> list[Tensor]:
    return [result[ids[:, 0] >= 0]]
