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
from pathlib import Path

import aiohttp
import psutil

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import environment, serve
from pagemill.benchmarks.studies.common import compare, run_study

LINES, ROUNDS, SLOTS = 2000, 4, 32
# The HTTP client keeps as many requests open as run-batch does.
OPEN = 2 * SLOTS + 32
FLAGS = ("--max-num-seqs", str(SLOTS), "--kv-cache-memory-bytes", "64MiB", "--max-model-len", "1024")
QUIET = ("--log-level", "error")
WORDS = ["river", "mill", "page", "stone", "light", "water", "wheel", "grain", "bridge", "town"]


def write_requests(path: Path, count: int) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            messages = [{"role": "user", "content": " ".join(chance.choices(WORDS, k=chance.randint(4, 16)))}]
            body = {"messages": messages, "max_tokens": chance.randint(4, 12), "ignore_eos": True, "seed": index}
            print(json.dumps({"custom_id": str(index), "url": "/v1/chat/completions", "body": body}), file=file)


def through_batch(model: str, source: Path) -> tuple[float, list[int]]:
    """Returns the seconds taken, and the peak resident bytes of run-batch and of its engine."""
    out = source.with_suffix(".out")
    out.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pagemill.server", "run-batch", model, "-i", str(source), "-o", str(out)]
    with subprocess.Popen([*command, *FLAGS, *QUIET], stderr=subprocess.DEVNULL, env=environment()) as run:
        while not (out.exists() and out.stat().st_size):
            if run.poll() is not None:
                raise BenchError(f"This failed: {' '.join(command)}")
            time.sleep(0.02)
        began, inode, parent = time.perf_counter(), out.stat().st_ino, psutil.Process(run.pid)
        peaks = dict.fromkeys([parent, *parent.children()], 0)
        # The inode changes when run-batch finishes and replaces the output with a sorted file.
        while out.stat().st_ino == inode and run.poll() is None:
            for process, peak in peaks.items():
                with suppress(psutil.NoSuchProcess):
                    peaks[process] = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - began
    with out.open() as records:
        if run.returncode or any(json.loads(record)["error"] for record in records):
            raise BenchError("run-batch did not answer every line.")
    return seconds, list(peaks.values())


async def through_http(model: str, source: Path) -> float:
    replied: list[float] = []

    async def send() -> None:
        for request in map(json.loads, lines):
            async with session.post(request["url"], json=request["body"]) as reply:
                out.write(await reply.read() + b"\n")
            replied.append(time.perf_counter())

    with serve(model, *FLAGS, *QUIET) as server, source.open() as lines, source.with_suffix(".out").open("wb") as out:
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            await asyncio.gather(*(send() for _ in range(OPEN)))
    return replied[-1] - replied[0]


def speed(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_requests(source := Path(folder, "in.jsonl"), LINES)
        variants = {
            "HTTP": lambda: asyncio.run(through_http(model, source)),
            "run-batch": lambda: through_batch(model, source)[0],
        }
        print(compare(ROUNDS, variants, "s"))


def memory(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for count in (LINES, 10 * LINES):
            write_requests(source := Path(folder, "in.jsonl"), count)
            own, engine = (size / 2**20 for size in through_batch(model, source)[1])
            print(f"{count:,} lines: run-batch {own:.1f} MiB, its engine {engine:.1f} MiB")


if __name__ == "__main__":
    run_study(__doc__, speed, memory)
