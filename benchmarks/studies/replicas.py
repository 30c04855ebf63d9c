"""Two replicas beside one: later chat turns' cache hits, a full cluster's health, and what a killed replica costs.

Runs a Ray cluster of two nodes on loopback, or with --router, two servers behind vllm-router. Exits 1 on a fault.
"""

import argparse
import asyncio
import os
import random
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil

from pagemill.benchmarks.client import Call, Client, Record
from pagemill.benchmarks.launch import Server, fetch_text, launch, serve
from pagemill.benchmarks.workloads import words

FLAGS = ("--served-model-name", "m", "--kv-cache-memory-bytes", "1GiB", "--speculation", "off")
CHATS, TURNS, STREAMS = 16, 4, 12


@contextmanager
def two_nodes() -> Iterator[str]:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second: loopback
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # or the head keeps one in its home, which nobody else shares
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 2**27}
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks cloud metadata services where it is
        Path(home, ".cache").symlink_to(Path.home() / ".cache")
        with mock.patch.dict(os.environ, HOME=home):
            cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


async def later_hits(url: str) -> float:
    """The share of the prompt tokens, in turns after the first, that came from the cache."""

    async def chat(number: int) -> list[Record]:
        draw, records = random.Random(number), []
        messages = [{"role": "system", "content": words(30, random.Random(0))}]
        for _ in range(TURNS):
            messages.append({"role": "user", "content": words(80, draw)})
            records.append(await client.send(Call(list(messages), 8)))
            assert not records[-1].error, records[-1].error
            messages.append({"role": "assistant", "content": words(8, draw)})
        return records[1:]

    async with Client(url) as client:
        later = [record for records in await asyncio.gather(*map(chat, range(CHATS))) for record in records]
    return sum(record.cached_tokens for record in later) / sum(record.prompt_tokens for record in later)


async def survives(url: str, kill: Callable[[], int]) -> bool:
    """`kill` ends a replica, and gives the number of streams that it held."""
    draw = random.Random(1)

    def send(tokens: int, begun: set[int]) -> asyncio.Task[Record]:
        call = Call([{"role": "user", "content": words(10, draw)}], tokens)
        return asyncio.create_task(client.send(call, on_chunk=lambda record: begun.add(id(record))))

    async with Client(url) as client:
        begun: set[int] = set()
        old = [send(1500, begun) for _ in range(STREAMS)]
        while len(begun) < STREAMS and not any(task.done() for task in old):
            await asyncio.sleep(0.02)
        held = await asyncio.to_thread(kill)
        new = await asyncio.gather(*(send(8, set()) for _ in range(STREAMS)))
        errors = [record.error for record in await asyncio.gather(*old) if record.error]
    refused = [record.error for record in new if record.error]
    print(f"the killed replica held {held} of {STREAMS} streams, and {len(errors)} were lost: {set(errors)}")
    print(f"of {STREAMS} requests sent just after, {len(refused)} failed {set(refused) or ''}")
    return len(errors) == held and not refused


async def answers_when_full(server: Server) -> bool:
    """With every seat taken and more requests waiting, an operator's routes must still reach both replicas."""
    seats, draw, begun = 2 * server.live()["info"]["max_num_seqs"], random.Random(2), set()
    async with Client(server.url) as client:
        calls = [Call(words(4, draw), 3000) for _ in range(2 * seats)]
        tasks = [asyncio.create_task(client.send(call, on_chunk=lambda each: begun.add(id(each)))) for call in calls]
        while len(begun) < seats and not any(task.done() for task in tasks):
            await asyncio.sleep(0.02)
        for path in ("health", "metrics", "live"):
            began = time.perf_counter()
            await asyncio.to_thread(fetch_text, f"{server.url}/{path}")
            print(f"/{path} of a full cluster answered in {1000 * (time.perf_counter() - began):.0f} ms")
        running = await asyncio.to_thread(running_by_replica, server)
        for task in tasks:
            task.cancel()
    return sum(running.values()) == seats


def running_by_replica(server: Server) -> dict[str, int]:
    found = re.findall(
        r'^vllm:num_requests_running\{.*replica="(\w+)"\} (\d+)', fetch_text(f"{server.url}/metrics"), re.M
    )
    return {replica: int(count) for replica, count in found}


def on_ray(model: str) -> tuple[float, bool]:
    with two_nodes() as address, serve(model, *FLAGS, "--replicas", "2", "--ray-address", address) as server:

        def kill() -> int:
            before = running_by_replica(server)
            ours = psutil.Process().children(recursive=True)
            next(each for each in ours if "pagemill.engine.process" in each.cmdline()).parent().kill()
            while len(after := running_by_replica(server)) == 2:
                time.sleep(0.05)
            return sum(count for replica, count in before.items() if replica not in after)

        hits, answered = asyncio.run(later_hits(server.url)), asyncio.run(answers_when_full(server))
        survived = asyncio.run(survives(server.url, kill))
        deadline = time.monotonic() + 120
        while not (replaced := len(running_by_replica(server)) == 2) and time.monotonic() < deadline:
            time.sleep(1)
        print("Ray replaced it" if replaced else "Ray did not replace it")
    return hits, answered and survived and replaced


def behind_router(model: str, router: str) -> tuple[float, bool]:
    with serve(model, *FLAGS) as first, serve(model, *FLAGS) as second:

        def kill() -> int:
            held = int(first.metrics()["vllm:num_requests_running"])
            psutil.Process(first.pid).kill()
            return held

        command = [router, "--worker-urls", first.url, second.url, "--policy", "cache_aware"]
        with launch([*command, "--host", "127.0.0.1", "--port", "{port}"]) as server:
            return asyncio.run(later_hits(server.url)), asyncio.run(survives(server.url, kill))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a small one")
    parser.add_argument("--router", metavar="COMMAND", help="the vllm-router program")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the engines share this machine
    with serve(arguments.model, *FLAGS) as server:
        alone = asyncio.run(later_hits(server.url))
    hits, survived = behind_router(arguments.model, arguments.router) if arguments.router else on_ray(arguments.model)
    print(f"later turns from the cache: {alone:.3f} on one replica, {hits:.3f} on two: {hits / alone:.2f} as often")
    return int(not survived or hits < 0.9 * alone)


if __name__ == "__main__":
    raise SystemExit(main())
