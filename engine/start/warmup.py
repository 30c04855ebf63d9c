"""Steps that run before any request: they compile every kernel, find the largest step's memory, and time the rest."""

import time
from dataclasses import replace

import numpy as np
import torch

from pagemill.engine.guide import RowMasks
from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS, Request, Sampling
from pagemill.engine.runner.runner import Runner
from pagemill.engine.sequence import EngineSequence, make_sequences
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.plan import Plan, Row, SchedulerConfig

DEMANDING = Request(
    id=0,
    prompt=[],
    max_tokens=1,
    sampling=Sampling(top_k=20, top_p=0.9, presence_penalty=1.0, logit_bias={0: 1.0}),
    logprobs=MAX_TOP_LOGPROBS,
    prompt_logprobs=MAX_TOP_LOGPROBS,
)
PLAIN = Request(id=0, prompt=[], max_tokens=1, sampling=Sampling(temperature=0))


def made_up_plan(decode: list[int], prompts: list[int], request: Request = PLAIN, context: int = 1) -> Plan:
    """Rows of those many tokens, each in a seat of its own. Their tables are left as they are."""
    plan = Plan()
    for seat, count in enumerate(decode + prompts):
        start = context if seat < len(decode) else 0
        (sequence,) = make_sequences(replace(request, prompt=[0] * (start + count)), start + count + 1)
        sequence.seat = seat
        plan.seated.append(sequence)
        (plan.decode if start else plan.prefill).append(Row(sequence, seat, start, count, samples=True))
    return plan


def run(runner: Runner, plan: Plan, masks: dict[EngineSequence, RowMasks] | None = None) -> float:
    launched = runner.forward(plan)
    runner.sample(launched, masks or {})
    return launched.stopwatch.wait()


def largest_plan(limits: SchedulerConfig, tokens: int, request: Request = DEMANDING) -> Plan:
    """A step of up to `tokens` with as many rows, drafts and prompt tokens as the limits allow."""
    prefill_rows = min(limits.max_prefill_rows, limits.seats, -(-tokens // limits.max_length))
    rows = min(limits.seats - prefill_rows, tokens - prefill_rows)
    drafts = tokens - prefill_rows - rows
    depth = min(limits.max_depth, limits.max_length - 2)
    decode = [1 + min(depth, max(drafts - row * depth, 0)) for row in range(rows)]
    prompt = min(limits.max_length, (tokens - sum(decode)) // prefill_rows)
    return made_up_plan(decode, [prompt] * prefill_rows, request)


def visit_kernels(runner: Runner) -> None:
    """Meet every kernel variant that a request can. The tables are still zero, so all of this lands in block 0."""
    limits = runner.limits
    most_rows = min(limits.seats * (1 + limits.max_depth), limits.max_step_tokens)
    for tokens in sorted({1, 2, *getattr(runner.kernels, "row_counts", ())}):
        if tokens <= limits.max_step_tokens:
            run(runner, largest_plan(limits, tokens))
        if tokens <= most_rows:
            rows = min(tokens, limits.seats)
            counts = [min(1 + limits.max_depth, (tokens + row) // rows) for row in range(rows)]
            run(runner, made_up_plan(counts, []))
        if tokens <= limits.seats and limits.max_depth and tokens < limits.max_step_tokens:
            run(runner, made_up_plan([2] + [1] * (tokens - 1), []))
    for plan in _far_plans(runner):
        run(runner, plan)
    runner.kernels.copy_blocks(torch.zeros((1, 2), dtype=torch.int32, device=runner.device), runner.pool)


def _far_plans(runner: Runner) -> list[Plan]:
    """The longest chunk that the kernels keep out of graphs, if a request can have one."""
    limits = runner.limits
    for start in (4096, 8192):
        for count in range(min(limits.max_step_tokens, limits.max_length - start), 0, -1):
            if runner.kernels.shuns_graphs(start, count):
                plan = made_up_plan([], [start + count])
                plan.prefill[0].start, plan.prefill[0].count = start, count
                return [plan]
    return []


def host_bound_tokens(runner: Runner) -> int:
    """Up to how many tokens the host, and not the device, would set the time of a prefill step without a graph."""
    tokens = min(runner.limits.max_step_tokens, runner.limits.max_length, 4096)
    plan = made_up_plan([], [tokens])
    run(runner, plan)
    began = time.perf_counter()
    launched = runner.forward(plan)
    runner.sample(launched, {})
    host = time.perf_counter() - began
    return int(1.25 * tokens * host / launched.stopwatch.wait())  # the host also has to plan the step


def step_memory(runner: Runner) -> int:
    """Bytes of a GPU that the hungriest steps need, with and without graphs, beside what is there already."""
    limits, device = runner.limits, runner.device

    def peak(plan: Plan) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        _run_masked(runner, plan)
        return torch.cuda.max_memory_reserved(device) - before

    in_graph = min(limits.max_step_tokens, runner.buckets.most_tokens)
    longest = made_up_plan([1], [], context=limits.max_length - 1)  # torch's attention gathers the whole context
    eager = max(map(peak, (largest_plan(limits, limits.max_step_tokens), *_far_plans(runner))))
    return eager + peak(largest_plan(limits, in_graph, PLAIN)) + peak(longest)


def claim_step_memory(runner: Runner) -> None:
    """Leave the largest step's buffers in torch's cache, where every later step finds room.

    From an empty cache, each step that is larger than those before would add buffers of its own until the card is full,
    and then the driver has no room for a cuBLAS kernel that it loads late.
    """
    _run_masked(runner, largest_plan(runner.limits, runner.limits.max_step_tokens))


def _run_masked(runner: Runner, plan: Plan) -> None:
    mask = np.full(-(-runner.model.head.rows // 32), -1, np.int32)
    run(
        runner,
        plan,
        {
            sequence: [mask] * (1 + runner.limits.max_depth)
            for sequence in plan.seated
            if isinstance(sequence, EngineSequence)
        },
    )


def timed_plans(runner: Runner) -> list[tuple[Plan, float]]:
    """A few ordinary steps and their seconds, in blocks of their own, so that the cost model does not start blind."""
    limits = runner.limits
    each = limits.state_blocks + 1
    few = min(limits.seats, 4 if runner.device.type == "cpu" else 64, limits.max_step_tokens)
    short = min(BLOCK_TOKENS // 2, limits.max_length - 1, limits.max_step_tokens)
    first = made_up_plan([], [1] * min(few, limits.max_prefill_rows))
    for sequence in first.seated:
        blocks = range(1 + sequence.seat * each, 1 + (sequence.seat + 1) * each)
        first.kv_edits.append((sequence.seat, 0, blocks[0]))
        first.state_edits += [(sequence.seat, index, block) for index, block in enumerate(blocks[1:])]
    run(runner, first)
    plans = [made_up_plan([1], []), made_up_plan([1] * len(first.prefill), []), made_up_plan([], [max(short, 1)])]
    if 0 < limits.max_depth < min(limits.max_length - 1, limits.max_step_tokens):
        plans.append(made_up_plan([1 + limits.max_depth], []))
        if limits.drafts == "ngram":
            plans[-1].decode[0].guesses = (0,) * limits.max_depth
    if runner.device.type == "cuda":  # a short prompt hides behind the weights there, and steps are cheap
        plans.append(made_up_plan([], [min(512, limits.max_length - 1, limits.max_step_tokens)]))
        for plan in plans:  # a first run also uploads its graph, and may load a cuBLAS kernel
            run(runner, plan)
        plans *= 3
    return [(plan, run(runner, plan)) for plan in plans]
