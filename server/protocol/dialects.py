"""What differs between families of routes outside their bodies: the key's header, an error's shape, a stream's end."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pagemill.server.errors import ApiError

KEY_HEADERS = {b"authorization": b"bearer "}  # each with what precedes the key


class Dialect:
    """OpenAI's, which every route speaks unless it has its own."""

    keep_alive = b": keep-alive\n\n"
    stream_end = b"data: [DONE]\n\n"

    def error_body(self, error: ApiError) -> dict[str, Any]:
        kinds = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
        kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self.error_body(error))

    def error_response(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        headers = {**({"retry-after": "1"} if error.status in (429, 503) else {}), **(headers or {})}
        return Response(msgspec.json.encode(self.error_body(error)), error.status, headers, "application/json")


OPENAI = Dialect()


def dialect_of(path: str) -> Dialect:
    return OPENAI


def add_error_handlers(app: FastAPI) -> None:
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Any) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return dialect_of(request.scope["path"]).error_response(error, headers)
