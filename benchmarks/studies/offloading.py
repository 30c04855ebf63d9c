"""KV offloading: the TTFT of conversations that have left the pool, its cost to other work, and its limits."""

import random
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import psutil

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Record
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.common import compare, run_study, succeeded
from pagemill.benchmarks.workloads import words

CONVERSATIONS, WORDS, REPLY_TOKENS = 8, 1980, 4
RECOMPUTED = 3  # Without a tier every later turn is as slow as the first, so only this many are timed.
PLAIN = ("--speculation", "off", "--language-model-only", "--max-model-len", "2304")
ROUNDS = 10
LIMIT_GIB = 0.125
MIB = 2**20


def turn(server: Server, conversation: int, number: int) -> Record:
    messages = [{"role": "user", "content": words(WORDS, random.Random(conversation))}]
    for _ in range(number):
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
    return succeeded(load.run(server.url, [Call(messages, REPLY_TOKENS)]).records)[0]


def settled_stats(server: Server) -> dict[str, int]:
    """Waits for the copies that are under way."""
    while (stats := server.live()["stats"])["pending_transfers"]:
        time.sleep(0.01)
    return stats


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
    """Holds conversations in turn, so each has been evicted when it goes on."""
    flags = pool_for_two(model)
    with tempfile.TemporaryDirectory() as folder:
        tiers = *flags, "--kv-offloading-size", "1", "--prefix-cache-dir", folder
        with serve(model, *flags, "--kv-offloading-size", "0") as plain, serve(model, *tiers) as offloading:
            for conversation in range(CONVERSATIONS):
                turn(plain, conversation, 0)
                turn(offloading, conversation, 0)
            recomputed = [turn(plain, conversation, 1) for conversation in range(RECOMPUTED)]
            without = median(record.ttft for record in recomputed)
            report("later turns, without a tier", recomputed, without)
            report("from host memory", [turn(offloading, each, 1) for each in range(CONVERSATIONS)], without)
        with serve(model, *tiers) as restarted:
            report("from disk, after a restart", [turn(restarted, each, 2) for each in range(CONVERSATIONS)], without)


def unshared(model: str) -> None:
    """Sends prompts that share nothing, with and without a host tier. Each is timed until its copies have ended."""
    conversations = count()

    def prompt_speed(server: Server) -> float:
        began = time.perf_counter()
        record = turn(server, next(conversations), 0)
        settled_stats(server)
        return record.prompt_tokens / (time.perf_counter() - began)

    flags = *PLAIN, "--kv-cache-memory-bytes", "128MiB", "--kv-offloading-size"
    with serve(model, *flags, "0") as plain, serve(model, *flags, str(LIMIT_GIB)) as offloading:
        variants = {"no tier": partial(prompt_speed, plain), "host tier": partial(prompt_speed, offloading)}
        # The first prompts pay for the first touch of the pool's pages and of the tier's.
        for variant in (*variants.values(), *variants.values()):
            variant()
        print(compare(ROUNDS, variants))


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
                stats = settled_stats(server)
                host = max(host, stats["host_bytes"])
                disk = max(disk, sum(file.stat().st_size for file in Path(folder).rglob("*.kv")))
                if conversation + 1 in (1, 2 * CONVERSATIONS, 10 * CONVERSATIONS):
                    print(
                        f"{conversation + 1} conversations: stored {stats['host_stored_bytes'] / MIB:.0f} MiB; "
                        f"at most {host / MIB:.1f} MiB in host memory and {disk / MIB:.1f} MiB on disk, of "
                        f"{LIMIT_GIB * 1024:g} each; the engine's RSS is {engine.memory_info().rss / MIB:.0f} MiB"
                    )


if __name__ == "__main__":
    run_study(__doc__, turns, unshared, limits)
