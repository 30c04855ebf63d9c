"""Reads a request's body off the event loop, and describes bodies to OpenAPI.

FastAPI would parse a body on the loop, and only under a JSON content type, which curl does not send.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from starlette.datastructures import State

from pagemill.engine.messages import EngineInfo
from pagemill.server.errors import ApiError
from pagemill.server.protocol.base import MAX_BRACKETS, ModelBody, parse, read_json
from pagemill.server.text import Text

B = TypeVar("B", bound=ModelBody)
T = TypeVar("T")

# Large bodies have threads of their own, so that no number of them makes a small one wait.
LARGE_BODY_BYTES = 2**17
_LARGE = ThreadPoolExecutor(2, "large-body")
_SMALL = ThreadPoolExecutor(8, "body")


async def prepare(http: Request, kind: type[B], work: Callable[[B, Text, EngineInfo], T]) -> tuple[B, T]:
    """The checked body, and what `work` makes of it."""
    raw, state = await http.body(), http.app.state
    info = state.link.info

    def run() -> tuple[B, T]:
        if raw.count(b"{") + raw.count(b"[") > MAX_BRACKETS:  # each would cost far more memory than its few bytes
            raise ApiError(400, f"The body holds more than {MAX_BRACKETS:,} opening brackets. Send less in one call.")
        try:
            data = read_json(raw)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        body = parse(kind, data)
        body.model = served_name(body.model, state)
        try:
            return body, work(body, state.text, info)
        except RecursionError:
            raise ApiError(400, "A value in the body is nested too deeply.") from None

    return await asyncio.get_running_loop().run_in_executor(_LARGE if len(raw) > LARGE_BODY_BYTES else _SMALL, run)


def served_name(name: str, state: State) -> str:
    if name and name not in state.model_names:
        message = f"The model {name[:200]!r} is not served here. Ask for: {', '.join(state.model_names)}."
        raise ApiError(404, message, "model", "model_not_found")
    return name or state.model_names[0]


def described(kind: type[ModelBody]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inline(value) for key, value in (target | node).items() if key != "$ref"}

    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": inline(schema)}}},
        "responses": {"4XX": {"description": 'A refusal: {"error": {"message", "type", "param", "code"}}.'}},
    }
