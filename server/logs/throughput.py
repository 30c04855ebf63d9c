"""A line every ten seconds while there is work. It is made from the metrics, so it sums a cluster's replicas too."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from prometheus_client.core import Metric

log = logging.getLogger("pagemill")

INTERVAL = 10.0
ReadMetrics = Callable[[], Awaitable[Iterable[Metric]]]


async def log_throughput(read: ReadMetrics) -> None:
    meter, since = Meter(), time.monotonic()
    while True:
        await asyncio.sleep(INTERVAL)
        families, now = await read(), time.monotonic()
        if line := meter.line(families, now - since):
            log.info(line)
        since = now


class Meter:
    def __init__(self) -> None:
        # Previous values are kept for each label set, because replicas come and go.
        self._counts: dict[Any, float] = {}

    def line(self, families: Iterable[Metric], seconds: float) -> str | None:
        """Returns the log line for the interval since the last call, or None if the server was idle."""
        increase: dict[str, float] = defaultdict(float)
        gauges: dict[str, list[float]] = defaultdict(list)
        for family in families:
            name = family.name.partition(":")[2]
            for sample in family.samples:
                if family.type == "gauge":
                    gauges[name].append(sample.value)
                elif family.type == "counter":
                    key = (name, *sample.labels.values())
                    increase[name] += sample.value - self._counts.get(key, 0)
                    self._counts[key] = sample.value
        running, waiting = sum(gauges["num_requests_running"]), sum(gauges["num_requests_waiting"])
        if not (running or waiting or increase["steps"]):
            return None
        pools = gauges["kv_cache_usage_perc"]
        parts = [
            f"prompt {increase['prefilled_tokens'] / seconds:,.1f} tokens/s",
            f"output {increase['generation_tokens'] / seconds:,.1f} tokens/s",
            f"running {running:,.0f}",
            f"waiting {waiting:,.0f}",
            f"pool {sum(pools) / len(pools):.0%}",
        ]
        for label, part, whole in (
            ("cache hits", "prefix_cache_hits", "prefix_cache_queries"),
            ("drafts accepted", "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"),
        ):
            if increase[whole]:
                parts.append(f"{label} {increase[part] / increase[whole]:.0%}")
        for label, name in (("preempted", "num_preemptions"), ("refused", "refused_requests")):
            if increase[name]:
                parts.append(f"{label} {increase[name]:,.0f}")
        return "Throughput: " + ", ".join(parts)
