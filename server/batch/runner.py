"""Hands each line to the server's ASGI app, with no socket between them."""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from pagemill.server.api.common.dialect import OPENAI
from pagemill.server.batch.records import RecordFile, Weights
from pagemill.server.batch.requests import Line, route_and_body
from pagemill.server.errors import ApiError
from pagemill.server.transport.middleware import replaying

# This limits the total length of the lines in flight.
MAX_OPEN_CHARACTERS = 2**26
# A line waits this long before a retry, while the server is busy or its engine is being replaced.
PAUSE_SECONDS = 0.25


class _Reply(msgspec.Struct):
    model: str = ""


class Runner:
    def __init__(
        self,
        app: ASGIApp,
        ready: Callable[[], bool],
        records: RecordFile,
        advance: Callable[[], Any],
        identify: Callable[[str], Weights],
    ) -> None:
        self._app, self._ready, self._records, self._advance = app, ready, records, advance
        self._identify = identify
        self._open = self._open_characters = 0
        self._ended = asyncio.Event()

    async def run(self, lines: Iterable[Line], most_open: int) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for line in filter(self._records.is_pending, lines):
                    while self._open >= most_open or self._open_characters > MAX_OPEN_CHARACTERS:
                        self._ended.clear()
                        await self._ended.wait()
                    self._open += 1
                    self._open_characters += len(line.text)
                    tasks.create_task(self._answer(line))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _answer(self, line: Line) -> None:
        request: dict[str, Any] = {}
        request_id = uuid.uuid4().hex
        try:
            request = line.parsed()
            url, body = route_and_body(request)
        except ApiError as refusal:
            status, reply = refusal.status, msgspec.json.encode(OPENAI.error_body(refusal))
        else:
            status, reply = await self._post_with_retries(url, msgspec.json.encode(body), request_id)
        error = None
        if status != 200:
            cause = msgspec.json.decode(reply)["error"]
            error = {"code": cause.get("code") or cause["type"], "message": f"Line {line.number}: {cause['message']}"}
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(reply)}
        weights = self._identify(msgspec.json.decode(reply, type=_Reply).model)
        self._records.add(line, request.get("custom_id"), response, error, weights)
        self._advance()
        self._open -= 1
        self._open_characters -= len(line.text)
        self._ended.set()

    async def _post_with_retries(self, url: str, body: bytes, request_id: str) -> tuple[int, bytes]:
        while True:
            if self._ready():
                status, reply = await self._post(url, body, request_id)
                if status != 429:
                    return status, reply
            await asyncio.sleep(PAUSE_SECONDS)

    async def _post(self, url: str, body: bytes, request_id: str) -> tuple[int, bytes]:
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"x-request-id", request_id.encode())]
        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": headers}
        await self._app(scope, replaying(body), send)
        return sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:])
