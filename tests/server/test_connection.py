"""The limits on HTTP itself, over real sockets on loopback, with the limits made small."""

import asyncio
import contextlib
import json
import os
import random
import socket
from types import SimpleNamespace

import pytest
import uvloop
from starlette.requests import Request
from starlette.responses import Response

from pagemill.server.settings import Settings
from pagemill.server.transport import budget, connection, hosting, middleware

ROUTE = "/v1/completions"
KEY = "authorization: Bearer sesame"


def head(*headers, method="POST", path=ROUTE):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "host: localhost", *headers, "", ""]).encode()


def post(size, *headers, sent=None, path=ROUTE):
    return head(KEY, f"content-length: {size}", *headers, path=path) + b"x" * (size if sent is None else sent)


HEALTH = head(method="GET", path="/health")


class Client:
    def __init__(self, reader, writer):
        self.reader, self.send, self.close = reader, writer.write, writer.transport.abort

    async def reply(self):
        lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        size = next(int(line.partition(":")[2]) for line in lines if line.startswith("content-length"))
        return int(lines[0].split()[1]), await self.reader.readexactly(size)

    async def refusal(self):
        status, body = await self.reply()
        assert await self.rest() == b""
        return status, json.loads(body)["error"]["code"]

    async def rest(self):
        with contextlib.suppress(ConnectionResetError):
            return await self.reader.read()
        return b""


class Site:
    """Answers with the size of the body that it was given. The header `wait` blocks it, and `size` pads a reply."""

    def __init__(self):
        self.clients, self.waiting, self.release = [], 0, asyncio.Event()

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        size = len(await request.body())
        if "wait" in request.headers:
            self.waiting += 1
            try:
                await self.release.wait()
            finally:
                self.waiting -= 1
        await Response(str(size).ljust(int(request.headers.get("size", 0))))(scope, receive, send)

    async def open(self, data=b""):
        self.clients.append(client := Client(*await asyncio.open_connection("127.0.0.1", self.port)))
        client.send(data)
        return client

    async def ask(self, data):
        return await (await self.open(data)).reply()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def run(monkeypatch, caplog):
    """Runs a scenario against a server, and then checks that its budgets were all released."""

    def run(scenario, max_body_bytes=2**20, **limits):
        for name, value in limits.items():
            [module] = [each for each in (connection, middleware, hosting) if hasattr(each, name)]
            monkeypatch.setattr(module, name, value)
        site = Site()
        site.budgets = connection.Budgets(max_body_bytes)
        monkeypatch.setattr(hosting, "Budgets", lambda _: site.budgets)
        monkeypatch.setattr(hosting.gc, "freeze", lambda: None)
        settings = Settings(api_key=["sesame"], max_body_bytes=max_body_bytes)

        async def main():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                site.port = listener.getsockname()[1]
                server = asyncio.create_task(hosting.host(site, SimpleNamespace(), settings, listener, "a site"))
                try:
                    async with asyncio.timeout(30):
                        await scenario(site)
                        for client in site.clients:
                            client.close()
                        await until(lambda: not any(each.used for each in vars(site.budgets).values()))
                        await until(lambda: not site.waiting)
                finally:
                    server.cancel()

        uvloop.run(main())
        assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []

    return run


def test_a_head_may_have_exactly_the_limit(run):
    def padded(size):
        return head(f"cookie: {'a' * (size - len(head('cookie: ', path='/health')))}", path="/health")

    async def scenario(site):
        client = await site.open()
        for _ in range(2):
            client.send(padded(2**16))
            assert await client.reply() == (200, b"0")
        client.send(padded(2**16 + 1))
        assert await client.refusal() == (431, "headers_too_large")

    run(scenario)


CHUNKED = head(KEY, "transfer-encoding: chunked")
REFUSED = {
    "an endless header": (head()[:-2] + b"a: " + b"a" * 2**22, 431),
    "an endless path": (b"GET /" + b"a" * 2**20, 431),
    "endless blank lines": (b"\r\n" * 2**20, 431),
    "many headers": (head(*["a: b"] * 256), 431),
    "endless trailers": (CHUNKED + b"1\r\nx\r\n0\r\n" + b"a: b\r\n" * 2**16, 431),
    "an endless chunk extension": (CHUNKED + b"1;" + b"a" * 2**20, 431),
    "many chunks": (CHUNKED + b"1\r\nx\r\n" * 101, 413),
    "no HTTP": (b"\x16\x03\x01", 400),
    "a bad chunk": (CHUNKED + b"x\r\n", 400),
}


