"""`pagemill bench`: load a running server at one or more levels, and show what it did."""

import random
import secrets
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from yarl import URL

from pagemill.benchmarks import results
from pagemill.benchmarks.client import Client
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.load import drive
from pagemill.benchmarks.replay import read_replay
from pagemill.benchmarks.results import Experiment, Point, Result
from pagemill.benchmarks.summary import Limits, Spread, summarise
from pagemill.benchmarks.workloads import text_calls

DEFAULT_REQUESTS = 64


@dataclass(frozen=True)
class LoadTest:
    """Fields are named as the flags are."""

    url: str
    model: str | None
    api_key: str | None
    rate: list[float]
    concurrency: list[int]
    requests: int | None
    prompt_tokens: int
    output_tokens: int
    chat: bool
    replay: Path | None
    extra_body: dict[str, Any]
    limits: Limits
    timeout: float
    seed: int | None
    label: str | None
    out: Path | None


async def run_load_test(test: LoadTest, console: Console) -> Result:
    """The result is saved after each level, so an interrupt keeps those that finished."""
    replay = read_replay(test.replay, test.output_tokens, test.requests) if test.replay else None
    if replay and replay.skipped:
        console.print(f"Skipped {replay.skipped} of the file's records, which ask nothing.")
    # A fixed default would repeat the last run's prompts, which the server may still have cached.
    seed = secrets.randbits(32) if test.seed is None else test.seed
    draw = random.Random(seed)
    workload: dict[str, Any] = {"seed": seed, "extra_body": test.extra_body}
    if test.replay:
        workload |= {"replay": test.replay.name}
    else:
        workload |= {"prompt_tokens": test.prompt_tokens, "output_tokens": test.output_tokens, "chat": test.chat}
    levels: list[tuple[float | None, int | None]] = [(rate, None) for rate in test.rate]
    levels += [(None, count) for count in test.concurrency]

    async with Client(test.url, model=test.model, api_key=test.api_key, timeout=test.timeout) as client:
        address = URL(client.url).with_user(None)
        label = test.label or f"{client.model} at {address.authority}"
        result = Result(results.VERSION, label, str(client.model), setup={"url": str(address)})
        points: list[Point] = []
        result.experiments["load"] = Experiment(workload, points)
        if test.out:
            results.save(result, test.out)  # a path that cannot be written fails now, not after the run
        prompt_words = await _warm_up(client, test, replay.calls[0].is_chat if replay else test.chat)
        for rate, concurrency in levels or [(None, None)]:
            if replay:
                # Requests may share prefixes as they do in the file, but gain nothing from an earlier level or run.
                calls, extra = replay.calls, {"cache_salt": secrets.token_hex(16)} | test.extra_body
            else:
                count = test.requests or max(DEFAULT_REQUESTS, 2 * (concurrency or 0))
                calls = text_calls(count, prompt_words, test.output_tokens, draw.getrandbits(64), chat=test.chat)
                extra = test.extra_body
            calls = [replace(call, extra=call.extra | extra) for call in calls]
            with Progress(
                *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
            ) as bar:
                ended = partial(bar.advance, bar.add_task("Requests", total=len(calls)))
                run = await drive(client, calls, rate=rate, concurrency=concurrency, seed=seed, on_end=ended)
            points.append(Point(summarise(run, test.limits), rate, concurrency))
            show(points[-1], console)
            if test.out:
                results.save(result, test.out)
    return result


async def _warm_up(client: Client, test: LoadTest, chat: bool) -> int:
    """Two requests that are not counted. Their usage says how many words make a prompt of the wanted length."""
    few, many = 16, 144
    lengths: list[int] = []
    for count in (few, many):
        record = await client.send(replace(text_calls(1, count, 2, chat=chat)[0], extra=test.extra_body))
        if record.error and not lengths:
            raise BenchError(f"The warm-up request failed: {record.error}")
        lengths.append(record.prompt_tokens)
    if lengths[1] <= lengths[0]:
        return test.prompt_tokens
    return few + round((test.prompt_tokens - lengths[0]) * (many - few) / (lengths[1] - lengths[0]))


def show(point: Point, console: Console) -> None:
    summary, limits = point.summary, point.summary.limits
    console.print(
        f"\n{point.load}: {summary.requests} requests in {summary.seconds:.1f} s, {summary.failed} failed", style="bold"
    )
    if done := summary.requests - summary.failed:
        console.print(
            f"Requests    {summary.prompt_tokens / done:.0f} tokens in and {summary.output_tokens / done:.0f} out "
            f"on average; {summary.cached_tokens / max(1, summary.prompt_tokens):.0%} of the input was cached\n"
            f"Throughput  {summary.requests_per_second:.3g} requests/s, "
            f"{summary.output_tokens_per_second:,.1f} output tokens/s\n"
            f"Goodput     {summary.goodput:.3g} requests/s: {summary.good} were within "
            f"{limits.first_token * 1000:g} ms to the first token and {limits.per_token * 1000:g} ms a token"
        )
        table = Table("ms", box=None, pad_edge=False)
        for name in ("p50", "p99", "mean", "max"):
            table.add_column(name, justify="right", min_width=9)
        table.add_row("First token", *_milliseconds(summary.first_token))
        table.add_row("Gap between chunks", *_milliseconds(summary.gap))
        table.add_row("Time a token", *_milliseconds(summary.per_token))
        table.add_row("Whole request", *_milliseconds(summary.total))
        console.print(table)
    for error, count in summary.errors.items():
        console.print(f"{count} failed: {error}", style="red")
    for warning in summary.warnings:
        console.print(warning, style="yellow")


def _milliseconds(spread: Spread) -> list[str]:
    values = (spread.p50, spread.p99, spread.mean, spread.max)
    return [f"{value * 1000:,.1f}" if spread.count else "-" for value in values]
