"""Measures the engine's host time for a step of 256 streams, with launches stubbed out, to compare with an H100.

Only MODEL's config is read. The driver's time for launches outside a CUDA graph is not counted, nor is NCCL's for
the two collectives that a step runs outside its graph. With two ranks, every message is really sent to a worker.
"""

import gc
import random
import statistics
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagemill.benchmarks.studies.common import discard_messages, study_parser
from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.executor import TensorParallelExecutor
from pagemill.engine.distributed.workers import Workers
from pagemill.engine.engine import Engine
from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import EngineInfo, Request, Sampling
from pagemill.engine.model import load_model
from pagemill.engine.options import EngineOptions
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.weights import Matrix

STREAMS, PROMPT_TOKENS, STEPS = 256, 256, 200
H100_POOL = 60 * sizing.GIB


class NoDevice(TritonKernels):
    """Prepares every Triton launch, but skips cuBLAS's GEMMs and always samples token 1."""

    def linear(self, x: Tensor, matrix: Matrix, **fused: Any) -> Tensor:
        return torch.empty((len(x), matrix.outputs), dtype=x.dtype, device="meta")

    def sample(self, logits: Tensor, logits_indices: Tensor, *others: Any) -> Tensor:
        return super().sample(logits, logits_indices, *others).fill_(1)


def make_engine(folder: str, workers: Workers | None) -> Engine:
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


def measure(engine: Engine) -> str:
    """Reports the median time of a decode step. Wall time includes the workers' on a machine with few cores."""
    draw, sampling, times = random.Random(0), Sampling(temperature=0.7, top_k=20, top_p=0.8), []
    for index in range(STREAMS):
        engine.add(Request(index, draw.choices(range(1000), k=PROMPT_TOKENS), 1000, sampling))
    # The engine process freezes the garbage collector in the same way.
    gc.freeze()
    for _ in range(STREAMS + STEPS):
        wall, thread = time.perf_counter(), time.thread_time()
        engine.step(), engine.stats()
        times.append((time.perf_counter() - wall, time.thread_time() - thread))
    gc.unfreeze()
    # The earlier steps include the prefills.
    wall, thread = map(statistics.median, zip(*times[-STEPS:]))
    return f"{1000 * wall:.2f} ms of wall time, {1000 * thread:.2f} ms of thread time"


def main() -> None:
    folder = str(hub.fetch(study_parser(__doc__).parse_args().model, weights=False))
    torch.set_num_threads(1)
    for ranks in (1, 2):
        workers = Workers(ranks, "cpu") if ranks > 1 else None
        with intercepted(lambda launch: None), closing(make_engine(folder, workers)) as engine:
            print(f"-tp {ranks}: {measure(engine)}")


if __name__ == "__main__":
    main()
