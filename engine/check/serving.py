"""Times the engine as the server starts it. Its pool fills the card, so these checks need their own process."""

import time
from collections.abc import Iterator

from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.findings import Finding, no_room
from pagemill.engine.ipc.messages import Request, Sampling
from pagemill.engine.start.warmup import GREEDY


def start(check: CheckContext) -> Iterator[Finding]:
    """The start, with its autotuning and self-test"""
    began = time.perf_counter()
    info = check.engine.info
    figures = {"seconds": time.perf_counter() - began}
    yield Finding("start, imports aside", "FAILED" if info.fallbacks else "ok", figures, " ".join(info.warnings))
    for phase, seconds in info.phases.items():
        yield Finding(f"  {phase}", "timed", {"seconds": seconds})
    if info.host_weight_bytes:
        figures = {"gib": info.host_weight_bytes / 2**30, "link_gb_per_s": info.link_bandwidth / 1e9}
        yield Finding("  weights in host memory", "timed", figures)
    for line in info.autotuning:
        yield Finding("  autotuning", "timed", note=line)


def stream(check: CheckContext) -> Iterator[Finding]:
    """One greedy request"""
    yield _served(check, 1, *check.sizes.stream, GREEDY)


def long_prompt(check: CheckContext) -> Iterator[Finding]:
    """One greedy request with a long prompt"""
    yield _served(check, 1, check.sizes.long_prompt, check.sizes.reply + 1, GREEDY)


def throughput(check: CheckContext) -> Iterator[Finding]:
    """Offline throughput: many requests that arrive together"""
    yield _served(check, *check.sizes.offline, Sampling(top_k=20, top_p=0.95))


def _served(check: CheckContext, requests: int, tokens_in: int, tokens_out: int, sampling: Sampling) -> Finding:
    engine, subject = check.engine, f"{requests} requests, {tokens_in} in and {tokens_out} out"
    if tokens_in + tokens_out > engine.info.max_model_len:
        return no_room(subject)
    engine.scheduler.reset_prefix_cache()
    before, began, ttft, made, errors = engine.stats(), time.perf_counter(), 0.0, 0, set()
    for index in range(requests):
        prompt = [(index + 7919 * position) % engine.info.vocab_size for position in range(tokens_in)]
        engine.add(Request(index, prompt, tokens_out, sampling))
    while engine.busy:
        for output in engine.step():
            if not ttft:
                ttft = time.perf_counter() - began
            made += len(output.tokens)
            if output.error:
                errors.add(output.error)
    seconds, after = time.perf_counter() - began, engine.stats()
    figures = {
        "tokens_per_s": made / seconds,
        "ttft_ms": 1000 * ttft,
        "device_busy": (after.step_seconds - before.step_seconds) / seconds,
        "drafts": after.draft_tokens - before.draft_tokens,
    }
    return Finding(subject, "ok" if made == requests * tokens_out else "FAILED", figures, " ".join(errors))
