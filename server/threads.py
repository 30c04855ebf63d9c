"""Thread pools for work that would block the event loop.

Each size class has its own, so small jobs do not wait behind large ones.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from queue import PriorityQueue
from typing import Any, TypeVar

from pagemill.server.attachments.hosts import NO_HOST, WrongThread, reserve_thread

T = TypeVar("T")

# A job is queued as if it had arrived one second later for each this many bytes. Smaller jobs can overtake it, but
# cannot starve it.
BYTES_PER_SECOND = 2**12


class _Lane:
    def __init__(self, threads: int, host: str | None = None) -> None:
        self._pool = ThreadPoolExecutor(threads, "work", reserve_thread, (host,))
        self._queue: PriorityQueue[tuple[float, int, Future[Any]]] = PriorityQueue()
        self._work: dict[Future[Any], Callable[[], Any]] = {}
        self._arrivals = itertools.count()

    def submit(self, size: int, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work[future] = work
        # Cancelling a job frees its closure at once, which may hold a large request body.
        future.add_done_callback(self._work.pop)
        self._queue.put((time.monotonic() + size / BYTES_PER_SECOND, next(self._arrivals), future))
        self._pool.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        *_, future = self._queue.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._work[future]())
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:
                # A panic in a Rust library is a BaseException, which the callers' handlers would not catch.
                future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
        # An error's traceback refers to this frame. That cycle would keep the request body alive until the next GC.
        del future


# The keys are the most bytes that a job reads or writes. Large jobs take much memory, so few of them run at once.
_LANES = {2**17: _Lane(8), 2**20: _Lane(2), 2**22: _Lane(2), math.inf: _Lane(1)}


@cache
def _attachment_lane(host: str) -> _Lane:
    """Returns the thread pool for a host's jobs with attachments.

    Those have their own threads, since a small request can name a slow host or decode to millions of pixels.
    """
    return _Lane(8, host)


async def in_thread(size: int, work: Callable[[], T], attachments: bool = False) -> T:
    """Runs `work` in a thread.

    Cancelling drops a job that has not started. A job with `attachments` restarts in the thread pool of their host
    when it first needs a download.
    """
    lane = next(lane for most, lane in _LANES.items() if size <= most)
    if attachments:
        lane = _attachment_lane(NO_HOST)
    while True:
        try:
            return await asyncio.wrap_future(lane.submit(size, work))
        except WrongThread as move:
            lane = _attachment_lane(str(move))
