"""KV offloading: the TTFT of conversations that have left the pool, its cost to other work, and its limits."""

import random
import tempfile
from pathlib import Path
from statistics import median

import psutil

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Record
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.common import run_study, spread, succeeded
from pagemill.benchmarks.workloads import words

CONVERSATIONS, WORDS, REPLY_TOKENS = 8, 1980, 4
RECOMPUTED = 3  # Without a tier every later turn is as slow as the first, so only this many are timed.
PLAIN = ("--speculation", "off", "--language-model-only", "--max-model-len", "2304")
LIMIT_GIB = 0.125
MIB = 2**20


def turn(server: Server, conversation: int, number: int) -> Record:
    messages = [{"role": "user", "content": words(WORDS, random.Random(conversation))}]
    for _ in range(number):
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
    return succeeded(load.run(server.url, [Call(messages, REPLY_TOKENS)]).records)[0]


def pool_for_two(model: str) -> tuple[str, ...]:
    """Returns the flags for a pool that holds the KV and the snapshots of two conversations, and one live state."""
    with serve(model, *PLAIN, "--load-format", "dummy") as server:
        info = server.live()["info"]
    blocks = 2 * (2048 // info["block_tokens"] + 1) + 3 * info["state_blocks"]
    return *PLAIN, "--kv-cache-memory-bytes", str((blocks + 1) * info["block_bytes"])


def report(name: str, records: list[Record], without: float) -> None:
    ttfts = [record.ttft for record in records]
    cached = sum(record.cached_tokens for record in records) / sum(record.prompt_tokens for record in records)
    times = f"{without / median(ttfts):.1f} times lower"
    print(f"{name}: TTFT {median(ttfts):.3f} s ({min(ttfts):.3f} to {max(ttfts):.3f}), {times}, {cached:.0%} cached")


def turns(model: str) -> None:
    """Holds conversations in turn, so each has been evicted when it goes on. Their first turns share nothing."""
    flags = pool_for_two(model)
    with tempfile.TemporaryDirectory() as folder:
        tiers = *flags, "--kv-offloading-size", "1", "--prefix-cache-dir", folder
        with serve(model, *flags, "--kv-offloading-size", "0") as plain, serve(model, *tiers) as offloading:
            speeds = []
            for conversation in range(CONVERSATIONS):
                # The order alternates, so that machine noise affects both alike.
                order = (plain, offloading) if conversation % 2 else (offloading, plain)
                records = {server: turn(server, conversation, 0) for server in order}
                seconds = {server: record.ended - record.sent for server, record in records.items()}
                speeds.append(seconds[plain] / seconds[offloading])
            print(f"first turns of {records[plain].prompt_tokens} tokens: with both tiers, {spread(speeds)} as fast")
            recomputed = [turn(plain, conversation, 1) for conversation in range(RECOMPUTED)]
            without = median(record.ttft for record in recomputed)
            report("later turns, without a tier", recomputed, without)
            report("from host memory", [turn(offloading, each, 1) for each in range(CONVERSATIONS)], without)
        with serve(model, *tiers) as restarted:
            report("from disk, after a restart", [turn(restarted, each, 2) for each in range(CONVERSATIONS)], without)


def limits(model: str) -> None:
    """Holds ten times as many conversations with small tiers. Use a small model."""
    flags, size = pool_for_two(model), str(LIMIT_GIB)
    with tempfile.TemporaryDirectory() as folder:
        tiers = "--kv-offloading-size", size, "--prefix-cache-dir", folder, "--prefix-cache-size", size
        with serve(model, *flags, *tiers) as server:
            engine = max(psutil.Process(server.pid).children(), key=lambda child: child.memory_info().rss)
            host = disk = 0
            for conversation in range(10 * CONVERSATIONS):
                turn(server, conversation, 0)
                while (stats := server.live()["stats"])["pending_transfers"]:
                    pass
                host = max(host, stats["host_bytes"])
                disk = max(disk, sum(file.stat().st_size for file in Path(folder).rglob("*.kv")))
                if conversation + 1 in (1, 2 * CONVERSATIONS, 10 * CONVERSATIONS):
                    print(
                        f"{conversation + 1} conversations: stored {stats['host_stored_bytes'] / MIB:.0f} MiB; "
                        f"at most {host / MIB:.1f} MiB in host memory and {disk / MIB:.1f} MiB on disk, of "
                        f"{LIMIT_GIB * 1024:g} each; the engine's RSS is {engine.memory_info().rss / MIB:.0f} MiB"
                    )


if __name__ == "__main__":
    run_study(__doc__, turns, limits)
