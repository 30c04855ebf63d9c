"""Times whole steps, and the engine under a flood, against floors from the device's measured limits."""

import time
from collections.abc import Iterator

from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.findings import Finding, no_room
from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.engine import Engine
from pagemill.engine.ipc.messages import Request, Sampling
from pagemill.engine.runner.inputs import StepInput
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import sizing


def limits(check: CheckContext) -> Iterator[Finding]:
    """The device's limits, which give every floor below"""
    yield Finding("copying memory", "timed", {"GB_per_s": check.bytes_per_second / 1e9})
    yield Finding("a square product", "timed", {"TFLOP_per_s": check.flops_per_second / 1e12})


def steps(check: CheckContext) -> Iterator[Finding]:
    """Whole steps, with sampling: decoding, checking drafts, and prefill"""
    loaded, sizes = check.loaded, check.sizes
    state_bytes, token_bytes = sizing.sequence_bytes(loaded.layout)
    work = [(f"decode, {count} sequences", [sizes.context] * count, 1) for count in sizes.sequences]
    work.append((f"decode, 3 sequences and one of {sizes.long_context}", [sizes.long_context, *[sizes.context] * 3], 1))
    if loaded.model.mtp:
        work.append((f"one sequence, {loaded.limits.max_depth} drafts", [sizes.context], 1 + loaded.limits.max_depth))
    for subject, contexts, count in work:
        if not loaded.holds([context + 1 for context in contexts]):
            yield no_room(subject)
            continue
        scheduler = ManualScheduler(loaded.graphed, fill=0)
        rows = [(scheduler.seat(loaded.random_tokens(context + 1), computed=context), count) for context in contexts]
        seconds = _step_seconds(check, loaded.graphed, scheduler.step(rows), scheduler.step(rows))
        moved = loaded.model.bytes_read(len(rows) * count) + len(rows) * state_bytes + sum(contexts) * token_bytes
        yield check.timed(subject, seconds, moved, tokens_per_s=len(rows) * count / seconds)

    tokens = min(sizes.prefill, loaded.limits.max_step_tokens, loaded.limits.max_length - 8)
    scheduler = ManualScheduler(loaded.graphed)
    rows = [(scheduler.seat(loaded.random_tokens(tokens)), tokens)]
    seconds = _step_seconds(check, loaded.graphed, scheduler.step([], rows), scheduler.step([], rows))
    flops = 2 * tokens * loaded.config.layer_parameters
    yield check.timed(
        f"prefill, {tokens} tokens", seconds, loaded.model.bytes_read(tokens), flops, tokens_per_s=tokens / seconds
    )


def _step_seconds(check: CheckContext, runner: Runner, seating: StepInput, step: StepInput) -> float:
    runner.sample(runner.forward(seating), {})
    return check.seconds(lambda: runner.sample(runner.forward(step), {}))


def flood(check: CheckContext) -> Iterator[Finding]:
    """The engine as the server starts it, under a flood"""
    requests, tokens_in, tokens_out = check.sizes.flood
    began = time.perf_counter()
    engine = Engine(check.options)
    info, figures = engine.info, {"seconds": time.perf_counter() - began}
    yield Finding("start, imports aside", "FAILED" if info.fallbacks else "ok", figures, " ".join(info.warnings))

    began, made, errors = time.perf_counter(), 0, set()
    for index in range(requests):
        prompt = [(index + 7919 * position) % info.vocab_size for position in range(tokens_in)]
        engine.add(Request(index, prompt, tokens_out, Sampling(top_k=20, top_p=0.95, seed=index)))
    while engine.busy:
        for output in engine.step():
            made += len(output.tokens)
            errors |= {output.error} if output.error else set()
    seconds, stats = time.perf_counter() - began, engine.stats()
    yield Finding(
        f"{requests} requests, {tokens_in} in and {tokens_out} out",
        "ok" if made == requests * tokens_out else "FAILED",
        {"tokens_per_s": made / seconds, "device_busy": stats.step_seconds / seconds, "drafts": stats.draft_tokens},
        " ".join(errors),
    )
