"""Work that is too slow for the event loop. It waits only for work of about its own size, and seldom for larger."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from queue import PriorityQueue
from typing import Any, TypeVar

from pagemill.server.images.hosts import NO_HOST, WrongThread, reserve_thread

T = TypeVar("T")

BYTES_A_SECOND = 2**12  # work is passed by smaller work for a second for each so many bytes, and so never for ever


class _Lane:
    def __init__(self, threads: int, host: str | None = None) -> None:
        self._pool = ThreadPoolExecutor(threads, "work", reserve_thread, (host,))
        self._queue: PriorityQueue[tuple[float, int, Future[Any]]] = PriorityQueue()
        self._work: dict[Future[Any], Callable[[], Any]] = {}
        self._arrivals = itertools.count()

    def submit(self, size: int, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work[future] = work
        future.add_done_callback(self._work.pop)  # a client that leaves must not leave its body in the queue
        self._queue.put((time.monotonic() + size / BYTES_A_SECOND, next(self._arrivals), future))
        self._pool.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        *_, future = self._queue.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._work[future]())
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:  # a panic in a Rust library, which handlers of Exception would let through
                future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
        del future  # an error's traceback holds this frame, and the cycle would keep the body until a collection


# By the most bytes that a piece of work reads or writes. Few run at once where each takes much memory.
_LANES = {2**17: _Lane(8), 2**20: _Lane(2), 2**22: _Lane(2), math.inf: _Lane(1)}


@cache
def _image_lane(host: str) -> _Lane:
    """Images have threads of their own, since a few bytes may name a slow host, or unpack to millions of pixels."""
    return _Lane(8, host)


async def in_thread(size: int, work: Callable[[], T], images: bool = False) -> T:
    """Cancelling drops work that has not begun. Work with `images` starts again when it first needs a download."""
    lane = _image_lane(NO_HOST) if images else next(lane for most, lane in _LANES.items() if size <= most)
    while True:
        try:
            return await asyncio.wrap_future(lane.submit(size, work))
        except WrongThread as move:
            lane = _image_lane(str(move))
