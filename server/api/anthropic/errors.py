"""Anthropic's error format."""

from typing import Any

from pagemill.server.api.common.dialect import ERROR_TYPES, Dialect, named_event
from pagemill.server.errors import ApiError, PromptTooLong


class _Anthropic(Dialect):
    id_headers = (b"x-request-id", b"request-id")
    stream_end = b""

    def error_body(self, error: ApiError) -> dict[str, Any]:
        kinds = ERROR_TYPES | {408: "timeout_error", 413: "request_too_large", 503: "overloaded_error"}
        kind = kinds.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        message = error.message
        # Claude Code compacts its conversation when it sees these exact words and numbers.
        if isinstance(error, PromptTooLong):
            sizes = f"{error.length} tokens > {error.limit - 1} maximum. " if error.length else ""
            message = f"prompt is too long: {sizes}{message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, error: ApiError) -> bytes:
        return named_event("error", **self.error_body(error))


ANTHROPIC = _Anthropic()
