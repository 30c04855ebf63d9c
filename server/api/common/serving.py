"""Runs a submission on the engine, and sends its reply whole or as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pagemill.server.api.common.bodies import key_digest, prepare
from pagemill.server.api.common.dialect import OPENAI
from pagemill.server.api.common.sizes import bounded, token_bytes
from pagemill.server.engine_client.link import EngineLink, Rerun, Stream
from pagemill.server.errors import ApiError
from pagemill.server.logs.requests import note_error, note_reply
from pagemill.server.reply import Delta, Reply, failure
from pagemill.server.submission import Builder, Submission
from pagemill.server.text.tokenizer import Tokenizer
from pagemill.server.threads import in_thread

KEEP_ALIVE_SECONDS = 15.0
LARGE_BYTES = 2**16  # a reply or an event of about this size or more is worded in a thread
_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

encode = msgspec.json.Encoder().encode


class Writer(ABC):
    """One route's wording of a reply."""

    dialect = OPENAI

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Any: ...

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    def prompt_bytes(self, index: int) -> int:
        """Roughly how much a choice says about its prompt."""
        return 0

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def closing(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        return self.dialect.error_event(error)


def json_response(data: Any) -> Response:
    return Response(encode(data), media_type="application/json")


async def respond(http: Request, kind: type[Any], build: Builder, wording: Callable[[Any, Reply], Writer]) -> Response:
    """Reads a body of this `kind`, runs what `build` makes of it, and words the reply."""
    body, submission = await prepare(http, kind, lambda body, *model: bounded(body, build, *model))
    submission = submission.through(http.app.state.names.adapter(body.model))
    submission = submission.for_key(key_digest(http))
    if body.stream:
        return _EventStream(http, submission, partial(wording, body))
    reply, choices = await complete(http.app.state.link, submission, http.app.state.text.tokenizer)
    writer = wording(body, reply)
    each_token = token_bytes(submission.requests[0].logprobs)
    size = sum(writer.prompt_bytes(choice.index) + each_token * len(choice.tokens) for choice in choices)
    if size >= LARGE_BYTES:
        return await in_thread(size, lambda: json_response(writer.whole(choices)))
    return json_response(writer.whole(choices))


async def complete(link: EngineLink, submission: Submission, tokenizer: Tokenizer) -> tuple[Reply, list[Delta]]:
    """Every choice, whole."""
    first = link.new_ids(submission.sequences)
    stream = link.submit(submission.numbered(first), streamed=False)
    try:
        while True:
            reply = Reply(submission, tokenizer, first, stream.finish)
            note_reply(reply)
            choices = [Delta(index) for index in range(submission.sequences)]
            try:
                async for outputs in stream:
                    for output in outputs:
                        for delta in reply.take(output):
                            choices[delta.index].extend(delta)
            except Rerun:
                continue
            return reply, choices
    finally:
        stream.close()


class _EventStream(Response):
    """Plain ASGI, with one write for all that a step brought. The middleware cancels it when the client leaves."""

    def __init__(self, http: Request, submission: Submission, writer_of: Callable[[Reply], Writer]) -> None:
        self._link, self._tokenizer = http.app.state.link, http.app.state.text.tokenizer
        self._submission, self._writer_of = submission, writer_of
        self.background = None
        self.init_headers(_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Submitted only here, next to the `finally` that frees it. A refusal still precedes the first byte.
        first = self._link.new_ids(self._submission.sequences)
        stream = self._link.submit(self._submission.numbered(first))
        try:
            reply = Reply(self._submission, self._tokenizer, first, stream.finish)
            note_reply(reply)
            for output in await stream.verdict() if self._submission.grammar_fields else ():
                if output.finish == "error":
                    raise failure(output, self._submission)
            writer = self._writer_of(reply)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            keeper = asyncio.create_task(_keep_alive(send, writer))
            try:
                last = await self._relay(stream, reply, writer, send)
            finally:
                keeper.cancel()
        finally:
            stream.close()
        await send({"type": "http.response.body", "body": last + writer.dialect.stream_end})

    async def _relay(self, stream: Stream, reply: Reply, writer: Writer, send: Send) -> bytes:
        """Gives the last events."""
        if opening := writer.opening():
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        events: list[bytes] = []
        try:
            async for outputs in stream:
                for output in outputs:
                    for delta in reply.take(output):
                        if delta.first and (size := writer.prompt_bytes(delta.index)) >= LARGE_BYTES // reply.n:
                            events.append(await in_thread(size, partial(writer.events, delta)))
                        else:
                            events.append(writer.events(delta))
                if body := b"".join(events):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                events.clear()
        except ApiError as error:
            note_error(error)
            return b"".join(events) + writer.failure(error)
        return writer.closing()


async def _keep_alive(send: Send, writer: Writer) -> None:
    """Proxies close a connection that stays silent, as one does while its request waits."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await send({"type": "http.response.body", "body": writer.keep_alive(), "more_body": True})
