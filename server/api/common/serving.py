"""Runs a submission on the engine, and sends its reply whole or as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import msgspec
from fastapi import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pagemill.server.api.common.bodies import key_digest, prepare
from pagemill.server.api.common.dialect import OPENAI
from pagemill.server.api.common.sizes import build_within_limits, token_bytes
from pagemill.server.engine_client.link import EngineLink, Rerun, Stream
from pagemill.server.errors import ApiError
from pagemill.server.logs.requests import note_error, note_reply
from pagemill.server.reply import Delta, Reply, failure
from pagemill.server.submission import Builder, Submission
from pagemill.server.text.tokenizer import Tokenizer
from pagemill.server.threads import in_thread

KEEP_ALIVE_SECONDS = 15.0
# A reply or an event of at least this size is serialised in a thread, off the event loop.
LARGE_BYTES = 2**16
_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

encode = msgspec.json.Encoder().encode


class Writer(ABC):
    """Formats a reply for one API, either whole or as server-sent events."""

    dialect = OPENAI

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Any: ...

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    def prompt_bytes(self, index: int) -> int:
        """Estimates how many bytes of a choice are about its prompt, such as echoed text and prompt logprobs."""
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


async def respond(
    http: Request, kind: type[Any], build: Builder, writer_class: Callable[[Any, Reply], Writer]
) -> Response:
    """Reads a body of this `kind`, runs the submission that `build` makes of it, and sends the reply."""
    body, submission = await prepare(http, kind, lambda body, *model: build_within_limits(body, build, *model))
    submission = submission.with_adapter(http.app.state.names.adapter(body.model)).for_key(key_digest(http))
    if body.stream:
        return _EventStream(http, submission, partial(writer_class, body))
    reply, choices = await complete(http.app.state.link, submission, http.app.state.text.tokenizer)
    writer = writer_class(body, reply)
    each_token = token_bytes(submission.requests[0].logprobs)
    size = sum(writer.prompt_bytes(choice.index) + each_token * len(choice.tokens) for choice in choices)
    if size >= LARGE_BYTES:
        return await in_thread(size, lambda: json_response(writer.whole(choices)))
    return json_response(writer.whole(choices))


async def complete(link: EngineLink, submission: Submission, tokenizer: Tokenizer) -> tuple[Reply, list[Delta]]:
    """Runs a submission to its end, and returns every choice. It starts over if the engine is replaced meanwhile."""
    first = link.new_ids(submission.sequences)
    with closing(link.submit(submission.numbered(first), streamed=False)) as stream:
        while True:
            reply = Reply(submission, tokenizer, first, stream.finish)
            note_reply(reply.summary)
            choices = [Delta(index) for index in range(submission.sequences)]
            try:
                async for outputs in stream:
                    for output in outputs:
                        for delta in reply.take(output):
                            choices[delta.index].extend(delta)
            except Rerun:
                continue
            return reply, choices


class _EventStream(Response):
    """Streams events over plain ASGI, in one write per engine step. The middleware cancels it on a disconnect."""

    def __init__(self, http: Request, submission: Submission, writer_of: Callable[[Reply], Writer]) -> None:
        self._link, self._tokenizer = http.app.state.link, http.app.state.text.tokenizer
        self._submission, self._writer_of = submission, writer_of
        self.background = None
        self.init_headers(_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The `with` always frees the request. A refusal is still raised before the first byte of the response.
        first = self._link.new_ids(self._submission.sequences)
        with closing(self._link.submit(self._submission.numbered(first))) as stream:
            reply = Reply(self._submission, self._tokenizer, first, stream.finish)
            note_reply(reply.summary)
            if self._submission.grammar_fields:
                # Waiting for the grammar to compile lets a bad one get an HTTP error status.
                for output in await stream.verdict():
                    if output.finish == "error":
                        raise failure(output, self._submission)
            writer = self._writer_of(reply)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            keeper = asyncio.create_task(_keep_alive(send, writer))
            try:
                last = await self._relay(stream, reply, writer, send)
            finally:
                keeper.cancel()
        await send({"type": "http.response.body", "body": last + writer.dialect.stream_end})

    async def _relay(self, stream: Stream, reply: Reply, writer: Writer, send: Send) -> bytes:
        """Sends events as the engine produces outputs, and returns the closing events without sending them."""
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
    """Sends keep-alive events, since proxies close a connection that is silent while its request is queued."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await send({"type": "http.response.body", "body": writer.keep_alive(), "more_body": True})
