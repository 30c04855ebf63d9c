"""What an experiment works with: one warm server at a time, this machine's pace, and a way to measure a run."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from pagemill.benchmarks.client import Call, Client, Record
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.load import Run, drive, run
from pagemill.benchmarks.results import Point
from pagemill.benchmarks.summary import Limits, summarise
from pagemill.benchmarks.wall.settings import Table
from pagemill.benchmarks.workloads import token_calls

COUNTERS = (
    "steps",
    "step_seconds",
    "bytes_moved",
    "preemptions",
    "recomputed_tokens",
    "draft_tokens",
    "accepted_tokens",
)


@dataclass(frozen=True)
class Pace:
    """How fast this machine serves the ordinary request. Rates, sizes and limits are scaled by it."""

    alone: Point
    flood: Point


class Lab:
    def __init__(self, model: str, flags: Sequence[str], workloads: dict[str, Table], say: Callable[[str], None]):
        self.workloads, self.say = workloads, say
        self.pace: Pace
        self.limits = Limits()
        self.info: dict[str, Any] = {}  # the running server's EngineInfo
        self._model, self._common = model, flags
        self._flags: tuple[str, ...] | None = None
        self._stack = ExitStack()

    def use(self, *flags: object) -> None:
        """Have a warm server with these flags. Drafts are off unless asked for, since made-up prompts flatter them."""
        wanted = tuple(map(str, flags))
        if wanted == self._flags:
            return
        self.close()
        self.say(" ".join(["starting a server", *wanted]))
        self._server = self._stack.enter_context(serve(self._model, "--speculation", "off", *self._common, *wanted))
        self.info = self._server.live()["info"]
        self.say("warming it")
        for count in (4, 1):
            calls = token_calls(count, self.workloads["request"]["prompt_tokens"], 8)
            for record in run(self._server.url, calls).records:
                if record.error:
                    raise BenchError(f"A warm-up request failed: {record.error}")
        self._flags = wanted

    def close(self) -> None:
        self._flags = None
        self._stack.close()

    def find_pace(self) -> Pace:
        self.use()
        request = self.workloads["request"]
        alone, flood = self.load(self.ordinary(3), concurrency=1), self.load(self.ordinary(8))
        # A larger flood is a more efficient one, so its size is found by growing it.
        while not flood.summary.failed:
            count = min(request["flood_most"], int(flood.summary.requests_per_second * request["flood_seconds"]))
            if count < 1.5 * flood.summary.requests:
                break
            flood = self.load(self.ordinary(count))
        for error in alone.summary.errors | flood.summary.errors:
            raise BenchError(f"The ordinary request failed: {error}")
        return Pace(alone, flood)

    def scale_to(self, pace: Pace) -> None:
        limits, idle = self.workloads["limits"], pace.alone.summary
        self.pace = pace
        self.limits = Limits(
            limits["first_token_ms"] / 1000 or _rounded(limits["first_token_slowdown"] * idle.first_token.p50),
            limits["per_token_ms"] / 1000 or _rounded(limits["per_token_slowdown"] * idle.per_token.p50),
        )

    def ordinary(self, count: int) -> list[Call]:
        request = self.workloads["request"]
        return token_calls(count, request["prompt_tokens"], request["output_tokens"])

    def blocks(self, tokens: int) -> int:
        """What a sequence of that length takes from the pool."""
        return self.info["state_blocks"] + -(-tokens // self.info["block_tokens"])

    def load(
        self, calls: list[Call], variant: str = "", *, rate: float | None = None, concurrency: int | None = None
    ) -> Point:
        """A plain run, with what the engine counted meanwhile."""
        self.say(f"{len(calls)} requests" + (f" at {rate:.3g}/s" if rate else "") + (variant and f", {variant}"))
        before = self._idle_stats()
        result = self.connected(lambda client: drive(client, calls, rate=rate, concurrency=concurrency))
        after = self._idle_stats()
        measures = {name: after[name] - before[name] for name in COUNTERS}
        return Point(summarise(result, self.limits), rate, concurrency, variant, measures)

    def connected(self, scenario: Callable[[Client], Awaitable[Any]]) -> Any:
        async def within() -> Any:
            async with Client(self._server.url) as client:
                return await scenario(client)

        self._idle_stats()
        return asyncio.run(within())

    @asynccontextmanager
    async def streams(self, client: Client, count: int) -> AsyncIterator["Streams"]:
        """Streams that are all generating, and that go on until the block ends."""
        length = self.workloads["request"]["prompt_tokens"]
        streams = Streams(client, token_calls(count, length, self.info["max_model_len"] - length))
        try:
            await streams.advance(1)
            yield streams
        finally:
            for task in streams.tasks:
                task.cancel()
            await asyncio.wait(streams.tasks)

    def _idle_stats(self) -> dict[str, float]:
        """The engine may still be in a step for streams that were cut off."""
        deadline = time.monotonic() + 30
        while (stats := self._server.live()["stats"])["running"] and time.monotonic() < deadline:
            time.sleep(0.05)
        return stats


class Streams:
    def __init__(self, client: Client, calls: list[Call]) -> None:
        self._records: dict[int, Record] = {}
        self.tasks = [asyncio.create_task(client.send(call, on_chunk=self._note)) for call in calls]

    def _note(self, record: Record) -> None:
        self._records[id(record)] = record

    async def advance(self, chunks: int) -> None:
        """Wait until every stream has had that many more."""
        had = {key: len(record.chunks) for key, record in self._records.items()}
        while len(self._records) < len(self.tasks) or any(
            len(record.chunks) < had.get(key, 0) + chunks for key, record in self._records.items()
        ):
            ended, _ = await asyncio.wait(self.tasks, timeout=0.02, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                raise BenchError(f"A live stream ended too soon: {task.result().error or 'the context was full'}")

    def since(self, start: float) -> Run:
        """The streams as if they had begun at `start` and ended now."""
        return Run(
            [
                replace(record, due=start, sent=start, ended=chunks[-1][0], chunks=chunks)
                for record in self._records.values()
                if (chunks := [chunk for chunk in record.chunks if chunk[0] > start])
            ]
        )


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.2g}")
