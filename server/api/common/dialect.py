"""What differs between families of routes outside their bodies: the key's header, an error's shape, a stream's end."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from pagemill.server.errors import ApiError

KEY_HEADERS = {b"authorization": b"bearer ", b"x-api-key": b""}  # each with what precedes the key
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Dialect:
    """OpenAI's, which every route speaks unless it has its own."""

    id_headers: tuple[bytes, ...] = (b"x-request-id",)
    stream_end = b"data: [DONE]\n\n"

    def error_body(self, error: ApiError) -> dict[str, Any]:
        kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self.error_body(error))

    def error_response(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        headers = {**({"retry-after": "1"} if error.status in (429, 503) else {}), **(headers or {})}
        return Response(msgspec.json.encode(self.error_body(error)), error.status, headers, "application/json")


OPENAI = Dialect()


def named_event(name: str, /, **fields: Any) -> bytes:
    """A server-sent event whose data repeats its name, as Messages and Responses have them."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))
