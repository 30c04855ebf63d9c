"""CUDA graphs by bucket: which steps have one, and how it is captured."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from pagemill.engine.runner.upload import Shape
from pagemill.kernels.layout import Capacity

Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]  # gives a function that replays the work's launches, and returns the same tensor

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
MIXED_SIZES = (
    32,
    64,
    128,
    *range(192, 512, 64),
    *range(512, 2048, 128),
    *range(2048, 4096, 256),
    *range(4096, 8193, 512),
)


class Buckets:
    """Rows are ragged and may be empty, so a bucket is only a number of tokens, with or without prefill rows."""

    def __init__(self, limits: Capacity, graph_tokens: int = 0) -> None:
        """Steps with prefill rows have graphs past the last of `SIZES` if `graph_tokens` asks for them."""
        self._limits = limits
        self._decode = _covering(SIZES, min(limits.slots * (1 + limits.max_drafts), limits.max_step_tokens))
        self._mixed = _covering(MIXED_SIZES, min(max(graph_tokens, SIZES[-1]), limits.max_step_tokens))
        self.most_tokens = max(self._decode[-1], self._mixed[-1])

    def shapes(self) -> list[Shape]:
        """The largest first, so that the others find room in the memory that it leaves."""
        shapes = [self._shape(size, False) for size in self._decode] + [self._shape(size, True) for size in self._mixed]
        return sorted(shapes, reverse=True)

    def shape_for(self, exact: Shape) -> Shape | None:
        sizes = self._mixed if exact.prefill_rows else self._decode
        if exact.tokens > sizes[-1]:
            return None
        return self._shape(sizes[bisect_left(sizes, exact.tokens)], exact.prefill_rows > 0)

    def draft_rows(self, rows: int) -> int | None:
        """Returns the rows of the drafter's graph for `rows` decode rows, or None if no graph has so many.

        It is never more than the decode rows of a bucket that holds `rows` of them.
        """
        if rows > SIZES[-1]:
            return None
        return min(SIZES[bisect_left(SIZES, rows)], self._limits.slots)

    def all_draft_rows(self) -> list[int]:
        return [min(size, self._limits.slots) for size in reversed(_covering(SIZES, self._limits.slots))]

    def _shape(self, tokens: int, mixed: bool) -> Shape:
        return Shape(
            tokens, min(tokens, self._limits.slots), min(tokens, self._limits.max_prefill_rows) if mixed else 0
        )


def _covering(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    return sizes[: bisect_left(sizes, most) + 1]


def capture_on(device: torch.device) -> Capture:
    """Only a GPU has graphs. Elsewhere the work is done anew each time."""
    return CudaCapture() if device.type == "cuda" else lambda work: work


def capture_briefly(device: torch.device, work: Work) -> Work:
    """Captures a graph for a timing or a test. It must not be replayed after a later one has been freed."""
    return CudaCapture(_spare_stream(device))(work) if device.type == "cuda" else work


@cache
def _spare_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out 32 streams in turn, so a new one for each graph would come round to the runner's stream."""
    return torch.cuda.Stream(device)


class CudaCapture:
    """All graphs share one memory pool, so a graph's result has to be used before another graph is replayed.

    Graphs of one stream must also die together: freeing one frees the stream's cuBLAS workspace, which all of them use.
    """

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream() if stream is None else stream
        self._stream_is_ready = False

    def __call__(self, work: Work) -> Work:
        """After the first work, each must launch only kernels that have run before."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # restores the caller's stream even if the capture fails
            if not self._stream_is_ready:
                work()  # compiling a kernel and setting cuBLAS up for this stream are not allowed in a capture
                self._stream_is_ready = True
            try:
                with torch.cuda.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"):
                    result = work()
            except RuntimeError as error:  # ending a spoilt capture fails too, and blames only "a previous error"
                # Before 2.13, torch then leaves its allocator in capture mode, in which it frees no cached memory.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory)
                raise error.__context__ if isinstance(error.__context__, RuntimeError) else error from None
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
