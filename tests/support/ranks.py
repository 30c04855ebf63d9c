"""Ranks as threads of this process: the real loader, model and runner, without the seconds that a process takes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.layers import ShardedGroup
from pagemill.engine.model import load_model
from pagemill.engine.models.shard import Shard
from pagemill.kernels.reference import ReferenceKernels


class Threaded(ShardedGroup):
    def __init__(self, shard, values, barrier):
        super().__init__(shard)
        self._values, self._barrier = values, barrier

    def each(self, value):
        self._values[self.shard.rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values

    def all_reduce(self, x):
        return sum(self.each(x))

    def all_gather(self, x):
        return torch.cat(self.each(x), 1)

    def broadcast(self, x):
        return x.copy_(self.each(x.clone())[0])


def on_ranks(size, work):
    """Runs `work` on every rank, and returns their results."""
    values, barrier = [None] * size, threading.Barrier(size)

    def run(rank):
        try:
            return work(Threaded(Shard(rank, size), values, barrier))
        except threading.BrokenBarrierError:
            # Another rank failed first, and reports the cause.
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def runner_on_rank(options, ranks, kernels=ReferenceKernels):
    """Returns one rank's runner and its LoRA slots."""
    config, kernels = read_config(options.folder), kernels()
    model = load_model(options, config, kernels, torch.float32, torch.device("cpu"), shard=ranks.shard)
    drafts = model.drafts
    layout = sizing.choose_layout(model.config, options, 4, drafts, sizing.CPU, 2**25)
    limits = sizing.scheduler_config(config, options, layout, drafts, sizing.CPU, 2**25)
    runner = model.with_group(ranks).runner(
        kernels, memory.make_pool(layout, limits.blocks, torch.float32, torch.device("cpu")), limits, 640
    )
    return runner, model.lora_slots
