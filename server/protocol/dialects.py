"""What differs between families of routes outside their bodies: the key's header, an error's shape, a stream's end."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pagemill.server.errors import ApiError, PromptTooLong
from pagemill.server.logs.requests import note_error

KEY_HEADERS = {b"authorization": b"bearer ", b"x-api-key": b""}  # each with what precedes the key
_ERROR_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_BASE_URLS = "The base URL ends in /v1 for an OpenAI client, and not for an Anthropic one."


class Dialect:
    """OpenAI's, which every route speaks unless it has its own."""

    id_headers: tuple[bytes, ...] = (b"x-request-id",)
    stream_end = b"data: [DONE]\n\n"

    def error_body(self, error: ApiError) -> dict[str, Any]:
        kind = _ERROR_KINDS.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self.error_body(error))

    def error_response(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        headers = {**({"retry-after": "1"} if error.status in (429, 503) else {}), **(headers or {})}
        return Response(msgspec.json.encode(self.error_body(error)), error.status, headers, "application/json")


class _Anthropic(Dialect):
    id_headers = (b"x-request-id", b"request-id")
    stream_end = b""

    def error_body(self, error: ApiError) -> dict[str, Any]:
        kinds = _ERROR_KINDS | {408: "timeout_error", 413: "request_too_large", 503: "overloaded_error"}
        kind = kinds.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        message = error.message
        if isinstance(error, PromptTooLong):  # Claude Code compacts its conversation on these words and numbers
            sizes = f"{error.length} tokens > {error.limit - 1} maximum. " if error.length else ""
            message = f"prompt is too long: {sizes}{message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, error: ApiError) -> bytes:
        return named_event("error", **self.error_body(error))


OPENAI, ANTHROPIC = Dialect(), _Anthropic()


def dialect_of(path: str) -> Dialect:
    return ANTHROPIC if f"{path}/".startswith("/v1/messages/") else OPENAI


def named_event(name: str, /, **fields: Any) -> bytes:
    """A server-sent event whose data repeats its name, as Messages and Responses have them."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))


def add_error_handlers(app: FastAPI) -> None:
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Any) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        hint = f". {_BASE_URLS}" if error.status_code == 404 else ""
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}{hint}")
    note_error(error)
    return dialect_of(request.scope["path"]).error_response(error, headers)
