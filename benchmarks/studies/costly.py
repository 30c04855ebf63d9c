"""Requests for the soak test that are cheap to send but expensive for the server to handle."""

import asyncio
import functools
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": [40, 41], "max_tokens": 4}
HELLO = [{"role": "user", "content": "Hi"}]
LINKS = 3000


def _chain() -> dict[str, Any]:
    links = {f"a{i}": {"type": "object", "properties": {"x": {"$ref": f"#/$defs/a{i + 1}"}}} for i in range(LINKS)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{LINKS}": {"type": "integer"}}}


def _structured(**grammar: Any) -> dict[str, Any]:
    return SHORT | {"structured_outputs": grammar}


BODIES: list[tuple[str, Callable[[], dict[str, Any]]]] = [
    (CHAT, lambda: {"messages": [{"role": "system", "content": "x" * 950}] * 16_000 + HELLO}),
    ("/tokenize", lambda: {"prompt": " " * 11_000_000}),
    (COMPLETIONS, lambda: {"prompt": [40] * 800, "n": 120, "echo": True, "logprobs": 20, "prompt_logprobs": 20}),
    (COMPLETIONS, lambda: SHORT | {"n": 128, "max_tokens": 1, "priority": -1}),
    (COMPLETIONS, lambda: SHORT | {"n": 12, "max_tokens": 40, "ignore_eos": True}),
    (COMPLETIONS, lambda: _structured(json=_chain())),
    (COMPLETIONS, lambda: _structured(regex="a?" * 100_000)),
    (
        COMPLETIONS,
        lambda: _structured(grammar="start: x\nx: x x | /[a-z ]/") | {"n": 4, "max_tokens": 60, "min_tokens": 60},
    ),
    (COMPLETIONS, lambda: _structured(choice=[f"word {i}" for i in range(5000)]) | {"prompt": [[40]] * 32}),
]
# Each entry is the start of a request that is never finished, and the status that it must get.
UNFINISHED = [
    (b"GET /health HTTP/1.1\r\nfiller: " + b"a" * 2**20, 431),
    (b"POST /health HTTP/1.1\r\ncontent-length: 16000000\r\n\r\n" + b"a" * 2**20, 405),
    (b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99000000\r\n\r\n" + b"a" * 2**20, 413),
]
KINDS = len(BODIES) + len(UNFINISHED)


@functools.cache
def body_of(kind: int) -> tuple[str, bytes]:
    route, make = BODIES[kind]
    return route, json.dumps(make()).encode()


async def send_unfinished(url: str, kind: int) -> None:
    data, status = UNFINISHED[kind - len(BODIES)]
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        writer.write(data)
        line = await asyncio.wait_for(reader.readline(), 60)
        assert line.startswith(b"HTTP/1.1 %d" % status), line
    finally:
        writer.transport.abort()
