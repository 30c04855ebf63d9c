"""Load patterns: Poisson arrivals, fixed concurrency, all at once, and long-running background streams."""

import asyncio
import itertools
import random
import resource
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from pagemill.benchmarks.client import Call, Client, Record
from pagemill.benchmarks.errors import BenchError

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    # The records are in the same order as the requests.
    records: list[Record]
    # This is the CPU time of the load generator itself.
    cpu_seconds: float = 0.0


def run(url: str, calls: Sequence[Call], *, rate: float | None = None, concurrency: int | None = None) -> Run:
    """The synchronous form of `drive`."""
    return with_client(url, lambda client: drive(client, calls, rate=rate, concurrency=concurrency))


def with_client(url: str, scenario: Callable[[Client], Awaitable[T]]) -> T:
    """Runs an asynchronous scenario with a client for `url`, in a new event loop."""

    async def connected() -> T:
        async with Client(url) as client:
            return await scenario(client)

    return asyncio.run(connected())


async def drive(
    client: Client,
    calls: Sequence[Call],
    *,
    rate: float | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    on_end: Callable[[], object] = lambda: None,
) -> Run:
    """Sends every request. With neither `rate` nor `concurrency`, all are sent at once (offline throughput)."""
    allow_connections(len(calls))
    records: dict[int, Record] = {}

    async def send(index: int, due: float | None = None) -> None:
        records[index] = await client.send(calls[index], due)
        on_end()

    async def user() -> None:
        for index in unsent:
            await send(index)

    unsent = iter(range(len(calls)))
    cpu, start = time.process_time(), client.now()
    async with asyncio.TaskGroup() as tasks:
        if concurrency:
            for _ in range(min(concurrency, len(calls))):
                tasks.create_task(user())
        else:
            # The loop is open: arrival times are fixed beforehand, so a slow server cannot slow them down.
            for index, offset in enumerate(arrivals(len(calls), rate, seed)):
                await asyncio.sleep(start + offset - client.now())
                tasks.create_task(send(index, start + offset))
    return Run([records[index] for index in range(len(calls))], time.process_time() - cpu)


class Streams:
    """Long requests that keep decoding in the background. An `async with` block starts once all have a token."""

    def __init__(self, client: Client, calls: list[Call]) -> None:
        # A stream's record is added, under its `id`, when its first chunk arrives.
        self.records: dict[int, Record] = {}
        self.tasks = [asyncio.create_task(client.send(call, on_chunk=self._note)) for call in calls]

    async def __aenter__(self) -> Self:
        await self.advance(1)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)

    def _note(self, record: Record) -> None:
        self.records[id(record)] = record

    async def advance(self, chunks: int) -> None:
        """Waits until every stream has received `chunks` more chunks."""
        had = {key: len(record.chunks) for key, record in self.records.items()}
        while len(self.records) < len(self.tasks) or any(
            len(record.chunks) < had.get(key, 0) + chunks for key, record in self.records.items()
        ):
            ended, _ = await asyncio.wait(self.tasks, timeout=0.02, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                raise BenchError(f"A live stream ended too soon: {task.result().error or 'the context was full'}")

    def since(self, start: float) -> Run:
        """Returns the streams' records as if they had begun at `start` and ended now."""
        records = []
        for record in self.records.values():
            if chunks := [chunk for chunk in record.chunks if chunk[0] > start]:
                records.append(replace(record, due=start, sent=start, ended=chunks[-1][0], chunks=chunks))
        return Run(records)


def arrivals(count: int, rate: float | None, seed: int) -> list[float]:
    """Returns Poisson arrival times from 0, scaled so that even a short run has exactly the mean `rate`."""
    if rate is None or count < 2:
        return [0.0] * count
    draw = random.Random(seed)
    times = list(itertools.accumulate((draw.expovariate(1) for _ in range(count - 1)), initial=0.0))
    return [at * (count - 1) / (rate * times[-1]) for at in times]


def allow_connections(count: int) -> None:
    """Raises the open-file limit. The usual 256 or 1,024 would fail requests that the server could take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 256 if hard == resource.RLIM_INFINITY else min(count + 256, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
