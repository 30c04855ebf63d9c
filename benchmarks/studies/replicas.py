"""Tests two replicas of a small MODEL: prefix cache hits, health checks under full load, and the loss of one.

It runs a Ray cluster of two nodes on loopback, or with --router, two servers behind vllm-router. It exits with 1 on a
failure.
"""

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
from pagemill.benchmarks.load import Streams, with_client
from pagemill.benchmarks.studies.common import study_parser
from pagemill.benchmarks.workloads import words

FLAGS = ("--served-model-name", "m", "--kv-cache-memory-bytes", "1GiB", "--speculation", "off")
CHATS, TURNS, STREAMS = 16, 4, 12


@contextmanager
def two_nodes() -> Iterator[str]:
    # Despite its name, the second variable keeps the nodes on loopback on every operating system.
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # Without this, Ray's head node would save an auth token in its temporary home, where the other processes would not
    # find it.
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 2**27}
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray's head node queries cloud metadata services.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, ".cache").symlink_to(Path.home() / ".cache")
        with mock.patch.dict(os.environ, HOME=home):
            cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


async def later_hits(client: Client) -> float:
    """Returns the fraction of prompt tokens that hit the prefix cache, in the turns after the first."""

    async def chat(number: int) -> list[Record]:
        draw, records = random.Random(number), []
        messages = [{"role": "system", "content": words(30, random.Random(0))}]
        for _ in range(TURNS):
            messages.append({"role": "user", "content": words(80, draw)})
            records.append(await client.send(Call(list(messages), 8)))
            assert not records[-1].error, records[-1].error
            messages.append({"role": "assistant", "content": words(8, draw)})
        return records[1:]

    later = [record for records in await asyncio.gather(*map(chat, range(CHATS))) for record in records]
    return sum(record.cached_tokens for record in later) / sum(record.prompt_tokens for record in later)


async def survives(url: str, kill: Callable[[], int]) -> bool:
    """Checks that only a killed replica's streams fail. `kill` ends one, and returns how many streams it held."""
    draw = random.Random(1)

    def calls(tokens: int) -> list[Call]:
        return [Call([{"role": "user", "content": words(10, draw)}], tokens) for _ in range(STREAMS)]

    async with Client(url) as client, Streams(client, calls(1500)) as old:
        held = await asyncio.to_thread(kill)
        new = await asyncio.gather(*map(client.send, calls(8)))
        errors = [record.error for record in await asyncio.gather(*old.tasks) if record.error]
    refused = [record.error for record in new if record.error]
    print(f"the killed replica held {held} of {STREAMS} streams, and {len(errors)} were lost: {set(errors)}")
    print(f"of {STREAMS} requests sent just after, {len(refused)} failed {set(refused) or ''}")
    return len(errors) == held and not refused


async def answers_when_full(server: Server) -> bool:
    """Checks that the operational routes reach both replicas when every slot is taken and more requests wait."""
    slots, draw = 2 * server.live()["info"]["max_num_seqs"], random.Random(2)
    async with Client(server.url) as client:
        streams = Streams(client, [Call(words(4, draw), 3000) for _ in range(2 * slots)])
        while len(streams.records) < slots and not any(task.done() for task in streams.tasks):
            await asyncio.sleep(0.02)
        for path in ("health", "metrics", "live"):
            began = time.perf_counter()
            await asyncio.to_thread(fetch_text, f"{server.url}/{path}")
            print(f"/{path} of a full cluster answered in {1000 * (time.perf_counter() - began):.0f} ms")
        running = await asyncio.to_thread(running_by_replica, server)
        for task in streams.tasks:
            task.cancel()
    return sum(running.values()) == slots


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

        hits, answered = with_client(server.url, later_hits), asyncio.run(answers_when_full(server))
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
            return with_client(server.url, later_hits), asyncio.run(survives(server.url, kill))


def main() -> int:
    parser = study_parser(__doc__)
    parser.add_argument("--router", metavar="COMMAND", help="the vllm-router program")
    arguments = parser.parse_args()
    # Each engine gets one thread, because they all share this machine.
    os.environ["OMP_NUM_THREADS"] = "1"
    with serve(arguments.model, *FLAGS) as server:
        alone = with_client(server.url, later_hits)
    hits, survived = behind_router(arguments.model, arguments.router) if arguments.router else on_ray(arguments.model)
    print(f"later turns from the cache: {alone:.3f} on one replica, {hits:.3f} on two: {hits / alone:.2f} as often")
    return int(not survived or hits < 0.9 * alone)


if __name__ == "__main__":
    raise SystemExit(main())
