"""Answers an error in the format of the API whose path was requested."""

from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Match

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
        hint = f". {_hint_for_404(request)}" if error.status_code == 404 else ""
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}{hint}")
    note_error(error)
    return dialect_of(request.scope["path"]).error_response(error, headers)


def _hint_for_404(request: Request) -> str:
    """Blames the client's base URL only if the route exists with one /v1 more or fewer."""
    path = request.scope["path"]
    for near in (f"/v1{path}", path.removeprefix("/v1")):
        scope = {**request.scope, "path": near}
        if any(route.matches(scope)[0] is not Match.NONE for route in request.app.routes):
            return _BASE_URLS if near.startswith("/v1/") else f"That route is at {near}, without /v1."
    return "pagemill does not offer this route."
