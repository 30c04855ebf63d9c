"""`pagemill run-batch` against the same file sent over HTTP, and its memory with ten times the lines.

Use a tiny MODEL, so that the work around the engine shows. The clock runs from the first reply to the last one on disk.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import psutil

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import environment, serve
from pagemill.benchmarks.studies.turns import choose, spread

LINES, ROUNDS, SEATS = 2000, 4, 32
OPEN = 2 * SEATS + 32  # as many as run-batch keeps open
FLAGS = ("--max-num-seqs", str(SEATS), "--kv-cache-memory-bytes", "64MiB", "--max-model-len", "1024")
WORDS = ["river", "mill", "page", "stone", "light", "water", "wheel", "grain", "bridge", "town"]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the engine, the server and the client
    peak_bytes: tuple[int, ...] = ()  # resident, of run-batch and of its engine


def write_requests(path: Path, count: int) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            messages = [{"role": "user", "content": " ".join(chance.choices(WORDS, k=chance.randint(4, 16)))}]
            body = {"messages": messages, "max_tokens": chance.randint(4, 12), "ignore_eos": True, "seed": index}
            print(json.dumps({"custom_id": str(index), "url": "/v1/chat/completions", "body": body}), file=file)


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children()]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def through_batch(model: str, source: Path) -> Cost:
    out = source.with_suffix(".out")
    out.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pagemill.server", "run-batch", model, "-i", str(source), "-o", str(out)]
    with subprocess.Popen(
        [*command, *FLAGS, "--log-level", "error"], stderr=subprocess.DEVNULL, env=environment()
    ) as run:
        while not (out.exists() and out.stat().st_size):
            if run.poll() is not None:
                raise BenchError(f"This failed: {' '.join(command)}")
            time.sleep(0.02)
        began, processes, inode = time.perf_counter(), family(run.pid), out.stat().st_ino
        before, peaks = cpu_seconds(processes), [0] * len(processes)
        while out.stat().st_ino == inode and run.poll() is None:  # the sorted file takes its place
            for index, process in enumerate(processes):
                try:
                    peaks[index] = max(peaks[index], process.memory_info().rss)
                except psutil.NoSuchProcess:
                    continue
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        spent = 0.0 if run.returncode else cpu_seconds(processes[:1]) - before  # its engine has ended, and counts in it
    with out.open() as records:
        if run.returncode or any(json.loads(record)["error"] for record in records):
            raise BenchError("run-batch did not answer every line.")
    return Cost(seconds, spent, tuple(peaks))


def through_http(model: str, source: Path) -> Cost:
    async def send_all() -> Cost:
        first: list[tuple[float, float]] = []

        async def send() -> None:
            for request in map(json.loads, lines):
                async with session.post(request["url"], json=request["body"]) as reply:
                    out.write(await reply.read() + b"\n")
                if not first:
                    first.append((time.perf_counter(), cpu_seconds(processes) + time.process_time()))

        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            await asyncio.gather(*(send() for _ in range(OPEN)))
        return Cost(time.perf_counter() - first[0][0], cpu_seconds(processes) + time.process_time() - first[0][1])

    with (
        serve(model, *FLAGS, "--log-level", "error") as server,
        source.open() as lines,
        source.with_suffix(".out").open("wb") as out,
    ):
        processes = family(server.pid)
        return asyncio.run(send_all())


def speed(model: str) -> None:
    sides = {"HTTP": through_http, "run-batch": through_batch}
    costs: dict[str, list[Cost]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as folder:
        write_requests(source := Path(folder, "in.jsonl"), LINES)
        for turn in range(ROUNDS):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                costs[name].append(sides[name](model, source))
    for measure in ("seconds", "cpu_seconds"):
        http, batch = ([getattr(cost, measure) for cost in own] for own in costs.values())
        ratios = [ours / theirs for ours, theirs in zip(batch, http)]
        print(f"{measure}: HTTP {median(http):.1f}, run-batch {median(batch):.1f}; {spread(ratios)}")


def memory(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for count in (LINES, 10 * LINES):
            write_requests(source := Path(folder, "in.jsonl"), count)
            own, engine = (size / 2**20 for size in through_batch(model, source).peak_bytes)
            print(f"{count:,} lines: run-batch {own:.1f} MiB, its engine {engine:.1f} MiB")


if __name__ == "__main__":
    choose(__doc__, speed, memory)
