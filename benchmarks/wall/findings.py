"""Turns each experiment's points into a plot and a sentence that summarises them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from matplotlib.figure import Figure

from pagemill.benchmarks.plots import GREY, bars, fit_y, line, panels
from pagemill.benchmarks.results import Point
from pagemill.benchmarks.units import duration, number, size
from pagemill.benchmarks.wall.experiments import TASKS
from pagemill.benchmarks.wall.settings import Table

# Single runs that differ by less than this fraction are reported as equal.
NOISE = 0.1
# The knee is the rate beyond which less than this fraction of requests meets the latency limits.
KNEE = 0.9


@dataclass(frozen=True)
class Finding:
    sentence: str
    figure: Figure


def load(points: list[Point], setup: Table) -> Finding:
    figure, (served, first, later) = panels("Requests served", "TTFT", "TPOT")
    rates, limits = [point.rate or 0 for point in points], points[0].summary.limits
    offline = setup["pace"]["flood"]["summary"]["requests_per_second"]
    line(served, rates, [point.summary.requests_per_second for point in points], 0, "all")
    line(served, rates, [point.summary.goodput for point in points], 2, "within limits")
    served.axhline(offline, color=GREY, linestyle="--", linewidth=1, label="offline")
    served.set_ylabel("requests per second")
    for panel, name in ((first, "ttft"), (later, "tpot")):
        spreads = [getattr(point.summary, name) for point in points]
        line(panel, rates, [spread.p50 * 1000 for spread in spreads], 0, "median")
        line(panel, rates, [spread.p99 * 1000 for spread in spreads], 1, "p99")
        panel.axhline(getattr(limits, name) * 1000, color=GREY, linestyle="--", linewidth=1, label="limit")
        panel.set_ylabel("ms")
    within = list(takewhile(lambda point: point.summary.good >= KNEE * point.summary.requests, points))
    for panel in (served, first, later):
        if 0 < len(within) < len(points):
            panel.axvspan(rates[len(within) - 1], rates[len(within)], color="#fdf0d0", zorder=0, label="knee")
        panel.set(xlabel="arrival rate, requests per second", xlim=(0, None))
        fit_y(panel, headroom=1.4)
        panel.legend(frameon=False, fontsize=9, ncols=2, loc="upper left")
    rule = f"a TTFT of {duration(limits.ttft)} and a TPOT of {duration(limits.tpot)}"
    if len(within) == len(points):
        sentence = f"No knee was reached: up to {number(rates[-1])} requests/s, {KNEE:.0%} or more stay within {rule}."
    else:
        past = points[len(within)]
        place = f"between {number(rates[len(within) - 1])} and" if within else "below"
        sentence = (
            f"The knee lies {place} {number(rates[len(within)])} requests/s. At {number(rates[len(within)])}, "
            f"{past.summary.good} of {past.summary.requests} requests stay within {rule}."
        )
    return Finding(f"{sentence} Offline throughput is {number(offline)} requests/s.", figure)


def steps(points: list[Point], setup: Table) -> Finding:
    figure, (step, speed) = panels("Decode step time", "Output throughput")
    batches, times = [point.concurrency or 1 for point in points], [point.summary.tpot.p50 for point in points]
    # Results from older versions have no `step_bytes`.
    engine = setup["engine"]
    weights = engine.get("step_bytes", engine["weight_bytes"]) / engine["bandwidth"]
    line(step, batches, [time * 1000 for time in times], 0, "measured")
    step.axhline(weights * 1000, color=GREY, linestyle="--", linewidth=1, label="reading the weights once (computed)")
    line(speed, batches, [batch / time for batch, time in zip(batches, times)], 0)
    for panel, unit in ((step, "ms"), (speed, "tokens per second")):
        panel.set(xlabel="streams in the batch", ylabel=unit, xlim=(0, None), ylim=(0, panel.dataLim.y1 * 1.15))
    step.legend(frameon=False, fontsize=9, loc="upper left")
    sentence = (
        f"A step for {_streams(batches[0])} takes {duration(times[0])}, against a computed {duration(weights)} to read "
        "the weights."
    )
    if len(points) > 1:
        slope = float(np.polyfit(batches, times, 1)[0])
        sentence += f" Each further stream adds {duration(slope)}" if slope > 0 else " Further streams add no time"
        sentence += f", so {batches[-1]} give {_gain(batches[-1] / times[-1], batches[0] / times[0], 'the tokens')}."
    return Finding(sentence, figure)


def long_prompt(points: list[Point], setup: Table) -> Finding:
    figure, (itl, wait) = panels("ITL of the live streams", "TTFT of the long prompt")
    chunked, whole = points
    series = {}
    for point in points:
        itls = (point.measures["usual_gap"], point.summary.itl.p99, point.summary.itl.max)
        series[point.variant] = [1000 * seconds for seconds in itls]
    bars(itl, ["usual, before", "p99", "longest"], series, "ms")
    bars(wait, ["median"], {point.variant: [point.measures["prompt_seconds"] * 1000] for point in points}, "ms")
    sentence = (
        f"While {chunked.measures['prompt_tokens']:,.0f}-token prompts arrive, the longest ITL in "
        f"{_streams(chunked.concurrency or 1)} is {duration(chunked.summary.itl.max)} with chunking and "
        f"{duration(whole.summary.itl.max)} without, against a usual {duration(chunked.measures['usual_gap'])}. "
        f"The long prompt itself takes {duration(chunked.measures['prompt_seconds'])} in chunks and "
        f"{duration(whole.measures['prompt_seconds'])} whole."
    )
    return Finding(sentence, figure)


def slots(points: list[Point], setup: Table) -> Finding:
    figure, (speed, later) = panels("Offline throughput", "TPOT")
    counts, speeds = [int(point.measures["max_num_seqs"]) for point in points], _speeds(points)
    times = [point.summary.tpot.p50 for point in points]
    names = [str(count) for count in counts]
    bars(speed, names, {"": speeds}, "tokens per second", "--max-num-seqs")
    bars(later, names, {"": [time * 1000 for time in times]}, "ms, median", "--max-num-seqs")
    enough = next(index for index, each in enumerate(speeds) if each >= (1 - NOISE) * max(speeds))
    outcomes = [f"{number(each)} tokens/s at a TPOT of {duration(time)}" for each, time in zip(speeds, times)]
    sentence = f"--max-num-seqs {counts[enough]} gives {outcomes[enough]}"
    if enough:
        sentence += f", {speeds[enough] / speeds[0]:.1f} times the output with {counts[0]}"
    if enough == len(points) - 1:
        return Finding(f"{sentence}. No higher value was tried.", figure)
    return Finding(f"{sentence}. More slots gain little or nothing: {counts[-1]} give {outcomes[-1]}.", figure)


def pool(points: list[Point], setup: Table) -> Finding:
    figure, (speed, wait) = panels("Output", "TTFT")
    names = [
        f"{each['pool_share']:.0%}, {size(each['pool_bytes'])}\n{each['preemptions']:,.0f} preempted"
        for each in (point.measures for point in points)
    ]
    axis = "pool, as a share of what all the requests need at once"
    bars(speed, names, {"": _speeds(points)}, "tokens per second", axis)
    bars(wait, names, {"": [point.summary.ttft.p99 for point in points]}, "seconds, p99", axis)
    small, (starved, ample) = points[0], _speeds([points[0], points[-1]])
    sentence = (
        f"A pool of {small.measures['pool_share']:.0%} of what {small.summary.requests} requests need gives "
        f"{number(starved)} tokens/s, against {number(ample)} with {points[-1].measures['pool_share']:.0%}. "
        f"Requests wait up to {duration(small.summary.ttft.max)} and {small.summary.failed or 'none'} fail; "
        f"{small.measures['recomputed_tokens']:,.0f} tokens are lost to preemption and computed again."
    )
    return Finding(sentence, figure)


def quantization(points: list[Point], setup: Table) -> Finding:
    figure, (weights, one, many) = panels("Weights", "One stream", "Offline throughput")
    alone, throughputs = points[::2], _speeds(points[1::2])
    names, speeds = [point.variant for point in alone], [1 / point.summary.tpot.p50 for point in alone]
    bars(weights, names, {"": [point.measures["weight_bytes"] / 2**20 for point in alone]}, "MiB")
    bars(one, names, {"": speeds}, "tokens per second, after the first")
    bars(many, names, {"": throughputs}, "tokens per second")
    parts = [
        f"{name} gives {_gain(speed, speeds[0])} for one stream and {_gain(throughput, throughputs[0])} offline"
        for name, speed, throughput in list(zip(names, speeds, throughputs))[1:]
    ]
    return Finding(f"Against {names[0]}, {'; '.join(parts)}. The cost in quality is not measured here.", figure)


def speculation(points: list[Point], setup: Table) -> Finding:
    figure, axes = panels("Copying a passage", "Sampled prose")
    methods = [name for name in ("auto", "ngram", "mtp") if _of(points, f"{name} {TASKS[0]}")]
    levels = [point.concurrency or 1 for point in _of(points, f"off {TASKS[0]}")]
    gains = {
        (method, task): np.divide(_speeds(_of(points, f"{method} {task}")), _speeds(_of(points, f"off {task}")))
        for method in methods
        for task in TASKS
    }
    for panel, task in zip(axes, TASKS):
        series = {method: gains[method, task].round(2).tolist() for method in methods}
        bars(panel, list(map(str, levels)), series, "output, as a multiple of no drafts", "requests at a time")
        panel.axhline(1, color=GREY, linestyle="--", linewidth=1, zorder=0.9)
        panel.set_ylim(0, 1.3 * max(1, *map(max, gains.values())))
    parts = [
        f"For {_streams(levels[index])}, auto gives {_gain(gains['auto', 'copying'][index], 1)} when copying and "
        f"{_gain(gains['auto', 'prose'][index], 1)} on prose."
        for index in sorted({0, len(levels) - 1})
    ]
    worst, method = min((min(gain), method) for (method, _), gain in gains.items() if method != "auto")
    return Finding(f"{' '.join(parts)} Always drafting with {method} gives at worst {_gain(worst, 1)}.", figure)


def prefix(points: list[Point], setup: Table) -> Finding:
    figure, (first, computed) = panels("TTFT", "Prompt tokens computed")
    on, off = _of(points, "cache on"), _of(points, "cache off")
    turns = [f"{point.measures['turn']:.0f}" for point in on]
    waits, work = {}, {}
    for variant, each in (("cache on", on), ("cache off", off)):
        summaries = [point.summary for point in each]
        waits[variant] = [summary.ttft.p50 * 1000 for summary in summaries]
        work[variant] = [(s.prompt_tokens - s.cached_tokens) / (s.requests - s.failed) for s in summaries]
    bars(first, turns, waits, "ms, median", "turn of the chat")
    bars(computed, turns, work, "mean for a request", "turn of the chat")
    share = sum(point.summary.cached_tokens for point in on) / sum(point.summary.prompt_tokens for point in on)
    sentence = (
        f"In {on[0].concurrency} chats with one system prompt, the cache supplies {share:.0%} of the prompt tokens. "
        f"At turn {turns[-1]} the TTFT is {duration(on[-1].summary.ttft.p50)} with it and "
        f"{duration(off[-1].summary.ttft.p50)} without."
    )
    return Finding(sentence, figure)


def _of(points: list[Point], variant: str) -> list[Point]:
    return [point for point in points if point.variant == variant]


def _speeds(points: Sequence[Point]) -> list[float]:
    return [point.summary.output_tokens_per_second for point in points]


def _gain(new: float, old: float, what: str = "the speed") -> str:
    ratio = new / old
    if ratio >= 1 + NOISE:
        return f"{ratio:.1f} times {what}"
    return f"a loss of {1 - ratio:.0%}" if ratio <= 1 - NOISE else f"no clear gain ({ratio - 1:+.0%})"


def _streams(count: int) -> str:
    return "one stream" if count == 1 else f"{count} streams"
