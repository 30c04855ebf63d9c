"""Reads a request's body off the event loop, and describes bodies to OpenAPI.

FastAPI would parse a body on the loop, and only under a JSON content type, which curl does not send.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.server.api.common.content import has_attachments
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import Body, ModelBody, TooManyValues, parse, read_json
from pagemill.server.fields.sampling import Generation
from pagemill.server.text import Text
from pagemill.server.threads import in_thread

B = TypeVar("B", bound=ModelBody)
T = TypeVar("T")


async def prepare(http: Request, kind: type[B], work: Callable[[B, Text, EngineInfo], T]) -> tuple[B, T]:
    """Validates the body as `kind` and runs `work` on it, both in a thread. Returns the body and the result."""
    raw, state = await http.body(), http.app.state
    info = state.link.info
    if state.text.images:
        state.text.images.limit_to(info)

    def read() -> tuple[B, Text, T | None]:
        body = read_body(raw, kind)
        body.model = body.model or state.names.base[0]
        # This refuses an unknown model name before any work is done.
        text = state.names.text(body.model, state.text)
        if isinstance(body, Generation):
            # Every API key's digest has the same length, so no client's cache salt can reach the prefix cache of
            # another key.
            body.cache_salt = key_digest(http) + body.cache_salt
        if has_attachments(body):
            # Attachments may be slow to download or to read, so their requests go to a separate thread pool.
            return body, text, None
        return body, text, run(body, text)

    def run(body: B, text: Text) -> T:
        try:
            return work(body, text, info)
        except RecursionError:
            raise ApiError(400, "A value in the body is nested too deeply.") from None

    body, text, made = await in_thread(len(raw), read)
    if made is None:
        made = await in_thread(len(raw), lambda: run(body, text), attachments=True)
    template = state.names.text(body.model, state.text).template
    if (template and template.source) != (text.template and text.template.source):
        # The adapter and its chat template were replaced while the prompt was being built.
        return await prepare(http, kind, work)
    return body, made


def key_digest(http: Request) -> str:
    """Identifies the request's API key. It is empty on a server that has no keys."""
    return str(getattr(http.state, "key_digest", ""))


def read_body(raw: bytes, kind: type[Any]) -> Any:
    try:
        data = read_json(raw)
    except TooManyValues as error:
        raise ApiError(400, f"The body {error}. Send less in one request.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    return parse(kind, data)


def openapi_body(kind: type[Body]) -> dict[str, Any]:
    """Returns a route's `openapi_extra`, which documents its body with every `$ref` inlined."""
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
