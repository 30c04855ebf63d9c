"""Copies between host and device that never wait for the device, and the clocks and threads round them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def staged(values: np.ndarray, device: torch.device) -> Tensor:
    """In pinned memory for a GPU. torch does not hand such memory out again until the copies from it are done."""
    host = torch.from_numpy(values)
    if device.type != "cuda":
        return host
    # `pin_memory()` would copy a few masks with a thread for each core, and those then spin beside the engine's loop.
    pinned = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True)
    np.copyto(pinned.numpy(), values)
    return pinned


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """Holds its values only once a later `Stopwatch.stop` has been waited for."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor


@contextmanager
def one_thread() -> Iterator[int]:
    """For torch's operations on the host. Gives the number that it had before, and has again afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


class Stopwatch:
    """Times the work that is queued between its making and `stop`, on the device's own clock."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if device.type == "cuda" else 0)]
        self._times: list[float] = []
        self._mark(0)

    def stop(self) -> None:
        self._mark(1)

    def wait(self) -> float:
        """Blocks until that work is done, and gives its seconds."""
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
    """A tensor as it is at this point of the device's queue."""

    def __init__(self, tensor: Tensor) -> None:
        self._copied = Stopwatch(tensor.device)
        self._host = to_host(tensor)
        self._copied.stop()

    @cached_property
    def values(self) -> list[int]:
        """Waits for the copy, but not for the work that was queued after it."""
        self._copied.wait()
        return self._host.tolist()
