"""Answers an error in the format of the API whose path was requested."""

from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pagemill.server.api.anthropic.errors import ANTHROPIC
from pagemill.server.api.common.dialect import OPENAI, Dialect
from pagemill.server.errors import ApiError
from pagemill.server.logs.requests import note_error

_BASE_URLS = "The base URL ends in /v1 for an OpenAI client, and not for an Anthropic one."


def dialect_of(path: str) -> Dialect:
    return ANTHROPIC if f"{path}/".startswith("/v1/messages/") else OPENAI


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
