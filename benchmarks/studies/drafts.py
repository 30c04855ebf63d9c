"""Times decode steps with drafts against plain ones, on dummy weights with which drafts are almost never accepted.

Only MODEL's config is read. The block drafter has the 4B's published shape, at MODEL's width. The engines take their
steps in turn, so that noise affects both alike, and prefill is not timed.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.studies.common import run_study
from pagemill.engine.check.shapes import drafter_for, write_config
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.engine import Engine
from pagemill.engine.ipc.messages import Request, Sampling
from pagemill.engine.options import EngineOptions
from pagemill.scheduler.scheduler import Scheduler

PROMPT_TOKENS, ROUNDS, POOL_BYTES = 16, 12, 2**31
# The drafter's sliding layers keep a whole window for each sequence. A short context makes room for 32 of those.
MAX_LENGTH = 512
# Each run of `useless` has these numbers of streams and of steps.
RUNS = ((1, 300), (32, 60))


@contextmanager
def engines(model: str) -> Iterator[tuple[Engine, Engine]]:
    """Yields an engine with `--speculation off`, and one with `auto` and a block drafter."""
    folder = str(hub.fetch(model, weights=False))
    options = EngineOptions(
        folder,
        load_format="dummy",
        language_model_only=True,
        max_num_seqs=32,
        max_model_len=MAX_LENGTH,
        kv_cache_memory_bytes=POOL_BYTES,
    )
    with tempfile.TemporaryDirectory() as drafter:
        write_config(drafter, drafter_for(read_config(folder), "dflash"))
        with (
            closing(Engine(replace(options, speculation="off"))) as plain,
            closing(Engine(replace(options, draft_model=drafter, num_speculative_tokens=15))) as drafting,
        ):
            yield plain, drafting


def step_seconds(pair: tuple[Engine, Engine], streams: int, steps: int) -> list[tuple[float, float]]:
    """Returns both engines' times for each of `steps` decode steps."""
    for engine in pair:
        for stream in range(streams):
            # The model samples among its own 40 best tokens, so the text does not repeat, and no source can guess it.
            sampling = Sampling(temperature=1.5, top_k=40, seed=stream)
            prompt = list(range(stream, stream + PROMPT_TOKENS))
            engine.add(Request(stream, prompt, MAX_LENGTH - PROMPT_TOKENS, sampling))
        while len(engine.scheduler.running.decoding) < streams:
            if any(output.finish for output in engine.step()):
                raise BenchError(f"The pool cannot hold {streams} streams of this model at once. Use a smaller model.")

    def timed(engine: Engine) -> float:
        began = time.perf_counter()
        engine.step()
        return time.perf_counter() - began

    times = [(timed(pair[0]), timed(pair[1])) for _ in range(steps)]
    for engine in pair:
        engine.abort(range(streams))
        while engine.busy:
            engine.step()
    return times


def rounds(model: str) -> None:
    """Times one stream's round of 3, 7 and 15 drafts from each drafter."""
    with engines(model) as pair:
        limits = pair[1].executor.limits
        for source in limits.draft_sources[:-1]:
            for count in (3, 7, 15):
                fixed = replace(limits, draft_sources=(source._replace(max_drafts=count),), adaptive_drafts=False)
                pair[1].scheduler = Scheduler(fixed)
                plain, drafting = (1000 * median(each) for each in zip(*step_seconds(pair, 1, ROUNDS)))
                print(f"{source.name}, {count} drafts: {drafting:.1f} ms, {drafting / plain:.2f} times {plain:.1f} ms")


def useless(model: str) -> None:
    """Compares `auto` with `off`. Each run has new engines, so it includes learning that drafts are useless."""
    for streams, steps in RUNS:
        with engines(model) as pair:
            plain, drafting = map(sum, zip(*step_seconds(pair, streams, steps)))
            stats = pair[1].stats()
        accepted = f"{stats.accepted_tokens} of {stats.draft_tokens} drafts accepted"
        print(f"{streams} streams: {plain / drafting:.3f} of the speed of off, at {plain / steps:.3f} s; {accepted}")


if __name__ == "__main__":
    run_study(__doc__, rounds, useless)
