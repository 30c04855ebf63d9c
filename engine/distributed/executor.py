"""An executor with a runner on every rank. Rank 0 sends each message to the other ranks before acting on it.

Every rank samples, and then takes rank 0's tokens. So ranks cannot diverge, even with different GPUs and kernels, and a
grammar's masks never leave rank 0.
"""

import gc
import traceback
import weakref
from collections.abc import Callable

import torch

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.group import Group, environment
from pagemill.engine.distributed.lora import Put, ShardedLoraSlots
from pagemill.engine.distributed.offloading import ShardedOffloader, report_to_rank_0
from pagemill.engine.distributed.workers import OnLost, Workers
from pagemill.engine.executor import Executor
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.offloading import Copier
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.inputs import Masks, StepInput
from pagemill.engine.runner.runner import Launched
from pagemill.engine.runner.sampler import Samples
from pagemill.engine.transfer import Stopwatch
from pagemill.kernels.cpu.cores import thread_count

Start = Callable[[EngineOptions, TpGroup], Executor]


def start_ranks(options: EngineOptions, start: Start, device_type: str, on_lost: OnLost | None) -> Executor:
    """Starts the workers, and runs `start` on every rank."""
    config, size = read_config(options.folder, options.hf_overrides), options.tensor_parallel_size
    Shard(0, size).config(config)  # This refuses a size that does not divide the model, before any process starts.
    workers = Workers(size, device_type, options.deterministic, on_lost)
    try:
        with workers.watched():
            workers.send((_serve, (options, start)))
            own = _start(workers.group, options, start)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # The traceback's frames may keep CUDA graphs alive.
        workers.close()
        raise
    if own.lora_slots:
        own.lora_slots = ShardedLoraSlots(own.lora_slots, config, workers)
    if own.offloader:
        own.offloader = ShardedOffloader(own.offloader, workers)
    return TensorParallelExecutor(own, workers)


def _start(group: Group, options: EngineOptions, start: Start) -> Executor:
    if group.device.type == "cuda":
        return start(options, group)
    threads = max(thread_count() // group.shard.size, 1)
    torch.set_num_threads(threads)
    with environment({"OMP_NUM_THREADS": str(threads)}):  # The CPU kernels read this variable.
        return start(options, group)


def _serve(group: Group, options: EngineOptions, start: Start) -> None:
    """Runs a worker's loop, which executes each message from rank 0."""
    executor, launched = _start(group, options, start), list[Launched]()
    if isinstance(executor.offloader, Copier):
        report_to_rank_0(executor.offloader, group)
    gc.freeze()
    while True:
        match group.links[0].recv():
            case StepInput() as step:
                launched = [executor.forward(step)]
            case dict() as masks:
                executor.sample(launched.pop(), masks)
            case Put(slot, factors) if executor.lora_slots:
                executor.lora_slots.put(slot, factors)
            case message if executor.offloader:
                executor.offloader.send(message)


class TensorParallelExecutor(Executor):
    """A row whose mask was late is sampled on rank 0 alone, since its next step carries the token to the others."""

    def __init__(self, own: Executor, workers: Workers) -> None:
        super().__init__(own.runner, own.limits, own.info, own.lora_slots, own.offloader)
        self._workers = workers
        workers.graphs += [own.runner.forward_graphs, own.runner.draft_graphs]
        self._close = weakref.finalize(self, workers.close)

    def forward(self, step: StepInput) -> Launched:
        with self._workers.watched():
            self._workers.send(step)
            return super().forward(step)

    def sample(self, launched: Launched, masks: Masks) -> Samples:
        with self._workers.watched():
            # The workers need only the number of a row's masks, since that decides which drafts are rejected.
            self._workers.send({row: [None] * len(own) for row, own in masks.items()})
            return super().sample(launched, masks)

    def wait(self, stopwatch: Stopwatch) -> float:
        seconds = super().wait(stopwatch)
        self._workers.check()  # A step whose collectives were aborted does end, but its tokens mean nothing.
        return seconds

    def close(self) -> None:
        super().close()
        self._close()
