"""What an API defines outside its bodies: its headers, its error format, and the end of its streams."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from pagemill.server.errors import ApiError

# An API key may come in any of these headers, after the given prefix.
KEY_HEADERS = {b"authorization": b"bearer ", b"x-api-key": b""}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Dialect:
    """OpenAI's conventions, which every route follows unless its API overrides them."""

    id_headers: tuple[bytes, ...] = (b"x-request-id",)
    stream_end = b"data: [DONE]\n\n"

    def error_body(self, error: ApiError) -> dict[str, Any]:
        kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self.error_body(error))

    def error_response(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        retry = {"retry-after": "1"} if error.status in (429, 503) else {}
        headers = {**retry, **(headers or {})}
        return Response(msgspec.json.encode(self.error_body(error)), error.status, headers, "application/json")


OPENAI = Dialect()


def named_event(name: str, /, **fields: Any) -> bytes:
    """Encodes a server-sent event whose data repeats its name as `type`, as the Messages and Responses APIs do."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))
