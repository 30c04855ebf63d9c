"""Times whole steps against their rooflines, and profiles the kernels in each kind of step."""

import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from torch.profiler import DeviceType, ProfilerActivity
from torch.profiler import profile as torch_profile

from pagemill.engine import sizing
from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.findings import Finding, no_room
from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.spec_decode import FEW_DRAFTS

LISTED_KERNELS = 16  # A profile lists this many of each step's slowest kernels.


class StepKind(NamedTuple):
    subject: str
    # Each decode row's context length.
    contexts: list[int]
    drafts: int = 0
    prompt: int = 0
    cached: int = 0  # This many tokens come before the prompt's chunk.

    @property
    def tokens(self) -> int:
        return len(self.contexts) * (1 + self.drafts) + self.prompt


def limits(check: CheckContext) -> Iterator[Finding]:
    """The device's limits, which give every floor below"""
    yield Finding("copying memory", "timed", {"GB_per_s": check.bytes_per_second / 1e9})
    yield Finding("a square GEMM", "timed", {"TFLOP_per_s": check.flops_per_second / 1e12})


def steps(check: CheckContext) -> Iterator[Finding]:
    """Whole steps, with sampling: decode, drafts and prefill"""
    loaded = check.loaded
    state_bytes, token_bytes = sizing.sequence_bytes(loaded.layout)
    for kind in _step_kinds(check):
        step = _prepared(check, kind)
        if step is None:
            yield no_room(kind.subject)
            continue
        seconds, context = check.seconds(step), sum(kind.contexts) + kind.cached
        moved = loaded.model.decoder.bytes_read(kind.tokens) + len(kind.contexts) * state_bytes + context * token_bytes
        flops = 2 * kind.tokens * loaded.config.layer_parameters
        yield check.timed(kind.subject, seconds, moved, flops, tokens_per_s=kind.tokens / seconds)


def profile(check: CheckContext) -> Iterator[Finding]:
    """Each kernel's time in each kind of step. Under PDL, a kernel's time includes its wait for the one before"""
    on_gpu, repeats = check.device.type == "cuda", check.sizes.repeats
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    device_type = DeviceType.CUDA if on_gpu else DeviceType.CPU
    # All steps are timed first, since a profile leaves later launches slower.
    timings = {}
    for kind in _step_kinds(check):
        if step := _prepared(check, kind):
            seconds, began = check.seconds(step), time.perf_counter()
            step()
            timings[kind.subject] = {"us": 1e6 * seconds, "host_us": 1e6 * (time.perf_counter() - began)}
    for kind in _step_kinds(check):
        step = _prepared(check, kind)
        if step is None:
            yield no_room(kind.subject)
            continue
        check.seconds(lambda: None)  # This waits for the earlier steps, so that they stay out of the profile.
        with torch_profile(activities=[activity]) as profiler:
            for _ in range(repeats):
                step()
        kernels = []
        for event in profiler.key_averages():
            if event.device_type == device_type:
                micros = event.self_device_time_total if on_gpu else event.self_cpu_time_total
                kernels.append((micros / repeats, event.count / repeats, event.key))
        if not kernels:
            yield Finding(kind.subject, "skipped", timings[kind.subject], "torch's profiler recorded no kernel")
            continue
        totals = {"kernel_us": sum(each[0] for each in kernels), "launches": sum(each[1] for each in kernels)}
        yield Finding(kind.subject, "timed", timings[kind.subject] | totals)
        for micros, launches, name in sorted(kernels, reverse=True)[:LISTED_KERNELS]:
            yield Finding(f"  {name[:50]}", "timed", {"us": micros, "launches": launches, "us_each": micros / launches})


def _step_kinds(check: CheckContext) -> Iterator[StepKind]:
    sizes, limits = check.sizes, check.loaded.limits
    for count in sizes.sequences:
        yield StepKind(f"decode, {count} sequences", [sizes.context] * count)
    yield StepKind(f"decode, 3 sequences and one of {sizes.long_context}", [sizes.long_context, *[sizes.context] * 3])
    if check.loaded.model.drafters:
        depths = sorted({min(FEW_DRAFTS, limits.max_drafts), limits.max_drafts})
        for depth, count in product(depths, sizes.drafting_sequences):
            yield StepKind(f"{depth} drafts, {count} sequences", [sizes.context] * count, depth)
    prompt = min(sizes.prefill, limits.max_step_tokens, limits.max_length - 8)
    for tokens, cached in ((prompt // 8, 0), (prompt, 0), (prompt, sizes.long_prompt)):
        if tokens:
            yield StepKind(f"prefill, {tokens} tokens after {cached}", [], prompt=tokens, cached=cached)
    count, tokens = sizes.drafting_sequences[-1], prompt // 4
    yield StepKind(f"decode, {count} sequences and a prefill of {tokens}", [sizes.context] * count, prompt=tokens)


def _prepared(check: CheckContext, kind: StepKind) -> Callable[[], object] | None:
    """Returns a function that launches such a step, or None if the pool has no room for it."""
    loaded, lengths = check.loaded, [context + 1 for context in kind.contexts]
    if not loaded.holds([*lengths, kind.cached + kind.prompt] if kind.prompt else lengths):
        return None
    runner = loaded.graphed
    scheduler = ManualScheduler(runner, fill=0)
    decode = [(scheduler.slot(loaded.random_tokens(length), length - 1), 1 + kind.drafts) for length in lengths]
    prefill = []
    if kind.prompt:
        prefill.append((scheduler.slot(loaded.random_tokens(kind.cached + kind.prompt), kind.cached), kind.prompt))
    runner.sample(runner.forward(scheduler.step(decode, prefill)), {})  # The first step also fills the block tables.
    step = scheduler.step(decode, prefill)
    return lambda: runner.sample(runner.forward(step), {})
