"""Prometheus metrics, under vLLM's names where it has them.

They are kept as plain counters, and turned into samples only when scraped.
"""

import bisect
import dataclasses
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from pagemill.engine.ipc.messages import EngineInfo, Output
from pagemill.scheduler.plan import EngineStats

SECONDS = [round(digit * 10.0**power, 5) for power in range(-3, 4) for digit in (1, 1.5, 2, 3, 5, 7.5)]
TOKENS = [digit * 10.0**power for power in range(7) for digit in (1, 2, 5)]

ENGINE_COUNTERS = {
    "preemptions": ("vllm:num_preemptions", "Sequences that were preempted."),
    "prefix_queries": ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_hits": ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "drafts": ("vllm:spec_decode_num_drafts", "Times that a sequence's drafts were checked."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Tokens drafted."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were accepted."),
    "steps": ("pagemill:steps", "Steps run."),
    "step_seconds": ("pagemill:step_seconds", "Time spent in steps."),
    "bytes_moved": ("pagemill:moved_bytes", "Weights, state and KV that the steps had to touch (computed)."),
    "computed_tokens": ("pagemill:computed_tokens", "Tokens put through the model, excluding drafts."),
    "prefilled_tokens": ("pagemill:prefilled_tokens", "Tokens computed in prefill chunks."),
    "encoded_images": ("pagemill:encoded_images", "Images put through the vision tower."),
    "recomputed_tokens": ("pagemill:recomputed_tokens", "Tokens lost to preemption and computed again."),
}
# Each tier has these counters, in the fields of `EngineStats` that start with its name.
TIER_COUNTERS = {
    "hits": "Prompt tokens that were loaded from a tier.",
    "loaded_bytes": "Bytes copied from a tier to the pool.",
    "stored_bytes": "Bytes copied to a tier.",
}
# The keys are the names of attributes of `Metrics`.
HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "TTFT: from admission to the first token."),
    "inter_token": ("inter_token_latency_seconds", "ITL: the time between a sequence's outputs."),
    "end_to_end": ("e2e_request_latency_seconds", "From admission to the last token."),
    "queue": ("request_queue_time_seconds", "From admission to first being scheduled."),
    "prefill": ("request_prefill_time_seconds", "From first being scheduled to the first token."),
    "decode": ("request_decode_time_seconds", "From the first token to the last."),
    "inference": ("request_inference_time_seconds", "From first being scheduled to the last token."),
    "per_token": ("request_time_per_output_token_seconds", "TPOT: a sequence's mean time per later token."),
    "prompt_length": ("request_prompt_tokens", "The length of a sequence's prompt."),
    "output_length": ("request_generation_tokens", "The length of a sequence's output."),
    "longest_choice": ("request_max_num_generation_tokens", "The longest output among a prompt's choices."),
    "step_tokens": ("iteration_tokens_total", "Tokens in a step, excluding drafts."),
}
FINISHES = ("stop", "length", "abort", "error")


@dataclasses.dataclass(slots=True)
class Timeline:
    """A sequence's token counts, and the times of its milestones on the monotonic clock."""

    admitted_at: float
    prompt_tokens: int
    output_tokens: int = 0
    scheduled_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0


class Histogram:
    """Counts all values since the start in buckets, and keeps the latest ones for percentiles."""

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        self.latest: deque[float] = deque(maxlen=512)

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value
        self.latest.append(value)

    def percentile(self, share: float) -> float | None:
        """Returns the nearest-rank percentile of the latest values. `share` is between 0 and 1."""
        return sorted(self.latest)[math.ceil(share * len(self.latest)) - 1] if self.latest else None


