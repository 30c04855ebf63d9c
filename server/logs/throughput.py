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
        self._counts: dict[Any, float] = {}  # by sample, since replicas come and go

    def line(self, families: Iterable[Metric], seconds: float) -> str | None:
        """About the time since the last call. None if that was idle."""
        grown: dict[str, float] = defaultdict(float)
        gauges: dict[str, list[float]] = defaultdict(list)
        for family in families:
            name = family.name.partition(":")[2]
            for sample in family.samples:
                if family.type == "gauge":
                    gauges[name].append(sample.value)
                elif family.type == "counter":
                    key = (name, *sample.labels.values())
                    grown[name] += sample.value - self._counts.get(key, 0)
                    self._counts[key] = sample.value
        running, waiting = sum(gauges["num_requests_running"]), sum(gauges["num_requests_waiting"])
        if not (running or waiting or grown["steps"]):
            return None
        pools = gauges["kv_cache_usage_perc"]
        parts = [
            f"prompt {grown['prefilled_tokens'] / seconds:,.1f} tokens/s",
            f"output {grown['generation_tokens'] / seconds:,.1f} tokens/s",
            f"running {running:,.0f}",
            f"waiting {waiting:,.0f}",
            f"pool {sum(pools) / len(pools):.0%}",
        ]
        for label, part, whole in (
            ("cache hits", "prefix_cache_hits", "prefix_cache_queries"),
            ("drafts accepted", "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"),
        ):
            if grown[whole]:
                parts.append(f"{label} {grown[part] / grown[whole]:.0%}")
        for label, name in (("preempted", "num_preemptions"), ("refused", "refused_requests")):
            if grown[name]:
                parts.append(f"{label} {grown[name]:,.0f}")
        return "Throughput: " + ", ".join(parts)
