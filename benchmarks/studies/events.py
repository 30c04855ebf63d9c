"""The events a second that the HTTP process can deliver to 256 streams, beside a bare FastAPI endpoint.

The rate is per second of the process's own CPU time. Behind an engine that outruns it, one write carries all that has
arrived for a stream: that is its capacity. Behind a slow one, each token has its own write, which wakes the client.
"""

import argparse
import asyncio
import json
import statistics
import sys
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import psutil
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server, launch, serve

CHUNK = b"data: %s\n\n" % json.dumps({"choices": [{"delta": {"content": "x" * 150}}]}).encode()


def bare_app() -> FastAPI:
    app = FastAPI()
    app.get("/health")(lambda: None)

    @app.post("/v1/{route:path}")
    async def stream(request: Request) -> StreamingResponse:
        count = (await request.json())["max_tokens"]

        async def chunks() -> AsyncIterator[bytes]:
            for _ in range(count):
                await asyncio.sleep(0)  # or the streams would run one after another
                yield CHUNK

        return StreamingResponse(chunks(), media_type="text/event-stream")

    return app


async def events_of(url: str, route: str, body: bytes) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    reply = await reader.read()
    writer.close()
    if not reply.startswith(b"HTTP/1.1 200"):
        raise BenchError(reply.decode(errors="replace")[:500])
    return reply.count(b"data: {")


async def measure(server: Server, route: str, streams: int, tokens: int) -> tuple[int, float]:
    """Events, and the CPU seconds that they took."""
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in route else {"prompt": "Hi"}
    body = json.dumps(prompt | {"max_tokens": tokens, "ignore_eos": True, "stream": True}).encode()
    process = psutil.Process(server.pid)
    before = sum(process.cpu_times()[:2])
    events = sum(await asyncio.gather(*(events_of(server.url, route, body) for _ in range(streams))))
    return events, sum(process.cpu_times()[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the smaller the better: only its tokenizer matters")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    uvicorn = [sys.executable, "-m", "uvicorn", "--factory", f"{__spec__.name}:bare_app", "--no-access-log"]
    stubbed = [sys.executable, "-m", f"{__package__}.fast_engine", "serve", arguments.model]
    address = ["--host", "127.0.0.1", "--port", "{port}"]
    with (
        serve(arguments.model, "--max-num-seqs", str(arguments.streams), "--speculation", "off") as slow,
        launch([*stubbed, *address]) as fast,
        launch([*uvicorn, *address]) as bare,
    ):
        cases = {
            "bare FastAPI": (bare, "/v1/completions"),
            "completions, fast engine": (fast, "/v1/completions"),
            "chat, fast engine": (fast, "/v1/chat/completions"),
            "chat, slow engine": (slow, "/v1/chat/completions"),
        }
        rounds: dict[str, list[tuple[int, float]]] = {name: [] for name in cases}
        for _ in range(arguments.rounds):
            for name, (server, route) in cases.items():
                rounds[name].append(asyncio.run(measure(server, route, arguments.streams, arguments.tokens)))
    events = {name: statistics.median(count / seconds for count, seconds in runs) for name, runs in rounds.items()}
    for name, runs in rounds.items():
        tokens = statistics.median(arguments.streams * arguments.tokens / seconds for _, seconds in runs)
        share = events[name] / events["bare FastAPI"]
        print(f"{name:<25} {tokens:8,.0f} tokens/s {events[name]:8,.0f} events/s  {share:.2f} of bare")


if __name__ == "__main__":
    main()
