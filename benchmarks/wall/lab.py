"""The experiments' harness: it runs one warm server at a time, and measures runs against it."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

import msgspec

from pagemill.benchmarks.client import Call, Client
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.load import Streams, drive, run, with_client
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


class Baseline(msgspec.Struct, frozen=True, rename={"offline": "flood"}):
    """This machine's speed on the standard request, alone and offline. It scales the experiments' rates and limits."""

    alone: Point
    offline: Point


class Lab:
    def __init__(self, model: str, flags: Sequence[str], workloads: dict[str, Table], say: Callable[[str], None]):
        self.workloads, self.say = workloads, say
        self.baseline: Baseline
        self.limits = Limits()
        # This is the running server's EngineInfo, as JSON.
        self.info: dict[str, Any] = {}
        self._model, self._common = model, flags
        self._flags: tuple[str, ...] | None = None
        self._stack = ExitStack()

    def use(self, *flags: object) -> None:
        """Starts and warms a server with these flags, unless it is already running.

        Speculation is off by default, because synthetic prompts inflate its acceptance rate.
        """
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

    def measure_baseline(self) -> Baseline:
        self.use()
        request = self.workloads["request"]
        alone, offline = self.load(self.standard_calls(3), concurrency=1), self.load(self.standard_calls(8))
        # Throughput rises with the batch, so the offline run is grown until it lasts as long as the workload asks.
        while not offline.summary.failed:
            count = min(request["flood_most"], int(offline.summary.requests_per_second * request["flood_seconds"]))
            if count < 1.5 * offline.summary.requests:
                break
            offline = self.load(self.standard_calls(count))
        for error in alone.summary.errors | offline.summary.errors:
            raise BenchError(f"The standard request failed: {error}")
        return Baseline(alone, offline)

    def scale_to(self, baseline: Baseline) -> None:
        limits, idle = self.workloads["limits"], baseline.alone.summary
        self.baseline = baseline
        self.limits = Limits(
            limits["first_token_ms"] / 1000 or _rounded(limits["first_token_slowdown"] * idle.ttft.p50),
            limits["per_token_ms"] / 1000 or _rounded(limits["per_token_slowdown"] * idle.tpot.p50),
        )

    def standard_calls(self, count: int) -> list[Call]:
        request = self.workloads["request"]
        return token_calls(count, request["prompt_tokens"], request["output_tokens"])

    def blocks(self, tokens: int) -> int:
        """Returns the pool blocks that a sequence of this length needs."""
        return self.info["state_blocks"] + math.ceil(tokens / self.info["block_tokens"])

    def load(
        self, calls: list[Call], variant: str = "", *, rate: float | None = None, concurrency: int | None = None
    ) -> Point:
        """Runs the requests, and records how much the engine's counters rose meanwhile."""
        pace = f" at {rate:.3g}/s" if rate else ""
        self.say(f"{len(calls)} requests{pace} {variant}".rstrip())
        before = self._idle_stats()
        result = self.connected(lambda client: drive(client, calls, rate=rate, concurrency=concurrency))
        after = self._idle_stats()
        measures = {name: after[name] - before[name] for name in COUNTERS}
        return Point(summarise(result, self.limits), rate, concurrency, variant, measures)

    def connected(self, scenario: Callable[[Client], Awaitable[Any]]) -> Any:
        self._idle_stats()
        return with_client(self._server.url, scenario)

    def streams(self, client: Client, count: int) -> Streams:
        """Starts streams with the standard prompt length, which may decode until the context is full."""
        length = self.workloads["request"]["prompt_tokens"]
        return Streams(client, token_calls(count, length, self.info["max_model_len"] - length))

    def _idle_stats(self) -> dict[str, float]:
        """Returns the engine's counters once it is idle. It may still be running a step for cancelled streams."""
        deadline = time.monotonic() + 30
        while (stats := self._server.live()["stats"])["running"] and time.monotonic() < deadline:
            time.sleep(0.05)
        return stats


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.2g}")
