"""Helpers that the studies share."""

import argparse
from collections.abc import Callable, Mapping
from statistics import median

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Client, Record
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server
from pagemill.benchmarks.summary import summarise
from pagemill.engine.distributed.group import Group


def succeeded(records: list[Record]) -> list[Record]:
    if errors := [record.error for record in records if record.error]:
        raise BenchError(errors[0])
    return records


def speed(server: Server, calls: list[Call]) -> float:
    """Sends all the requests at once, and returns the output tokens per second."""
    run = load.run(server.url, calls)
    succeeded(run.records)
    return summarise(run).output_tokens_per_second


def interference(server: Server, streams: list[Call], other: Call) -> tuple[float, float, float]:
    """Sends `other` while `streams` decode.

    Returns the streams' median ITL before it, their longest ITL during it, and the TTFT of `other`.
    """

    async def scenario(client: Client) -> tuple[list[Record], Record]:
        async with load.Streams(client, streams) as live:
            await live.advance(39)
            return list(live.records.values()), succeeded([await client.send(other)])[0]

    records, record = load.with_client(server.url, scenario)
    itls = [(at, itl) for each in records for (at, _), itl in zip(each.chunks[1:], each.itls)]
    usual = median(itl for at, itl in itls if at < record.sent)
    return usual, max(itl for at, itl in itls if at >= record.sent), record.ttft


def discard_messages(group: Group) -> None:
    """Runs in a worker, which could not import it from a study that is running as `__main__`."""
    while True:
        group.links[0].recv()


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(rounds: int, variants: Mapping[str, Callable[[], float]], unit: str = "tokens/s") -> str:
    """Reports each variant's median, and the per-round ratio of the last variant to the first.

    The order is reversed in each round, so that machine noise affects all the variants alike.
    """
    results: dict[str, list[float]] = {name: [] for name in variants}
    order = list(variants)
    for _ in range(rounds):
        for name in order:
            results[name].append(variants[name]())
        order.reverse()
    medians = ", ".join(f"{name} {median(own):.1f}" for name, own in results.items())
    return f"{medians} {unit}; {spread([each[-1] / each[0] for each in zip(*results.values())])}"


def study_parser(description: str | None, *studies: str) -> argparse.ArgumentParser:
    """Returns a parser that takes the name of one of `studies`, if there are any, and then the model."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if studies:
        parser.add_argument("study", choices=studies)
    parser.add_argument("model", help="a folder or a name on the hub")
    return parser


def run_study(description: str | None, *studies: Callable[[str], None]) -> None:
    by_name = {study.__name__: study for study in studies}
    arguments = study_parser(description, *by_name).parse_args()
    by_name[arguments.study](arguments.model)
