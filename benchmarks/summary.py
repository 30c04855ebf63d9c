"""From a run's records to its throughput, latencies, goodput and warnings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pagemill.benchmarks.client import Record
from pagemill.benchmarks.load import Run


@dataclass(frozen=True)
class Limits:
    """A request counts towards goodput if it ends well within both. Seconds."""

    first_token: float = 2.0
    per_token: float = 0.1

    def met_by(self, record: Record) -> bool:
        return not record.error and record.first_token <= self.first_token and (record.per_token or 0) <= self.per_token


@dataclass(frozen=True)
class Spread:
    """Seconds. All zero when `count` is."""

    count: int = 0
    mean: float = 0.0
    p50: float = 0.0
    p99: float = 0.0
    max: float = 0.0


@dataclass(frozen=True)
class Summary:
    """Rates count what ended well, over the time from the first request's due time to the last one's end."""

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
    goodput: float  # requests a second
    first_token: Spread
    gap: Spread  # between chunks, over all requests
    per_token: Spread  # each request's mean
    total: Spread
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
    first_token = spread([record.first_token for record in done])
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
        first_token=first_token,
        gap=spread([gap for record in done for gap in record.gaps]),
        per_token=spread([record.per_token for record in done if record.per_token is not None]),
        total=spread([record.total for record in done]),
        warnings=_warnings(run, seconds, first_token),
    )


def _warnings(run: Run, seconds: float, first_token: Spread) -> list[str]:
    warnings = []
    late = spread([record.sent - record.due for record in run.records]).p99
    if late > max(0.02, 0.1 * first_token.p50):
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
