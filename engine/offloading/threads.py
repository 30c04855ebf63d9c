"""Background threads that read and write the pool's blocks, outside the steps' stream."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


class CopyThreads:
    """A thread pool that copies blocks. `read` and `write` may be called only within `submit_after_steps`.

    On a GPU, each thread has its own stream and one block of pinned memory. Each copy is synchronous for its own
    thread, so nothing is in flight once the work has returned, and a step's upload queues behind one block for each
    thread at most.
    """

    def __init__(self, pool: Tensor, threads: int) -> None:
        self._blocks, self._on_gpu = pool.view(torch.uint8), pool.is_cuda
        self._per_thread = threading.local()
        # Each thread claims a stream and a buffer. They are made now, because pinning memory would stall the steps.
        self._unclaimed = [self._stream_and_buffer() for _ in range(threads)] if self._on_gpu else []
        self._threads = ThreadPoolExecutor(threads, "offloading")

    def submit(self, work: Callable[[], T]) -> Future[T]:
        return self._threads.submit(work)

    def submit_after_steps(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` once the device has finished everything that the calling thread has launched so far."""
        if not self._on_gpu:
            return self.submit(work)
        launched = torch.cuda.Event(blocking=True)  # A thread that waits for this event sleeps, and does not spin.
        launched.record()

        def when_ready() -> T:
            if not hasattr(self._per_thread, "buffer"):
                stream, self._per_thread.buffer = self._unclaimed.pop()
                # CUDA's current device and stream belong to the thread.
                torch.cuda.set_device(self._blocks.device)
                torch.cuda.set_stream(stream)
            launched.synchronize()
            # The pool is an inference tensor if the program that made the engine is in that mode.
            with torch.inference_mode():
                return work()

        return self.submit(when_ready)

    def read(self, blocks: list[int]) -> Iterator[np.ndarray]:
        """Yields each block's bytes, which are valid until the next are asked for."""
        for block in blocks:
            if self._on_gpu:
                yield self._per_thread.buffer.copy_(self._blocks[block]).numpy()
            else:
                yield self._blocks[block].numpy()

    def write(self, blocks: list[int], contents: Iterable[np.ndarray]) -> None:
        # `strict` runs a tier's generator to its end, where it raises `Miss` if what it yielded was not valid.
        for block, content in zip(blocks, contents, strict=True):
            if self._on_gpu:
                np.copyto(self._per_thread.buffer.numpy(), content)
                self._blocks[block].copy_(self._per_thread.buffer)
            else:
                np.copyto(self._blocks[block].numpy(), content)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _stream_and_buffer(self) -> tuple[torch.cuda.Stream, Tensor]:
        buffer = torch.empty(self._blocks.shape[1], dtype=torch.uint8, device="cpu", pin_memory=True)
        return torch.cuda.Stream(self._blocks.device), buffer
