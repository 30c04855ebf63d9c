"""The front of a cluster, over a stand-in for Ray's handle. No cluster is started."""

import asyncio
import itertools
from types import SimpleNamespace

import httpx
import pytest

from pagemill.server.api.router import BODY_PATHS
from pagemill.server.page import markdown
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import guarded

pytest.importorskip("ray.serve")


class Handle:
    def __init__(self):
        self.bodies, self.sessions = [], []

    def options(self, session_id, **_):
        self.sessions.append(session_id)
        return SimpleNamespace(answer=SimpleNamespace(remote=lambda scope, body: self.bodies.append(body) or self))

    async def __aiter__(self):
        yield [{"type": "http.response.start", "status": 200, "headers": []}, {"type": "http.response.body"}]

    def cancel(self):
        pass


class Switchboard:
    """Answers once every request has reached the front end, so that their polls overlap."""

    def __init__(self, **answers):
        self.all_arrived = asyncio.Event()
        self.asked, self._answers = [], answers
        self.ask_all = self.ask_any = self

    async def remote(self, query):
        self.asked.append(query)
        await self.all_arrived.wait()
        return self._answers[query]


def ask(*requests, switchboard=None):
    from pagemill.server.cluster.front import Front

    async def counting(scope, receive, send):
        if next(arrivals) == len(requests) and switchboard:
            switchboard.all_arrived.set()
        await front(scope, receive, send)

    async def main():
        transport = httpx.ASGITransport(guarded(counting, Settings(), {*BODY_PATHS, markdown.PATH}))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await asyncio.gather(*(client.request(*each, content=b"{}") for each in requests))

    handle, arrivals = Handle(), itertools.count(1)
    front = Front(handle, switchboard)
    return asyncio.run(main()), handle.bodies


def test_a_body_goes_only_to_a_route_that_takes_one():
    replies, bodies = ask(("POST", "/tokenize"), ("GET", "/v1/models"), ("POST", "/stop_profile"))
    assert all(reply.is_success for reply in replies) and sorted(bodies) == [b"", b"", b"{}"]


def test_the_turns_of_a_messages_conversation_are_routed_together():
    from pagemill.server.cluster.front import Front

    def post(turn, *texts, key="sesame"):
        messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts)]
        body = {"system": f"x-anthropic-billing-header: cch={turn};", "messages": messages}
        return asyncio.run(client.post("/v1/messages?beta=true", json=body, headers={"x-api-key": key}))

    handle = Handle()
    transport = httpx.ASGITransport(guarded(Front(handle, None), Settings(api_key=["sesame"]), BODY_PATHS))
    client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
    assert post(1, "a").is_success and post(2, "a", "b", "c").is_success and post(1, "d").is_success
    first, second, other = handle.sessions
    assert first == second != other
    assert post(1, "a", key="wrong").json()["type"] == "error"


def test_an_operators_routes_take_no_place_in_the_queue_and_share_a_poll():
    readings = {"a": {"status": "engine down"}, "b": {"status": "live"}}
    board = Switchboard(ready=True, metrics={"a": []}, reading=readings)
    replies, bodies = ask(*[("GET", path) for path in ("/live", "/", "/metrics", *["/health"] * 10)], switchboard=board)
    assert all(reply.is_success for reply in replies)
    assert (bodies, sorted(board.asked)) == ([], ["metrics", "reading", "ready"])
    assert replies[0].json() == {"status": "live", "replica": "b"}


def test_the_front_end_renders_the_live_pages_markdown_itself():
    [reply], bodies = ask(("POST", markdown.PATH))
    assert (reply.json()["blocks"], bodies) == (["<p>{}</p>\n"], [])


def test_a_cluster_with_no_engine_is_not_healthy():
    replies, _ = ask(("GET", "/health"), ("GET", "/live"), switchboard=Switchboard(ready=False, reading={}))
    assert [reply.status_code for reply in replies] == [503, 503]
