"""When requests are sent: at a Poisson rate, a fixed number at a time, or all at once."""

import asyncio
import itertools
import random
import resource
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pagemill.benchmarks.client import Call, Client, Record


@dataclass(frozen=True)
class Run:
    records: list[Record]  # one for each call, in the calls' order
    cpu_seconds: float = 0.0  # what the generator itself used


def run(
    url: str, calls: Sequence[Call], *, rate: float | None = None, concurrency: int | None = None, seed: int = 0
) -> Run:
    """`drive` for a caller with no event loop."""

    async def connected() -> Run:
        async with Client(url) as client:
            return await drive(client, calls, rate=rate, concurrency=concurrency, seed=seed)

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
    """Send every call. With neither `rate` nor `concurrency`, all are due at once."""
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
            # An open loop: the times are fixed beforehand, so a slow server cannot slow the arrivals.
            for index, offset in enumerate(arrivals(len(calls), rate, seed)):
                await asyncio.sleep(start + offset - client.now())
                tasks.create_task(send(index, start + offset))
    return Run([records[index] for index in range(len(calls))], time.process_time() - cpu)


def arrivals(count: int, rate: float | None, seed: int) -> list[float]:
    """Poisson arrivals from time 0, scaled so that even a short run offers exactly `rate`."""
    if rate is None or count < 2:
        return [0.0] * count
    draw = random.Random(seed)
    times = list(itertools.accumulate((draw.expovariate(1) for _ in range(count - 1)), initial=0.0))
    return [at * (count - 1) / (rate * times[-1]) for at in times]


def allow_connections(count: int) -> None:
    """The usual limit of 256 or 1,024 open files would fail requests that the server could take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 256 if hard == resource.RLIM_INFINITY else min(count + 256, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
