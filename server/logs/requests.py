"""One line for each request. The handler notes the outcome as it goes, and the middleware writes the line."""

import logging
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.types import Scope

from pagemill.server.errors import ApiError
from pagemill.server.settings import Settings

log = logging.getLogger("pagemill")

# Requests to these paths are logged only when they fail.
POLLED_PATHS = ("/health", "/ping", "/metrics", "/live", "/live/markdown")


@dataclass(slots=True)
class Outcome:
    # This is the reply's `summary` method, until the outcome is settled.
    summary: Callable[[bool], str] | None = None
    counts: str = ""
    cause: str = ""

    def settle(self) -> None:
        """Replaces the reply with a summary string.

        A replica has to serialise the outcome, and a connection's timers would otherwise keep the reply in memory.
        """
        if self.summary:
            self.counts, self.summary = self.summary(bool(self.cause)), None


_outcome: ContextVar[Outcome] = ContextVar("outcome")


def begin() -> Outcome:
    """Creates the outcome of the request that the current task handles."""
    _outcome.set(outcome := Outcome())
    return outcome


def note_reply(summary: Callable[[bool], str]) -> None:
    _outcome.get(Outcome()).summary = summary


def note_error(error: ApiError) -> None:
    """Records an error for the log, without any text that came from the client.

    It keeps the message's first sentence up to a colon, and the field's name without its keys. A single quotation is
    replaced by a star. With more quotes its end is ambiguous, so the message is cut at the first.
    """
    field = re.match(r"\w+(\[\d+\])?", error.param or "", re.ASCII)
    message = error.message.removeprefix(f"{error.param}: ")
    # An attachment's error starts with the index of its message.
    message = re.sub(r"^\w+\[\d+\]: ", "", message)
    message = re.sub(r"^Input should be '.*", "Input is none of the allowed values", message)
    message = re.sub(r"""^([^'"]*)(?<!\w)'[^'"]*'([^'"]*)\Z""", r"\1*\2", message)
    words = re.split(r"""[:.] |\.$|[\n"]|(?<!\w)'""", message, maxsplit=1)[0][:200].strip()
    cause = f'error="{_escaped(words)}"'
    if field:
        cause = f"param={field[0]} {cause}"
    if error.code:
        cause = f"code={error.code} {cause}"
    _outcome.get(Outcome()).cause = cause


def log_request(settings: Settings, scope: Scope, status: int | None, seconds: float, outcome: Outcome) -> None:
    outcome.settle()
    path, left_out = scope["path"], settings.disable_access_log_for_endpoints.split(",")
    if path in map(str.strip, left_out) or (status == 200 and path in POLLED_PATHS):
        return
    counts = outcome.counts if settings.enable_log_requests else ""
    if not settings.disable_uvicorn_access_log or (counts and "enable_log_requests" in settings.model_fields_set):
        client = (scope.get("client") or ["-"])[0]
        details = "".join(f" {part}" for part in (counts, outcome.cause) if part)
        # The query is left out, since it may hold a secret.
        call = f"{scope['method']} {_escaped(path[:200])}"
        log.info("%s %s %s %d %.3f s%s", scope["state"]["request_id"], client, call, status, seconds, details)


def _escaped(text: str) -> str:
    """Escapes control characters, so that a client cannot forge a log line."""
    return text.encode("unicode_escape").decode()
