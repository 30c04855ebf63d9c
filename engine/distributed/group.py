"""The collectives, through torch.distributed: NCCL between GPUs, and gloo on a CPU.

Each is a synchronous operation in torch's sense. NCCL queues it on the current stream like any kernel, so the host does
not wait, and a CUDA graph can capture it. docs/parallel.md lists the requirements for capture.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch import Tensor

from pagemill.engine.distributed.layers import ShardedGroup
from pagemill.engine.errors import StartupError
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.tp_group import T

# This limits a collective outside a graph. It is long, because at startup one rank may wait while another compiles.
TIMEOUT = timedelta(minutes=10)
FIRST_TIMEOUT = timedelta(seconds=60)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# torch 2.13 renamed this function.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Group(ShardedGroup):
    """On rank 0, `links` has a connection to each worker. On a worker, it has one connection to rank 0."""

    def __init__(self, shard: Shard, links: list[Connection], device_type: str, deterministic: bool) -> None:
        super().__init__(shard)
        self.links = links
        self.device = torch.device("cuda", shard.rank) if device_type == "cuda" else torch.device("cpu")
        # An all-reduce's order of summation depends on the batch size, which changes the result from three ranks up.
        self._in_order = deterministic and shard.size > 2

    def connect(self, store: dist.Store) -> None:
        """Creates the communicator and uses it once, since neither can first happen inside a graph capture."""
        on_gpu, rank, size = self.device.type == "cuda", self.shard.rank, self.shard.size
        if on_gpu:
            torch.cuda.set_device(self.device)
        # This barrier fails if a rank has died. The store's rendezvous would keep waiting for it.
        self.each(None)
        try:
            with environment(LOOPBACK):
                backend, device = ("nccl", self.device) if on_gpu else ("gloo", None)
                dist.init_process_group(backend, None, TIMEOUT, size, rank, store, device_id=device)
                dist.all_reduce(torch.ones(1, device=self.device), async_op=True).wait(FIRST_TIMEOUT)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            message = f"The ranks cannot reach each other ({reason})."
            if on_gpu:
                message += " NCCL_DEBUG=INFO shows why. Try NCCL_P2P_DISABLE=1, and give a container --shm-size 1g."
            raise StartupError(message) from None

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._in_order:
            return reduce(torch.add, self._stacked(x).unbind())
        dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return self._stacked(x).transpose(0, 1).reshape(len(x), self.shard.size * x.shape[1]).contiguous()

    def broadcast(self, x: Tensor) -> Tensor:
        if x.numel():
            dist.broadcast(x, 0)
        return x

    def each(self, value: T) -> list[T]:
        if self.shard.rank:
            self.links[0].send(value)
            return self.links[0].recv()
        values = [value, *(link.recv() for link in self.links)]
        for link in self.links:
            link.send(values)
        return values

    def _stacked(self, x: Tensor) -> Tensor:
        """Gathers every rank's `x` and stacks them: [tokens, columns] -> [ranks, tokens, columns]."""
        out = x.new_empty((self.shard.size * len(x), x.shape[1]))
        _all_gather(out, x)
        return out.unflatten(0, (self.shard.size, len(x)))


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets environment variables and restores them afterwards, since rank 0 may run inside a user's own program."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