@pytest.mark.parametrize("name", REFUSED)
def test_framing_beyond_its_limit_gets_an_error_in_json(run, name):
    async def scenario(site):
        data, status = REFUSED[name]
        assert (await (await site.open(data)).refusal())[0] == status
        assert await site.ask(CHUNKED + b"2\r\nxx\r\n" * 99 + b"0\r\na: b\r\n\r\n") == (200, b"198")

    run(scenario, MAX_CHUNKS=100)


H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAAAAIAAAAA")


def test_an_offer_to_upgrade_is_declined_and_its_body_kept(run):
    async def scenario(site):
        chunked = head(KEY, "transfer-encoding: chunked", *H2C) + b"2\r\nxx\r\n0\r\n\r\n"
        client = await site.open(post(5, *H2C) + head(*H2C, method="GET", path="/health") + chunked + post(2**18, *H2C))
        assert [await client.reply() for _ in range(4)] == [(200, b"%d" % size) for size in (5, 0, 2, 2**18)]
        client.send(post(3, "connection: upgrade, close", "upgrade: websocket", sent=0))
        # The connection stops counting as waiting once its head has been read.
        await until(lambda: not site.budgets.waiting.used)
        client.send(b"xxx")
        assert (await client.reply(), await client.rest()) == ((200, b"3"), b"")
        assert (await site.ask(head("content-length: 1", *H2C) + b"x"))[0] == 401
        assert (await site.ask(head(*H2C, method="CONNECT")))[0] == 401

    run(scenario)


def test_every_refusal_on_anthropics_routes_has_anthropics_shape(run):
    async def scenario(site):
        path = "/v1/messages?beta=true"
        refused = {
            "authentication_error": head("x-api-key: wrong", path=path),
            "request_too_large": post(2**21, sent=0, path="/v1/messages/count_tokens"),
            "invalid_request_error": head(*["a: b"] * 256, path=path),
            "timeout_error": post(9, sent=1, path=path),
        }
        for kind, data in refused.items():
            body = json.loads((await site.ask(data))[1])
            assert (body["type"], body["error"]["type"]) == ("error", kind)
        assert await site.ask(head("x-api-key: sesame", "content-length: 1", path=path) + b"x") == (200, b"1")

    run(scenario, ARRIVAL_SECONDS=0.3)


def test_a_request_must_arrive_in_time_but_its_reply_may_take_any(run):
    async def scenario(site):
        patient = await site.open(post(1, "wait: 1") + b"\r\n" + HEALTH[:9])
        idle, blank = await site.open(), await site.open(HEALTH)
        assert (await blank.reply())[0] == 200
        blank.send(b"\r\n")
        for late in [await site.open(data) for data in (HEALTH[:-2], post(100, sent=99))]:
            assert await late.refusal() == (408, "request_timeout")
        assert await idle.rest() == await blank.rest() == b""
        site.release.set()
        assert await patient.reply() == (200, b"1")

    run(scenario, ARRIVAL_SECONDS=0.3, KEEP_ALIVE=0.5)


def test_a_body_earns_time_as_it_comes_unless_it_is_discarded(run):
    async def scenario(site):
        steady = await site.open(post(2**20, sent=2**20 - 1))
        unread = await site.open(post(2**20, sent=0, path="/health"))
        assert await unread.reply() == (200, b"0")
        unread.send(b"x" * (2**20 - 1))
        assert await unread.rest() == b""
        steady.send(b"x")
        assert await steady.reply() == (200, b"1048576")

    run(scenario, ARRIVAL_SECONDS=0.3)


@pytest.mark.parametrize(("path", "status"), [("/health", 200), ("/", 200), (ROUTE, 401)])
def test_no_body_is_held_for_a_client_without_the_key(run, path, status):
    async def scenario(site):
        client = await site.open(head("content-length: 1000000", path=path) + b"x" * 999_999)
        assert (await client.reply())[0] == status and site.budgets.unfinished.used == 0
        client.send(b"x" + HEALTH)
        assert await client.reply() == (200, b"0")

    run(scenario)


EXPECT = "expect: 100-continue"
EARLY = {
    401: head("content-length: 1000000", EXPECT),
    413: post(2**21, EXPECT, sent=0),
}


@pytest.mark.parametrize("sent", [0, 999_999], ids=["the client waits", "the client does not wait"])
@pytest.mark.parametrize("status", EARLY)
def test_a_refusal_before_100_continue_ends_the_connection_and_says_so(run, status, sent):
    async def scenario(site):
        client = await site.open(EARLY[status] + b"x" * sent)
        reply = await client.reader.read()
        assert reply.startswith(b"HTTP/1.1 %d" % status) and b"connection: close\r\n" in reply and reply.endswith(b"}")

    run(scenario, ARRIVAL_SECONDS=600)


def test_a_connection_stays_open_after_100_continue(run):
    async def scenario(site):
        client = await site.open()
        for _ in range(2):
            client.send(post(3, EXPECT, sent=0))
            assert await client.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
            client.send(b"xxx")
            assert await client.reply() == (200, b"3")

    run(scenario)


