"""Computes a run's throughput, latencies, goodput and warnings from its records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from pagemill.benchmarks.client import Record
from pagemill.benchmarks.load import Run

# Result files store the latencies under these keys.
JSON_KEYS = {"ttft": "first_token", "itl": "gap", "tpot": "per_token", "e2e": "total"}


class Limits(msgspec.Struct, frozen=True, rename=JSON_KEYS):
    """A request counts towards goodput if it succeeds within both of these limits, in seconds."""

    ttft: float = 2.0
    tpot: float = 0.1

    def met_by(self, record: Record) -> bool:
        return not record.error and record.ttft <= self.ttft and (record.tpot or 0) <= self.tpot


@dataclass(frozen=True)
class Spread:
    """The distribution of a latency, in seconds. All fields are zero if there were no samples."""

    count: int = 0
    mean: float = 0.0
    p50: float = 0.0
    p99: float = 0.0
    max: float = 0.0


class Summary(msgspec.Struct, frozen=True, rename=JSON_KEYS):
    """Rates count only successful requests, over the time from the first scheduled arrival to the last completion."""

    requests: int
    failed: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    limits: Limits
    good: int
    # Goodput is in requests per second.
    goodput: float
    ttft: Spread
    # ITL has one sample for each pair of consecutive chunks, and TPOT has one for each request.
    itl: Spread
    tpot: Spread
    e2e: Spread
    warnings: list[str]


def spread(values: Sequence[float]) -> Spread:
    if not values:
        return Spread()
    p50, p99 = np.percentile(values, [50, 99])
    return Spread(len(values), float(np.mean(values)), float(p50), float(p99), max(values))


def summarise(run: Run, limits: Limits | None = None) -> Summary:
    limits, records = limits or Limits(), run.records
    done = [record for record in records if not record.error]
    seconds = max(record.ended for record in records) - min(record.due for record in records)
    output_tokens = sum(record.output_tokens for record in done)
    good = sum(map(limits.met_by, records))
    ttft = spread([record.ttft for record in done])
    return Summary(
        requests=len(records),
        failed=len(records) - len(done),
        errors=dict(Counter(record.error for record in records if record.error).most_common(10)),
        seconds=seconds,
        prompt_tokens=sum(record.prompt_tokens for record in done),
        cached_tokens=sum(record.cached_tokens for record in done),
        output_tokens=output_tokens,
        requests_per_second=len(done) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        limits=limits,
        good=good,
        goodput=good / seconds,
        ttft=ttft,
        itl=spread([itl for record in done for itl in record.itls]),
        tpot=spread([record.tpot for record in done if record.tpot is not None]),
        e2e=spread([record.e2e for record in done]),
        warnings=_warnings(run, seconds, ttft),
    )


def _warnings(run: Run, seconds: float, ttft: Spread) -> list[str]:
    warnings = []
    late = spread([record.sent - record.due for record in run.records]).p99
    if late > max(0.02, 0.1 * ttft.p50):
        warnings.append(
            f"The load generator is a bottleneck: it sent requests up to {late * 1000:.0f} ms late (p99), "
            "and the latencies include that."
        )
    if run.cpu_seconds > 0.8 * seconds:
        warnings.append(
            f"The load generator is a bottleneck: it used {run.cpu_seconds / seconds:.0%} of a core, "
            "so the server may be faster than this."
        )
    if any(not record.counted for record in run.records if not record.error):
        warnings.append("The server reported no usage, so each chunk was counted as one token.")
    return warnings
