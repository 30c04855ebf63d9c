"""Errors in OpenAI's shape, whatever raised them."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A refusal or a failure that the client is told about."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote the client, and JSON lets a client send half of a surrogate pair.
        self.message = _encodable(message)
        self.status, self.param, self.code = status, param and _encodable(param), code
        super().__init__(self.message)

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        retry = {"retry-after": "1"} if self.status in (429, 503) else {}
        return Response(msgspec.json.encode(self.body()), self.status, {**retry, **(headers or {})}, "application/json")


def invalid(error: ValidationError | RequestValidationError) -> ApiError:
    """The first few problems that pydantic found. The values are left out, since they may be huge."""
    problems = [
        (".".join(str(part) for part in problem["loc"] if part != "body"), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()[:3]
    ]
    message = "; ".join(f"{place}: {text}" if place else text for place, text in problems)
    return ApiError(400, message, param=problems[0][0].split(".")[0] or None)


def add_error_handlers(app: FastAPI) -> None:
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response(
            error.headers
        )
    if isinstance(error, RequestValidationError):
        return invalid(error).response()
    assert isinstance(error, ApiError)
    return error.response()


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
