"""What the studies share. Their sides take turns, so that a noisy machine treats them alike."""

import argparse
from collections.abc import Callable, Mapping
from statistics import median

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Record
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server
from pagemill.benchmarks.summary import summarise


def succeeded(records: list[Record]) -> list[Record]:
    if errors := [record.error for record in records if record.error]:
        raise BenchError(errors[0])
    return records


def speed(server: Server, calls: list[Call]) -> float:
    run = load.run(server.url, calls)
    succeeded(run.records)
    return summarise(run).output_tokens_per_second


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def in_turns(rounds: int, sides: Mapping[str, Callable[[], float]]) -> str:
    """Each side's tokens a second, and the last side's against the first's in the same round."""
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            speeds[name].append(sides[name]())
    medians = ", ".join(f"{name} {median(own):.1f}" for name, own in speeds.items())
    return f"{medians} tokens/s; {spread([each[-1] / each[0] for each in zip(*speeds.values())])}"


def choose(description: str | None, *studies: Callable[[str], None]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("study", choices=[study.__name__ for study in studies])
    parser.add_argument("model")
    arguments = parser.parse_args()
    next(study for study in studies if study.__name__ == arguments.study)(arguments.model)
