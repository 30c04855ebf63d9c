"""Ranks as threads of this process: the real loader, model and runner, without the seconds that a process takes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from pagemill.engine.distributed.layers import ShardedGroup
from pagemill.engine.models.shard import Shard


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
