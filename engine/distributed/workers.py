"""Rank 0's handle on the worker processes. It starts them, sends them messages, and ends all if one is lost."""

import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from pagemill.engine.distributed.group import Group
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.process import PYTHON_MODULE, ChildProcess, cause_of
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.tp_group import T

COMMAND = [*PYTHON_MODULE, "pagemill.engine.distributed.worker"]
# After a worker's connection breaks, rank 0 waits this long for it to exit, in order to report the cause.
EXIT_SECONDS = 2.0
OnLost = Callable[[str], object]


class RankLost(StartupError):
    """A rank has died, at startup or later. As with a failed start, the message is one line with the cause."""


class Workers:
    """`on_lost` is called from another thread, since the caller's may be stuck in a collective that never ends."""

    def __init__(self, size: int, device_type: str, deterministic: bool = False, on_lost: OnLost | None = None) -> None:
        check_machine(size, device_type)
        self._on_lost, self._owner = on_lost or (lambda cause: self._abort()), os.getpid()
        # These hold the graphs that contain collectives. NCCL cannot shut down until they are freed.
        self.graphs: list[dict[Any, Any]] = []
        self._sending, self._ending, self._ended = threading.Lock(), threading.Lock(), threading.Event()
        self._cause: str | None = None
        self._store = dist.FileStore(path := _nameless_file())
        self._processes: list[ChildProcess] = []
        try:
            links = [self._spawn(rank) for rank in range(1, size)]
            self.group = Group(Shard(0, size), links, device_type, deterministic)
            with self.watched():
                for rank, link in enumerate(links, 1):
                    link.send((path, Shard(rank, size), device_type, deterministic))
                self.group.connect(self._store)
        except BaseException:
            self.close()
            raise

    def run(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work(group, *args)` on every rank, and returns rank 0's result."""
        with self.watched():
            self.send((work, args))
            return work(self.group, *args)

    def send(self, message: object, rank: int | None = None) -> None:
        """Sends to one worker, or to all if `rank` is None. Any thread may call this."""
        data = pickle.dumps(message)
        with self._sending:
            for link in self.group.links if rank is None else [self.group.links[rank - 1]]:
                link.send_bytes(data)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Wraps work that all ranks do together. If rank 0 fails partway, they are out of sync, so all are ended."""
        self.check()
        try:
            yield
        except BaseException as error:
            if isinstance(error, OSError | EOFError | RuntimeError) and self._ended.wait(EXIT_SECONDS):
                raise RankLost(self._cause) from None
            self._end(f"The ranks were ended, since a {type(error).__name__} left them out of step.")
            raise

    def check(self) -> None:
        if self._cause:
            raise RankLost(self._cause)

    def close(self) -> None:
        # A fork of the program that uses `LLM` must not end its parent's workers.
        if os.getpid() != self._owner:
            return
        self._end("The ranks have been closed.")
        if dist.is_initialized():
            # A normal shutdown would wait for the other ranks.
            self._abort()
            dist.destroy_process_group()

    def _abort(self) -> None:
        """Ends NCCL's kernels, which may be waiting for another rank."""
        for graphs in self.graphs:
            graphs.clear()
        if group := dist.group.WORLD:
            group.abort()

    def _spawn(self, rank: int) -> Connection:
        """Starts a worker from a thread that outlives it, because a worker is killed when its parent thread exits."""
        spawned = Future[ChildProcess]()

        def attend() -> None:
            try:
                process = ChildProcess(COMMAND)
            except OSError as error:
                return spawned.set_exception(error)
            spawned.set_result(process)
            status, key = process.child.wait(), f"failure of rank {rank}"
            cause = self._store.get(key).decode() if self._store.check([key]) else cause_of(status, f"Rank {rank}")
            if self._end(cause):
                self._on_lost(cause)

        threading.Thread(target=attend, daemon=True).start()
        self._processes.append(spawned.result())
        return Connection(self._processes[-1].channel.detach())

    def _end(self, cause: str) -> bool:
        """Kills the workers. Returns False if they had already been ended for another cause."""
        with self._ending:
            if self._cause:
                return False
            self._cause = cause
            self._ended.set()
            for process in self._processes:
                process.child.kill()
            for process in self._processes:
                process.close()
            return True


def check_machine(size: int, device_type: str) -> None:
    flag = f"--tensor-parallel-size {size}"
    if sys.platform != "linux":
        raise StartupError(f"{flag} needs Linux.")
    if device_type == "cuda" and (count := torch.cuda.device_count()) < size:
        raise StartupError(
            f"{flag} needs {size} GPUs, and torch sees {count}. Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    if dist.is_initialized():
        raise StartupError(f"{flag} needs torch.distributed's default group, which is in use. Close the other LLM.")


def _nameless_file() -> str:
    """Returns a private path to an unlinked file. The file is never closed, since a store may still be using it."""
    descriptor, name = tempfile.mkstemp()
    os.unlink(name)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
