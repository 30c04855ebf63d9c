"""The front of a cluster, over a stand-in for Ray's handle. No cluster is started."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from pagemill.server.routes import BODY_PATHS
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import guarded

pytest.importorskip("ray.serve")


class Handle:
    def __init__(self):
        self.bodies, self.broadcasts = [], 0

    def options(self, **_):
        return SimpleNamespace(answer=SimpleNamespace(remote=lambda scope, body: self.bodies.append(body) or self))

    async def __aiter__(self):
        yield [{"type": "http.response.start", "status": 200, "headers": []}, {"type": "http.response.body"}]

    def cancel(self):
        pass

    def broadcast(self, method):
        self.broadcasts += 1
        return SimpleNamespace(results_async=lambda **_: asyncio.sleep(0.2, ["alive"]))


def ask(*requests):
    from pagemill.server.cluster.front import Front

    async def main():
        transport = httpx.ASGITransport(guarded(Front(handle), Settings(), BODY_PATHS))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await asyncio.gather(*(client.request(*each, content=b"{}") for each in requests))

    handle = Handle()
    assert {reply.status_code for reply in asyncio.run(main())} == {200}
    return handle


def test_a_body_goes_only_to_a_route_that_takes_one():
    assert sorted(ask(("POST", "/tokenize"), ("GET", "/v1/models"), ("POST", "/stop_profile")).bodies) == [
        b"",
        b"",
        b"{}",
    ]


def test_the_routes_without_a_key_take_no_place_in_the_queue_and_share_a_poll():
    handle = ask(("GET", "/"), ("POST", "/ping"), *[("GET", "/health")] * 10)
    assert (handle.bodies, handle.broadcasts) == ([], 1)


def test_every_replica_empties_its_prefix_cache():
    handle = ask(("POST", "/reset_prefix_cache"))
    assert (handle.bodies, handle.broadcasts) == ([], 1)
