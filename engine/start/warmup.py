"""Steps that run before any request: they compile every kernel, find the largest step's memory, and time the rest."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS, Image, Sampling
from pagemill.engine.runner.inputs import Encode, Extras, ImageInput, Masks, NewSequence, Scoring, StepInput
from pagemill.engine.runner.runner import Runner
from pagemill.kernels.layout import BLOCK_TOKENS, Capacity
from pagemill.scheduler.cost import Load

GREEDY, PENALISED = Sampling(temperature=0), Sampling(top_k=20, top_p=0.9, presence_penalty=1.0)
SHIFTED = ImageInput(shifts={0: 0})
TIMED_PIECES = 3  # on a CPU, where a whole image would add a second to the start


def dummy_step(
    decode: list[int], prefill: list[int], demanding: bool = False, context: int = 1, cached: int = 0
) -> StepInput:
    """Rows of those many tokens, each in a seat of its own. Their block tables are left as they are.

    Decode rows start at `context`, and prefill rows at `cached`. If `demanding`, each asks for all that it can.
    """
    step = StepInput()
    for row, count in enumerate(decode + prefill):
        is_prefill = row >= len(decode)
        step.add_row(row, cached if is_prefill else context, [0] * count, is_prefill)
        step.admitted.append(NewSequence(row, 0, PENALISED, ([0], [])) if demanding else NewSequence(row, 0, GREEDY))
        if demanding:
            step.extras[row] = Extras({0: 1.0}, MAX_TOP_LOGPROBS)
            step.scoring += [Scoring(row, 0, [0] * (count - 1), MAX_TOP_LOGPROBS)] * is_prefill
    return step


def run(runner: Runner, step: StepInput, masks: Masks | None = None) -> float:
    launched = runner.forward(step)
    runner.sample(launched, masks or {})
    return launched.stopwatch.wait()


def largest_step(limits: Capacity, tokens: int, demanding: bool = True) -> StepInput:
    """A step of up to `tokens` with as many rows, drafts and prompt tokens as the limits allow."""
    prefill_rows = min(limits.max_prefill_rows, limits.slots, -(-tokens // limits.max_length))
    rows = min(limits.slots - prefill_rows, tokens - prefill_rows)
    drafts = tokens - prefill_rows - rows
    depth = min(limits.max_drafts, limits.max_length - 2)
    decode = [1 + min(depth, max(drafts - row * depth, 0)) for row in range(rows)]
    prompt = min(limits.max_length, (tokens - sum(decode)) // prefill_rows)
    return dummy_step(decode, [prompt] * prefill_rows, demanding)


def visit_kernels(runner: Runner) -> None:
    """Meet every kernel variant that a request can. The tables are still zero, so all of this lands in block 0."""
    limits = runner.limits
    most_rows = min(limits.slots * (1 + limits.max_drafts), limits.max_step_tokens)
    for_experts = runner.kernels.expert_row_counts if runner.model.config.experts else ()
    for tokens in sorted({1, 2, *runner.kernels.row_counts, *for_experts}):
        if tokens <= limits.max_step_tokens:
            run(runner, largest_step(limits, tokens))
        if tokens <= most_rows:
            rows = min(tokens, limits.slots)
            counts = [min(1 + limits.max_drafts, (tokens + row) // rows) for row in range(rows)]
            run(runner, dummy_step(counts, []))
        if tokens <= limits.slots and limits.max_drafts and tokens < limits.max_step_tokens:
            run(runner, dummy_step([2] + [1] * (tokens - 1), []))
    if runner.images:
        run(runner, replace(largest_step(limits, min(1 + limits.max_drafts, limits.max_step_tokens)), images=SHIFTED))
        run(runner, replace(dummy_step([min(1 + limits.max_drafts, limits.max_step_tokens)], []), images=SHIFTED))
    for step in _far_steps(runner):
        run(runner, step)
    runner.kernels.copy_blocks(torch.zeros((1, 2), dtype=torch.int32, device=runner.device), runner.pool)


def _far_steps(runner: Runner) -> list[StepInput]:
    """The longest chunk that the kernels keep out of graphs, if a request can have one."""
    limits = runner.limits
    for start in (4096, 8192):
        for count in range(min(limits.max_step_tokens, limits.max_length - start), 0, -1):
            if runner.kernels.needs_eager(start, count):
                return [dummy_step([], [count], cached=start)]
    return []


def host_bound_tokens(runner: Runner) -> int:
    """Up to how many tokens the host, and not the device, would set the time of a prefill step without a graph."""
    tokens = min(runner.limits.max_step_tokens, runner.limits.max_length, 4096)
    step = dummy_step([], [tokens])
    run(runner, step)
    began = time.perf_counter()
    launched = runner.forward(step)
    runner.sample(launched, {})
    host = time.perf_counter() - began
    return int(1.25 * tokens * host / launched.stopwatch.wait())  # the host also has to plan the step


def step_memory(runner: Runner) -> int:
    """Bytes of a GPU that the hungriest steps need, with and without graphs, beside what is there already."""
    limits, device = runner.limits, runner.device

    def peak(step: StepInput) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        _run_masked(runner, step)
        return torch.cuda.max_memory_reserved(device) - before

    in_graph = min(limits.max_step_tokens, runner.buckets.most_tokens)
    longest = dummy_step([1], [], context=limits.max_length - 1)  # torch's attention gathers the whole context
    eager = max(map(peak, (largest_step(limits, limits.max_step_tokens), *_far_steps(runner))))
    return eager + peak(largest_step(limits, in_graph, demanding=False)) + peak(longest)


def claim_step_memory(runner: Runner) -> None:
    """Leave the largest step's buffers in torch's cache, where every later step finds room.

    From an empty cache, each step that is larger than those before would add buffers of its own until the card is full,
    and then the driver has no room for a cuBLAS kernel that it loads late.
    """
    _run_masked(runner, largest_step(runner.limits, runner.limits.max_step_tokens))


def _run_masked(runner: Runner, step: StepInput) -> None:
    mask = np.full(-(-runner.model.config.vocab_size // 32), -1, np.int32)
    run(runner, step, {row: [mask] * (1 + runner.limits.max_drafts) for row in step.extras})


def _seconds(executor: Executor, step: StepInput) -> float:
    launched = executor.forward(step)
    executor.sample(launched, {})
    return executor.wait(launched.stopwatch)


def timed_steps(executor: Executor) -> list[tuple[Load, float]]:
    """A few ordinary steps and their seconds, in blocks of their own, so that the cost model does not start blind."""
    runner, limits = executor.runner, executor.limits
    each, vocabulary = limits.state_blocks + 1, runner.token_count
    few = min(limits.slots, 4 if runner.device.type == "cpu" else 64, limits.max_step_tokens, limits.max_prefill_rows)
    first = dummy_step([], [1] * few)
    for slot in range(few):
        first.kv_edits.append((slot, 0, 1 + slot * each))
        first.state_edits += [(slot, index, 2 + slot * each + index) for index in range(limits.state_blocks)]
    _seconds(executor, first)

    def decode(rows: int, depth: int = 0) -> tuple[StepInput, Load]:
        load = Load(decode_rows=rows, drafts=depth, head_passes=depth if runner.drafter else 0, context=rows)
        return _varied(dummy_step([1 + depth] * rows, []), vocabulary), load

    def prefill(most: int) -> tuple[StepInput, Load]:
        count = max(min(most, limits.max_length - 1, limits.max_step_tokens), 1)
        return _varied(dummy_step([], [count]), vocabulary), Load(
            prefill_rows=1, prompt_tokens=count, pairs=count**2 / 2
        )

    steps = [decode(1), decode(few), prefill(BLOCK_TOKENS // 2)]
    if 0 < limits.max_drafts < min(limits.max_length - 1, limits.max_step_tokens):
        steps.append(decode(1, limits.max_drafts))
    if runner.device.type == "cuda":  # a short prompt hides behind the weights there, and steps are cheap
        steps.append(prefill(512))
        for step, _ in steps:  # a first run also uploads its graph, and may load a cuBLAS kernel
            _seconds(executor, step)
        steps *= 3
    return [(load, _seconds(executor, step)) for step, load in steps] + _timed_encoding(executor)


def _timed_encoding(executor: Executor) -> list[tuple[Load, float]]:
    """The first run loads the tower's kernels, and is not counted."""
    runner = executor.runner
    spec, on_cpu = runner.model.config.vision, runner.device.type == "cpu"
    if spec is None:
        return []
    side = min(8 if on_cpu else 24, math.isqrt(min(spec.most_tokens, runner.limits.max_length)))
    work = spec.pieces(side**2, runner.device.type).gigaflops[: TIMED_PIECES if on_cpu else None]
    image = Image(0, side, side, b"", bytes(3 * (side * spec.side) ** 2))
    step = StepInput(images=ImageInput([image.key], [Encode(image.key, len(work), image)]))
    seconds = [_seconds(executor, step) for _ in range(4)]
    _seconds(executor, StepInput(images=ImageInput([image.key])))
    return [(Load(step=0, encoding=sum(work)), each) for each in seconds[1:]]


def _varied(step: StepInput, vocabulary: int) -> StepInput:
    """Equal tokens would all take the same experts, and make the step look cheap."""
    step.decode_tokens = [row % vocabulary for row in range(step.decode_rows)]
    step.prefill_tokens = [[index % vocabulary for index in range(len(row))] for row in step.prefill_tokens]
    return step
