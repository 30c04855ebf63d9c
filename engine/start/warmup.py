"""Dummy steps that run before any request, to compile every kernel, measure peak memory and seed the cost model."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import DEFAULT_TOP_LOGPROBS, Image, Sampling
from pagemill.engine.runner.inputs import Encode, Extras, ImageInput, Masks, NewSequence, Scoring, StepInput
from pagemill.engine.runner.runner import Runner
from pagemill.kernels.layout import BLOCK_TOKENS, Capacity
from pagemill.scheduler.cost import Load, drafter_load
from pagemill.scheduler.plan import NGRAM, DraftSource

GREEDY, PENALISED = Sampling(temperature=0), Sampling(top_k=20, top_p=0.9, presence_penalty=1.0)
WITH_MROPE = ImageInput(shifts={0: 0})
# An image is encoded in several pieces. On a CPU only this many are timed, since all of them would add a second to
# startup.
TIMED_PIECES = 3


def dummy_step(
    decode: list[int], prefill: list[int], demanding: bool = False, context: int = 1, cached: int = 0
) -> StepInput:
    """Returns a step whose rows have these token counts, each in its own slot. The block tables are not changed.

    Decode rows start at position `context`, and prefill rows at `cached`. With `demanding`, every row asks for
    penalties, a logit bias, top logprobs, and the launches of all the LoRA targets that the model has.
    """
    step = StepInput()
    for row, count in enumerate(decode + prefill):
        is_prefill = row >= len(decode)
        step.add_row(row, cached if is_prefill else context, [0] * count, is_prefill)
        step.admitted.append(NewSequence(row, 0, GREEDY))
        if demanding:
            step.admitted[row] = NewSequence(row, 0, PENALISED, ([0], []), extra_targets=True)
            step.extras[row] = Extras({0: 1.0}, DEFAULT_TOP_LOGPROBS)
            if is_prefill:
                step.scoring.append(Scoring(row, 0, [0] * (count - 1), DEFAULT_TOP_LOGPROBS))
    return step


def run(runner: Runner, step: StepInput, masks: Masks | None = None) -> float:
    launched = runner.forward(step)
    runner.sample(launched, masks or {})
    return launched.stopwatch.wait()


def largest_step(limits: Capacity, tokens: int, demanding: bool = True) -> StepInput:
    """Returns a step of up to `tokens` tokens, with as many rows, drafts and prompt tokens as the limits allow."""
    prefill_rows = min(limits.max_prefill_rows, limits.slots, -(-tokens // limits.max_length))
    rows = min(limits.slots - prefill_rows, tokens - prefill_rows)
    drafts = tokens - prefill_rows - rows
    depth = min(limits.max_drafts, limits.max_length - 2)
    decode = [1 + min(depth, max(drafts - row * depth, 0)) for row in range(rows)]
    prompt = min(limits.max_length, (tokens - sum(decode)) // prefill_rows)
    return dummy_step(decode, [prompt] * prefill_rows, demanding)


def visit_kernels(runner: Runner) -> None:
    """Launches every kernel variant that a request can reach. The block tables are zero, so writes go to block 0."""
    limits = runner.limits
    most_rows = min(limits.slots * (1 + limits.max_drafts), limits.max_step_tokens)
    for_experts = runner.kernels.expert_row_counts if runner.model.config.experts else ()
    for tokens in sorted({1, 2, *runner.kernels.row_counts, *for_experts}):
        if tokens <= limits.max_step_tokens:
            run(runner, largest_step(limits, tokens))
        if tokens <= most_rows:
            rows = min(tokens, limits.slots)
            counts = [min(1 + limits.max_drafts, (tokens + row) // rows) for row in range(rows)]
            _run_each_drafter(runner, dummy_step(counts, []))
        if tokens <= limits.slots and limits.max_drafts and tokens < limits.max_step_tokens:
            _run_each_drafter(runner, dummy_step([2] + [1] * (tokens - 1), []))
    if runner.images:
        tokens = min(1 + limits.max_drafts, limits.max_step_tokens)
        for step in (largest_step(limits, tokens), dummy_step([tokens], [])):
            _run_each_drafter(runner, replace(step, images=WITH_MROPE))
    for step in _long_context_steps(runner):
        run(runner, step)
    runner.kernels.copy_blocks(torch.zeros((1, 2), dtype=torch.int32, device=runner.device), runner.pool)


def _run_each_drafter(runner: Runner, step: StepInput) -> None:
    if not runner.drafters or not step.device_drafts:
        run(runner, step)
        return
    for name in runner.drafters:
        run(runner, replace(step, drafter=name))
        # If the model's own head is in int4, the draft head's likely rows are read only when the rare ones are skipped.
        if runner.draft_head.likely and not runner.draft_head.rest:
            run(runner, replace(step, drafter=name, skip_rare=True))


def _long_context_steps(runner: Runner) -> list[StepInput]:
    """Returns a step with the longest prefill chunk that runs eagerly, or none if the limits allow no such chunk."""
    limits = runner.limits
    for start in (4096, 8192):
        for count in range(min(limits.max_step_tokens, limits.max_length - start), 0, -1):
            if runner.kernels.needs_eager(start, count):
                return [dummy_step([], [count], cached=start)]
    return []


def host_bound_tokens(runner: Runner) -> int:
    """Estimates the token count below which an eager prefill step is bound by the host rather than the GPU."""
    tokens = min(runner.limits.max_step_tokens, runner.limits.max_length, 4096)
    step = dummy_step([], [tokens])
    run(runner, step)
    began = time.perf_counter()
    launched = runner.forward(step)
    runner.sample(launched, {})
    host = time.perf_counter() - began
    # The factor 1.25 allows for scheduling, which also takes host time.
    return int(1.25 * tokens * host / launched.stopwatch.wait())


def step_memory(runner: Runner) -> int:
    """Returns the additional GPU memory that the largest steps need, with and without graphs."""
    limits, device = runner.limits, runner.device

    def peak(step: StepInput) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        _run_masked(runner, step)
        return torch.cuda.max_memory_reserved(device) - before

    in_graph = min(limits.max_step_tokens, runner.buckets.most_tokens)
    # The longest context is measured too, because the reference attention gathers all of its KV.
    longest = dummy_step([1], [], context=limits.max_length - 1)
    eager = max(map(peak, (largest_step(limits, limits.max_step_tokens), *_long_context_steps(runner))))
    return eager + peak(largest_step(limits, in_graph, demanding=False)) + peak(longest)


def claim_step_memory(runner: Runner) -> None:
    """Leaves the largest step's buffers in torch's caching allocator, so that every later step can reuse them.

    With an empty cache, each step larger than the earlier ones would allocate new buffers until the GPU is full. The
    driver would then have no memory for a cuBLAS kernel that it loads lazily.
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
    """Times a few typical steps, in real blocks, to give the cost model its first measurements."""
    runner, limits = executor.runner, executor.limits
    each, vocabulary = limits.state_blocks + 1, runner.token_count
    few = min(limits.slots, 4 if runner.device.type == "cpu" else 64, limits.max_step_tokens, limits.max_prefill_rows)
    first = dummy_step([], [1] * few)
    for slot in range(few):
        first.kv_edits.append((slot, 0, 1 + slot * each))
        first.state_edits += [(slot, index, 2 + slot * each + index) for index in range(limits.state_blocks)]
    _seconds(executor, first)

    def decode(rows: int) -> tuple[StepInput, Load]:
        return _varied(dummy_step([1] * rows, []), vocabulary), Load(decode_rows=rows, context=rows)

    def drafting(source: DraftSource) -> tuple[StepInput, Load]:
        depth = source.max_drafts
        step, load = dummy_step([1 + depth], []), Load(decode_rows=1, drafts=depth, context=1)
        if source.name == NGRAM:
            return replace(step, ngram_drafts={0: tuple(index % vocabulary for index in range(1, 1 + depth))}), load
        return replace(step, drafter=source.name, skip_rare=True), load._replace(**drafter_load(source, [depth]))

    def prefill(most: int) -> tuple[StepInput, Load]:
        count = max(min(most, limits.max_length - 1, limits.max_step_tokens), 1)
        load = Load(prefill_rows=1, prompt_tokens=count, pairs=count**2 / 2)
        return _varied(dummy_step([], [count]), vocabulary), load

    steps = [decode(1), decode(few), prefill(BLOCK_TOKENS // 2)]
    if limits.max_drafts < min(limits.max_length - 1, limits.max_step_tokens):
        steps += map(drafting, reversed(limits.draft_sources))
    # On a GPU a short prefill is memory-bound, so a longer one is added. Steps are also cheap enough to repeat.
    if runner.device.type == "cuda":
        steps.append(prefill(512))
        # The first run is not timed, since it uploads its graph and may load a cuBLAS kernel.
        for step, _ in steps:
            _seconds(executor, step)
        steps *= 3
    return [(load, _seconds(executor, step)) for step, load in steps] + _timed_encoding(executor)


def _timed_encoding(executor: Executor) -> list[tuple[Load, float]]:
    """Times the encoding of a small image. The first run loads the tower's kernels, and is not counted."""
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
    """Gives the step distinct tokens. Equal tokens would all choose the same experts, and make it too fast."""
    step.decode_tokens = [row % vocabulary for row in range(step.decode_rows)]
    step.prefill_tokens = [[index % vocabulary for index in range(len(row))] for row in step.prefill_tokens]
    return step
