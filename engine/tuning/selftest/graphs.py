"""Compares a CUDA graph with the same work run eagerly. That shows a race under PDL, and work that a capture lost."""

from collections.abc import Callable

import torch
from torch import Tensor

from pagemill.engine.model import Model
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.graphs import capture_briefly
from pagemill.engine.tuning.selftest.cases import RowCase, bulk_case, copied, make_norm, token_counts
from pagemill.engine.tuning.selftest.comparison import Errors, compare, worst
from pagemill.engine.tuning.selftest.gemms import uses_of
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.triton.launch import Launch, cdiv, intercepted
from pagemill.kernels.triton.token_ranges import LEAST_EXPERT_TOKENS, LEAST_TOKENS

REPLAYS = 20  # A race may not show in every replay.


def graph_token_counts(model: Model, limits: Capacity) -> list[int]:
    """Returns one token count from each range of counts that has its own choice of kernels."""
    ranges = {*LEAST_TOKENS, *LEAST_EXPERT_TOKENS} if model.config.experts else LEAST_TOKENS
    return token_counts(ranges, limits.max_step_tokens)


def graph_errors(model: Model, layout: Layout, limits: Capacity, tokens: int, kernels: Kernels) -> Errors:
    """Runs a forward pass of decode and prefill rows. The eager one waits for the device before each launch."""
    device, hidden_size, abridged = model.device, model.config.hidden_size, model.abridged()
    decode = [RowCase(1, min(1 + layout.max_drafts, 4)), RowCase(2, 1)]
    decode_tokens = sum(row.count for row in decode)
    prompt = RowCase(0, min(tokens - decode_tokens, limits.max_length))
    real = decode_tokens + prompt.count
    case = bulk_case(layout, model.dtype, decode, [prompt], device, padding=tokens - real)
    # The drafter's graphs hold GEMMs that a forward pass lacks, such as the output head's.
    uses = {str(use): use for use in uses_of(model, limits) if model.drafters and tokens <= use.most_tokens}.values()
    norms = [copied(make_norm(use.matrix.columns), device) for use in uses]

    def work() -> Tensor:
        hidden = abridged(ForwardContext(kernels, *case.parts))
        results = [hidden]
        for use, norm in zip(uses, norms):
            x = hidden.repeat(1, cdiv(use.matrix.columns, hidden_size))[:, : use.matrix.columns].contiguous()
            results.append(kernels.linear(x, use.matrix, **use.fused(norm, torch.zeros_like(hidden)))[:, :hidden_size])
        return torch.cat(results, 1)[:real]

    # The replays take two sets of tokens in turn. Otherwise a stale value would be the right one.
    inputs = [(case.batch.token + shift) % model.decoder.embedding.rows for shift in (0, 1)]
    pool = copied(case.pool.data)

    def run(function: Callable[[], Tensor], turn: int) -> Tensor:
        case.pool.data.copy_(pool)
        case.batch.token.copy_(inputs[turn])
        return function()

    def launch_alone(launch: Launch) -> None:
        torch.get_device_module(device).synchronize(device)
        launch.run()

    with intercepted(launch_alone):
        wanted = [run(work, turn) for turn in (0, 1)]
    replay, replays = capture_briefly(device, work), REPLAYS if device.type == "cuda" else 2
    return worst([compare(run(replay, turn % 2), wanted[turn % 2]) for turn in range(replays)])