def test_stalled_uploads_are_evicted_for_a_new_one_and_a_small_one_is_spared(run):
    async def scenario(site):
        small = await site.open(post(10, sent=9))
        stalled = [await site.open(post(2**20, sent=2**20 - 100)) for _ in range(3)]
        await until(lambda: site.budgets.unfinished.used == 3 * (2**20 - 100) + 9)
        assert await site.ask(post(2**20)) == (200, b"1048576")
        assert await stalled[0].refusal() == (429, "too_many_bodies")
        small.send(b"x")
        assert await small.reply() == (200, b"10")

    run(scenario, UNFINISHED_BYTES=0, UNFINISHED_BODIES=3)


def test_half_sent_heads_are_evicted_and_evict_no_upload(run):
    async def scenario(site):
        upload = await site.open(post(2**20, sent=2**20 - 1))
        await until(lambda: site.budgets.unfinished.used)
        first = await site.open(HEALTH[:-2])
        await until(lambda: site.budgets.waiting.used > 2**14)
        for _ in range(40):
            await site.open(HEALTH[:-2])
        assert await first.refusal() == (429, "too_many_waiting")
        upload.send(b"x")
        assert (await upload.reply())[0] == (await site.ask(HEALTH))[0] == 200

    run(scenario, WAITING_BYTES=16 * 2**14)


def test_open_requests_bound_large_bodies_and_never_keep_out_a_small_one(run):
    async def scenario(site):
        held = [await site.open(post(2**20, "wait: 1")) for _ in range(2)]
        await until(lambda: site.waiting == 2)
        assert [(await site.ask(post(size)))[0] for size in (2**17 + 1, 2**17)] == [429, 200]
        held[0].close()
        await until(lambda: site.waiting == 1)
        assert (await site.ask(post(2**20)))[0] == 200

    run(scenario, OPEN_BYTES=0, OPEN_BODIES=2)


def test_unread_replies_are_evicted_for_one_that_is_read(run):
    async def scenario(site):
        deaf = await site.open(post(0, f"size: {2**25}"))
        await until(lambda: site.budgets.unread.used)
        assert len((await site.ask(post(0, f"size: {2**25}")))[1]) == 2**25 > len(await deaf.rest())

    run(scenario, UNREAD_BYTES=40 * 2**20)


def test_pipelining_works_within_its_limit_and_ends_with_its_connection(run):
    async def scenario(site):
        client = await site.open(b"".join(post(size) for size in range(32)))
        assert [int((await client.reply())[1]) for _ in range(32)] == list(range(32))
        client.send(post(0, "wait: 1"))
        await until(lambda: site.waiting)
        client.send(HEALTH * 32)
        assert await client.rest() == b""
        await until(lambda: not site.waiting)

    run(scenario)


def test_a_budget_evicts_by_bytes_times_seconds(monkeypatch):
    evicted = []
    held = budget.Budget(1000, evicted.append)
    for now, holder, size in [(0, "old and small", 10), (50, "stalled", 300), (99, "quick", 600), (100, "new", 100)]:
        monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda now=now: now))
        held.add(holder, size)
    assert (evicted, held.used) == (["stalled"], 710)


def test_damaged_requests_are_answered_or_dropped_and_leave_nothing_behind(run):
    draw = random.Random(0)
    whole = [HEALTH, post(5), post(3, "expect: 100-continue"), CHUNKED + b"2\r\nxx\r\n0\r\na: b\r\n\r\n"]
    whole += [post(2, "connection: upgrade", "upgrade: h2c"), post(2, "connection: close"), head(path="http://a")]
    splinters = [b"", b"\r\n", b"\0", b"\xff", b"%", b":", b" ", b"9" * 20, b"-1", b"*"]

    async def one(site):
        data = bytearray(b"".join(draw.choices(whole, k=draw.randint(1, 3))))
        for at in draw.choices(range(len(data)), k=draw.randint(0, 2)):
            data[at : at + draw.randint(0, 3)] = draw.choice(splinters)
        cut = draw.randrange(len(data))
        client = await site.open(bytes(data[:cut]))
        await asyncio.sleep(0.01)
        client.send(bytes(data[cut:]))
        assert b"HTTP/1.1 5" not in await client.rest()
        client.close()

    async def scenario(site):
        for _ in range(1 + int(os.environ.get("FUZZ_EXAMPLES", 0)) // 100):
            await asyncio.gather(*(one(site) for _ in range(100)))
        assert await site.ask(post(7)) == (200, b"7")

    run(scenario, ARRIVAL_SECONDS=0.3, KEEP_ALIVE=0.3)
