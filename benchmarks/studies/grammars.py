"""What a grammar costs its own streams, and what a costly one costs a neighbour. The sides take turns on one server."""

import argparse
import asyncio
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Client
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.scheduling import succeeded
from pagemill.benchmarks.summary import summarise

# Short fields change the mask at nearly every token, and so many items never end within a round.
FIELDS = {
    "name": {"type": "string", "maxLength": 12},
    "seats": {"type": "integer", "minimum": 1, "maximum": 999},
    "cabin": {"enum": ["economy", "business", "first"]},
    "paid": {"type": "boolean"},
}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"json": {"type": "array", "items": ITEM, "minItems": 100}}
SIMPLE, AMBIGUOUS = {"grammar": "start: /[a-z ]+/"}, {"grammar": "start: x\nx: x x | /[a-z ]/"}
SLOW_TO_COMPILE = {"regex": "a?" * 100_000}


def call_of(tokens: int, seed: int, structure: dict[str, Any] | None = None, **extra: Any) -> Call:
    guided = {"structured_outputs": structure, "ignore_eos": False} if structure else {}
    return Call("Bookings:", tokens, {"temperature": 1.0, "seed": seed, **guided, **extra})


def in_turns(server: Server, rounds: int, sides: dict[str, Callable[[], float]]) -> None:
    """Prints each side's tokens a second, and its ratio to the first side's in the same round."""
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    late = dict.fromkeys(sides, 0)
    load.run(server.url, [call_of(2, 0, SCHEMA)])  # waits for the vocabulary's index
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            before = server.live()["stats"]["late_masks"]
            speeds[name].append(sides[name]())
            late[name] += server.live()["stats"]["late_masks"] - before
    for name, own in speeds.items():
        ratios = sorted(speed / first for speed, first in zip(own, next(iter(speeds.values()))))
        spread = f"{median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name}: {median(own):.1f} tokens/s, {spread}; {late[name]} late masks")


def schema(server: Server, flags: argparse.Namespace) -> None:
    def speed(structure: dict[str, Any] | None) -> float:
        run = load.run(server.url, [call_of(flags.tokens, seed, structure) for seed in range(flags.streams)])
        succeeded(run.records)
        return summarise(run).output_tokens_per_second

    in_turns(server, flags.rounds, {"plain": lambda: speed(None), "under a JSON schema": lambda: speed(SCHEMA)})


def neighbour(server: Server, flags: argparse.Namespace) -> None:
    """One plain stream, beside eight choices under a grammar or beside a grammar that is being compiled."""

    async def beside(structure: dict[str, Any] | None) -> float:
        async with Client(server.url) as client:
            others = [call_of(2000, 0, structure, n=8, min_tokens=2000)] if structure else []
            tasks = [asyncio.create_task(load.drive(client, [other])) for other in others]
            run = await load.drive(client, [call_of(flags.tokens, 0)])
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        succeeded(run.records)
        return summarise(run).output_tokens_per_second

    def speed(structure: dict[str, Any] | None) -> float:
        return asyncio.run(beside(structure))

    sides = {"alone": None, "a simple grammar": SIMPLE, "an ambiguous one": AMBIGUOUS, "a compilation": SLOW_TO_COMPILE}
    in_turns(server, flags.rounds, {name: partial(speed, each) for name, each in sides.items()})


def main() -> None:
    studies = {"schema": schema, "neighbour": neighbour}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=48, help="of each reply")
    parser.add_argument("--rounds", type=int, default=5)
    flags, server_flags = parser.parse_known_args()
    with serve(flags.model, "--no-enable-prefix-caching", *server_flags) as server:
        studies[flags.study](server, flags)


if __name__ == "__main__":
    main()
