"""Asynchronous copies between host and device, and helpers for timing them and for torch's threads."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def staged(values: np.ndarray, device: torch.device) -> Tensor:
    """Returns `values` as a host tensor, pinned for a GPU. torch reuses pinned memory only after its copies end."""
    host = torch.from_numpy(values)
    if device.type != "cuda":
        return host
    # `pin_memory()` would copy with a thread for each core, and those threads would then spin beside the engine's loop.
    pinned = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True)
    np.copyto(pinned.numpy(), values)
    return pinned


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """Starts a copy to the host. The result is valid only after waiting for a `Stopwatch` that was stopped later."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor


@contextmanager
def one_thread() -> Iterator[int]:
    """Limits torch's CPU operations to one thread. Yields the previous thread count, and restores it afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def unthreaded(device: torch.device) -> AbstractContextManager[object]:
    """Keeps torch to one thread on a CPU, since its threads would spin on the cores that the CPU kernels need."""
    return one_thread() if device.type == "cpu" else nullcontext()


class Stopwatch:
    """Times the work that is queued between its construction and `stop`, on the device's own clock."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._times: list[float] = []
        self._mark(0)

    def stop(self) -> None:
        self._mark(1)

    def wait(self) -> float:
        """Blocks until the timed work is done, and returns its seconds."""
        if not self._events:
            return self._times[1] - self._times[0]
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1000

    def _mark(self, index: int) -> None:
        if self._events:
            self._events[index].record()
        else:
            self._times.append(time.perf_counter())


class Download:
    """An asynchronous host copy of a tensor, as it is at this point in the device's queue."""

    def __init__(self, tensor: Tensor) -> None:
        self._copied = Stopwatch(tensor.device)
        self._host = to_host(tensor)
        self._copied.stop()

    @cached_property
    def values(self) -> list[int]:
        """Waits for the copy, but not for the work that was queued after it."""
        self._copied.wait()
        return self._host.tolist()
