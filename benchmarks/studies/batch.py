"""Compares `pagemill run-batch` with sending the same file over HTTP, and checks how its memory scales.

Use a tiny MODEL, so that the overhead outside the engine shows. Time is counted from the first reply to the last.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import psutil

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import environment, serve
from pagemill.benchmarks.studies.common import interleave, run_study, spread

LINES, ROUNDS, SLOTS = 2000, 4, 32
# The HTTP client keeps as many requests open as run-batch does.
OPEN = 2 * SLOTS + 32
FLAGS = ("--max-num-seqs", str(SLOTS), "--kv-cache-memory-bytes", "64MiB", "--max-model-len", "1024")
WORDS = ["river", "mill", "page", "stone", "light", "water", "wheel", "grain", "bridge", "town"]


class Cost(NamedTuple):
    seconds: float
    # The CPU time is summed over the engine, the server and the client.
    cpu_seconds: float
    # These are the peak resident sizes of run-batch and of its engine.
    peak_bytes: tuple[int, ...] = ()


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
        # The inode changes when run-batch finishes and replaces the output with a sorted file.
        while out.stat().st_ino == inode and run.poll() is None:
            for index, process in enumerate(processes):
                with suppress(psutil.NoSuchProcess):
                    peaks[index] = max(peaks[index], process.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        # The engine has exited by now, so its CPU time is included in its parent's.
        spent = 0.0 if run.returncode else cpu_seconds(processes[:1]) - before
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
    with tempfile.TemporaryDirectory() as folder:
        write_requests(source := Path(folder, "in.jsonl"), LINES)
        variants = {"HTTP": partial(through_http, model, source), "run-batch": partial(through_batch, model, source)}
        costs = interleave(ROUNDS, variants)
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
    run_study(__doc__, speed, memory)
