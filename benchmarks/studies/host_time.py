"""Measures the engine's host time for a step of 256 streams, with launches stubbed out, to compare with an H100.

Only MODEL's config is read. The driver's time for launches outside a CUDA graph is not counted.
"""

import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagemill.benchmarks.studies.common import study_parser
from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.executor import TensorParallelExecutor
from pagemill.engine.distributed.group import Group
from pagemill.engine.distributed.workers import Workers
from pagemill.engine.engine import Engine
from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import EngineInfo, Request, Sampling
from pagemill.engine.model import load_model
from pagemill.engine.options import EngineOptions
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.weights import Matrix

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 256, 256, 128
H100_POOL = 60 * sizing.GIB


class NoDevice(TritonKernels):
    """Prepares every Triton launch, but skips cuBLAS's GEMMs and always samples token 1."""

    def linear(self, x: Tensor, matrix: Matrix, **fused: Any) -> Tensor:
        return torch.empty((len(x), matrix.outputs), dtype=x.dtype, device="meta")

    def sample(self, logits: Tensor, logits_indices: Tensor, *others: Any) -> Tensor:
        return super().sample(logits, logits_indices, *others).fill_(1)


def discard_messages(group: Group) -> None:
    while True:
        group.links[0].recv()


def make_engine(folder: str, workers: Workers | None = None) -> Engine:
    """Builds an engine without a device. With `workers`, it is rank 0 and sends them every step."""
    options = EngineOptions(folder, load_format="dummy", speculation="off", max_num_seqs=STREAMS)
    config, meta = read_config(folder), torch.device("meta")
    kernels = NoDevice(meta)
    model = load_model(options, config, kernels, torch.bfloat16, meta)
    drafts = model.drafts
    layout = sizing.choose_layout(config, options, 2, drafts, sizing.LARGE_GPU, H100_POOL)
    limits = sizing.scheduler_config(config, options, layout, drafts, sizing.LARGE_GPU, H100_POOL)
    # With this limit, every step fits a CUDA graph.
    limits = replace(limits, max_step_tokens=1024, target_step_seconds=1.0)
    runner = model.runner(
        kernels, memory.make_pool(layout, 1, torch.bfloat16, torch.device("cpu")), limits, config.vocab_size
    )
    hidden = torch.empty((limits.max_step_tokens, config.hidden_size), dtype=torch.bfloat16, device=meta)
    runner.capture_graphs(lambda work: lambda: hidden)
    info = EngineInfo("cpu", "", "", "", "off", config.vocab_size, 0, 1, 0, 64, 0, limits.max_length, STREAMS, 0, 0.0)
    executor = Executor(runner, limits, info)
    if workers:
        workers.send((discard_messages, ()))
        executor = TensorParallelExecutor(executor, workers)
    engine = Engine(options, executor)
    engine.overlaps = True
    return engine


def measure(
    engine: Engine, output_tokens: list[int], steps: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Returns the median host time of a step, in seconds. A request that ends is replaced at once."""
    generator, live, last_id, seconds = random.Random(0), set(), 0, list[float]()

    def make(count: int) -> Request:
        nonlocal last_id
        last_id += 1
        live.add(last_id)
        prompt = generator.choices(range(1000), k=PROMPT_TOKENS)
        return Request(last_id, prompt, count, Sampling(temperature=0.7, top_k=20, top_p=0.8))

    arriving = [make(count) for count in output_tokens]
    while len(seconds) < STREAMS + steps:
        began = clock()
        for request in arriving:
            engine.add(request)
        outputs, _ = engine.step(), engine.stats()
        seconds.append(clock() - began)
        arriving = [make(OUTPUT_TOKENS) for output in outputs if output.finish]
    engine.abort(live)
    while engine.busy:
        engine.step()
    return statistics.median(seconds[STREAMS:])


def main() -> None:
    parser = study_parser(__doc__)
    folder = str(hub.fetch(parser.parse_args().model, weights=False))
    torch.set_num_threads(1)
    with intercepted(lambda launch: None):
        engine = make_engine(folder)
        # The engine process freezes the garbage collector in the same way.
        gc.freeze()
        for name, lengths in (("decode", [1000] * STREAMS), ("mixed", [1 + i // 2 for i in range(STREAMS)])):
            print(f"{name}: {1000 * measure(engine, lengths, 200):.2f} ms")
        gc.unfreeze()


if __name__ == "__main__":
    main()