class Metrics:
    def __init__(self) -> None:
        # These are the current engine's statistics.
        self.stats = EngineStats()
        # These are the totals of engines that died, so that counters never go down after a restart.
        self._earlier: Counter[str] = Counter()
        self._earlier_by_position: Counter[int] = Counter()
        self.prompt_tokens = self.generation_tokens = self.restarts = self.refused = 0
        self.finished = dict.fromkeys(FINISHES, 0)
        self.first_token, self.inter_token, self.end_to_end = (Histogram() for _ in range(3))
        self.queue, self.prefill, self.decode, self.inference, self.per_token = (Histogram() for _ in range(5))
        self.prompt_length, self.output_length = Histogram(TOKENS), Histogram(TOKENS)
        self.longest_choice, self.step_tokens = Histogram(TOKENS), Histogram(TOKENS)

    def stepped(self, stats: EngineStats) -> None:
        if (tokens := stats.computed_tokens - self.stats.computed_tokens) > 0:
            self.step_tokens.observe(tokens)
        self.stats = stats

    def advanced(self, timeline: Timeline, output: Output, now: float) -> None:
        if timeline.first_token_at:
            self.inter_token.observe(now - timeline.last_token_at)
        else:
            self.first_token.observe(now - timeline.admitted_at)
            timeline.scheduled_at, timeline.first_token_at = now - output.prefill_seconds, now
        timeline.last_token_at = now
        timeline.output_tokens += len(output.tokens)
        self.generation_tokens += len(output.tokens)

    def completed(self, timeline: Timeline, now: float) -> None:
        """Records a sequence that finished normally. Aborted and failed sequences are left out of the histograms."""
        decode = timeline.last_token_at - timeline.first_token_at
        self.end_to_end.observe(now - timeline.admitted_at)
        self.queue.observe(timeline.scheduled_at - timeline.admitted_at)
        self.prefill.observe(timeline.first_token_at - timeline.scheduled_at)
        self.decode.observe(decode)
        self.inference.observe(timeline.last_token_at - timeline.scheduled_at)
        self.per_token.observe(decode / max(timeline.output_tokens - 1, 1))
        self.prompt_length.observe(timeline.prompt_tokens)
        self.output_length.observe(timeline.output_tokens)

    def engine_lost(self) -> None:
        self._earlier.update({field: getattr(self.stats, field) for field in ENGINE_COUNTERS})
        self._earlier_by_position.update(dict(enumerate(self.stats.accepted_by_position)))
        self.stats = EngineStats()
        self.restarts += 1

    def families(self, model_name: str, info: EngineInfo, prefix_caching: bool) -> Iterator[Metric]:
        stats, labels = self.stats, ["model_name"]

        def gauge(name: str, text: str, value: float, **more: object) -> Metric:
            family = GaugeMetricFamily(name, text, labels=[*labels, *more])
            family.add_metric([model_name, *map(str, more.values())], value)
            return family

        def counter(name: str, text: str, value: float) -> Metric:
            family = CounterMetricFamily(name, text, labels=labels)
            family.add_metric([model_name], value)
            return family

        def histogram(name: str, text: str, values: Histogram) -> Metric:
            family = HistogramMetricFamily(name, text, labels=labels)
            buckets = zip([*map(str, values.bounds), "+Inf"], itertools.accumulate(values.counts))
            family.add_metric([model_name], list(buckets), values.total)
            return family

        yield gauge("vllm:num_requests_running", "Sequences that are running.", stats.running)
        yield gauge("vllm:num_requests_waiting", "Sequences that wait for a slot.", stats.waiting)
        used = (stats.kv_blocks + stats.state_blocks) / info.pool_blocks
        yield gauge("vllm:kv_cache_usage_perc", "The share of the pool that live sequences hold, 0 to 1.", used)
        pool = {"block_size": info.block_tokens, "num_gpu_blocks": info.pool_blocks}
        yield gauge("vllm:cache_config_info", "The pool.", 1, **pool, enable_prefix_caching=prefix_caching)
        yield gauge("pagemill:kv_blocks", "Blocks that hold the KV of live sequences.", stats.kv_blocks)
        yield gauge("pagemill:state_blocks", "Blocks that hold the state of live sequences.", stats.state_blocks)
        yield gauge("pagemill:cached_blocks", "Blocks that only the prefix cache holds.", stats.cached_blocks)
        yield gauge("pagemill:fallbacks", "Kernels or graphs that failed their check at start.", len(info.fallbacks))
        yield counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.", self.prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens generated.", self.generation_tokens)
        yield counter("pagemill:engine_restarts", "Engines that died or stalled.", self.restarts)
        yield counter("pagemill:refused_requests", "Requests that got a 429.", self.refused)
        for field, (name, text) in ENGINE_COUNTERS.items():
            yield counter(name, text, self._earlier[field] + getattr(stats, field))
        name, text = "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted drafts, by position in their row."
        accepted = CounterMetricFamily(name, text, labels=[*labels, "position"])
        by_position = self._earlier_by_position.copy()
        by_position.update(dict(enumerate(stats.accepted_by_position)))
        for position, count in by_position.items():
            accepted.add_metric([model_name, str(position)], count)
        yield accepted
        yield from self._tier_families(model_name, info)
        ended = CounterMetricFamily("vllm:request_success", "Sequences ended.", labels=[*labels, "finished_reason"])
        for reason, count in self.finished.items():
            ended.add_metric([model_name, reason], count)
        yield ended
        for attribute, (name, text) in HISTOGRAMS.items():
            yield histogram(f"vllm:{name}", text, getattr(self, attribute))

    def _tier_families(self, model_name: str, info: EngineInfo) -> Iterator[Metric]:
        limits, labels = {"host": info.host_cache_bytes, "disk": info.disk_cache_bytes}, ["model_name", "tier"]
        held = GaugeMetricFamily("pagemill:offload_bytes", "Bytes that a tier holds.", labels=labels)
        most = GaugeMetricFamily("pagemill:offload_limit_bytes", "A tier's size, or 0 if it is off.", labels=labels)
        for tier, limit in limits.items():
            held.add_metric([model_name, tier], getattr(self.stats, f"{tier}_bytes"))
            most.add_metric([model_name, tier], limit)
        yield from (held, most)
        for name, text in TIER_COUNTERS.items():
            family = CounterMetricFamily(f"pagemill:offload_{name}", text, labels=labels)
            for tier in limits:
                field = f"{tier}_{name}"
                family.add_metric([model_name, tier], self._earlier[field] + getattr(self.stats, field))
            yield family
