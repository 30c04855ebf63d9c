"""Chooses the CUDA graph bucket for a step, and captures graphs."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from pagemill.engine.runner.upload import Shape
from pagemill.kernels.layout import Capacity

Work = Callable[[], Tensor]
# A capture returns a function that replays the work's launches, and returns the same output tensor each time.
Capture = Callable[[Work], Work]

# These are the buckets' token counts for decode-only steps.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# Steps with prefill rows have coarser buckets, which reach further.
MIXED_SIZES: tuple[int, ...] = (32, 64, *range(128, 512, 64), *range(512, 2048, 128))
MIXED_SIZES += (*range(2048, 4096, 256), *range(4096, 8193, 512))


class Buckets:
    """Rows are ragged and may be empty, so a bucket is only a number of tokens, with or without prefill rows."""

    def __init__(self, limits: Capacity, graph_tokens: int = 0) -> None:
        """`graph_tokens` extends the buckets for steps with prefill rows beyond the last of `SIZES`."""
        self._limits = limits
        self._decode = _covering(SIZES, min(limits.slots * (1 + limits.max_drafts), limits.max_step_tokens))
        self._mixed = _covering(MIXED_SIZES, min(max(graph_tokens, SIZES[-1]), limits.max_step_tokens))
        self._one_each = tuple(min(size, limits.slots) for size in _covering(SIZES, limits.slots))
        self.most_tokens = max(self._decode[-1], self._mixed[-1])

    def shapes(self) -> list[Shape]:
        """Returns every bucket's shape, largest first, so that later captures reuse the first one's memory."""
        shapes = [self._shape(size, False) for size in self._decode] + [self._shape(size, True) for size in self._mixed]
        return sorted(shapes, reverse=True)

    def shape_for(self, exact: Shape) -> Shape | None:
        return self._smallest(self._mixed if exact.prefill_rows else self._decode, exact)

    def draft_shapes(self, whole_block: bool) -> list[Shape]:
        """Returns the shapes of a drafter's graphs, largest first.

        A block drafter runs on the decode rows' tokens, and any other drafter on one token for each row.
        """
        return [self._shape(size, False) for size in reversed(self._decode if whole_block else self._one_each)]

    def draft_shape_for(self, exact: Shape, whole_block: bool) -> Shape | None:
        """The result never has more rows than the bucket of a step that includes these rows has decode rows."""
        return self._smallest(self._decode if whole_block else self._one_each, exact)

    def _smallest(self, sizes: tuple[int, ...], exact: Shape) -> Shape | None:
        if exact.tokens > sizes[-1]:
            return None
        return self._shape(sizes[bisect_left(sizes, exact.tokens)], exact.prefill_rows > 0)

    def _shape(self, tokens: int, mixed: bool) -> Shape:
        prefill_rows = min(tokens, self._limits.max_prefill_rows) if mixed else 0
        return Shape(tokens, min(tokens, self._limits.slots), prefill_rows)


def _covering(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    return sizes[: bisect_left(sizes, most) + 1]


def capture_on(device: torch.device) -> Capture:
    """Returns the function that captures graphs on this device.

    Only a GPU has graphs. On other devices, a replay simply runs the work again.
    """
    return CudaCapture() if device.type == "cuda" else lambda work: work


def capture_briefly(device: torch.device, work: Work) -> Work:
    """Captures a graph for a timing or a test. It must not be replayed after a later such graph has been freed."""
    return CudaCapture(_spare_stream(device))(work) if device.type == "cuda" else work


@cache
def _spare_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the one stream on which timings and tests capture their graphs.

    torch cycles through 32 streams, so taking a new one for each graph would eventually return the runner's.
    """
    return torch.cuda.Stream(device)


class CudaCapture:
    """All graphs share one memory pool, so a graph's result must be used before another graph is replayed.

    Graphs of one stream must also be freed together, since freeing one frees the cuBLAS workspace that all of them use.
    """

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream() if stream is None else stream
        self._stream_is_ready = False

    def __call__(self, work: Work) -> Work:
        """Captures `work`, and returns a function that replays it.

        Only the first `work` gets a warm-up run. Later ones must launch only kernels that have already run.
        """
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # The context manager restores the caller's stream even if the capture fails.
        with torch.cuda.stream(self._stream):
            if not self._stream_is_ready:
                # Kernel compilation and cuBLAS's setup for this stream are not allowed during a capture.
                work()
                self._stream_is_ready = True
            try:
                with torch.cuda.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"):
                    result = work()
            except RuntimeError as error:
                # Before 2.13, torch leaves its allocator in capture mode here, in which it frees no cached memory.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory)
                # Ending a failed capture raises a second error, which only says "a previous error". Report the first.
                raise error.__context__ if isinstance(error.__context__, RuntimeError) else error from None
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
