"""`pagemill bench`: loads a running server at one or more rates or concurrencies, and prints the results."""

import random
import secrets
from argparse import Namespace
from dataclasses import replace
from typing import Any

from rich.console import Console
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
from pagemill.engine.progress import Progress

DEFAULT_REQUESTS = 64


async def run_load_test(flags: Namespace, console: Console) -> Result:
    """Saves the result after each load level, so that an interrupt keeps the levels that finished."""
    replay = read_replay(flags.replay, flags.output_tokens, flags.requests) if flags.replay else None
    if replay and replay.skipped:
        console.print(f"Skipped {replay.skipped} of the file's records, which ask nothing.")
    # A fixed default would repeat the last run's prompts, which the server may still have cached.
    seed = secrets.randbits(32) if flags.seed is None else flags.seed
    draw = random.Random(seed)
    workload: dict[str, Any] = {"seed": seed, "extra_body": flags.extra_body}
    if flags.replay:
        workload |= {"replay": flags.replay.name}
    else:
        workload |= {"prompt_tokens": flags.prompt_tokens, "output_tokens": flags.output_tokens, "chat": flags.chat}
    levels: list[tuple[float | None, int | None]] = [(rate, None) for rate in flags.rate]
    levels += [(None, count) for count in flags.concurrency]
    limits = Limits(flags.max_first_token_ms / 1000, flags.max_per_token_ms / 1000)

    async with Client(flags.url, model=flags.model, api_key=flags.api_key, timeout=flags.timeout) as client:
        address = URL(client.url).with_user(None)
        label = flags.label or f"{client.model} at {address.authority}"
        result = Result(results.VERSION, label, str(client.model), setup={"url": str(address)})
        points: list[Point] = []
        result.experiments["load"] = Experiment(workload, points)
        if flags.out:
            # Saving now makes an unwritable path fail before the run instead of after it.
            results.save(result, flags.out)
        prompt_words = await _warm_up(client, flags, replay.calls[0].is_chat if replay else flags.chat)
        for rate, concurrency in levels or [(None, None)]:
            if replay:
                # A new salt keeps the prefixes that the file's requests share, but prevents cache hits from earlier
                # runs.
                calls, extra = replay.calls, {"cache_salt": secrets.token_hex(16)} | flags.extra_body
            else:
                count = flags.requests or max(DEFAULT_REQUESTS, 2 * (concurrency or 0))
                calls = text_calls(count, prompt_words, flags.output_tokens, draw.getrandbits(64), chat=flags.chat)
                extra = flags.extra_body
            calls = [replace(call, extra=call.extra | extra) for call in calls]
            with Progress(len(calls), "requests") as bar:
                run = await drive(client, calls, rate=rate, concurrency=concurrency, seed=seed, on_end=bar.update)
            points.append(Point(summarise(run, limits), rate, concurrency))
            show(points[-1], console)
            if flags.out:
                results.save(result, flags.out)
    return result


async def _warm_up(client: Client, flags: Namespace, chat: bool) -> int:
    """Returns how many words give the wanted prompt length, from the token usage of two unmeasured requests."""
    few, many = 16, 144
    lengths: list[int] = []
    for count in (few, many):
        record = await client.send(replace(text_calls(1, count, 2, chat=chat)[0], extra=flags.extra_body))
        if record.error and not lengths:
            raise BenchError(f"The warm-up request failed: {record.error}")
        lengths.append(record.prompt_tokens)
    if lengths[1] <= lengths[0]:
        return flags.prompt_tokens
    return few + round((flags.prompt_tokens - lengths[0]) * (many - few) / (lengths[1] - lengths[0]))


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
            f"a TTFT of {limits.ttft * 1000:g} ms and a TPOT of {limits.tpot * 1000:g} ms"
        )
        table = Table("ms", box=None, pad_edge=False)
        for name in ("p50", "p99", "mean", "max"):
            table.add_column(name, justify="right", min_width=9)
        table.add_row("TTFT", *_milliseconds(summary.ttft))
        table.add_row("ITL", *_milliseconds(summary.itl))
        table.add_row("TPOT", *_milliseconds(summary.tpot))
        table.add_row("End to end", *_milliseconds(summary.e2e))
        console.print(table)
    for error, count in summary.errors.items():
        console.print(f"{count} failed: {error}", style="red")
    for warning in summary.warnings:
        console.print(warning, style="yellow")


def _milliseconds(spread: Spread) -> list[str]:
    values = (spread.p50, spread.p99, spread.mean, spread.max)
    return [f"{value * 1000:,.1f}" if spread.count else "-" for value in values]
