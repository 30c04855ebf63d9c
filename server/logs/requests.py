"""One line for each request. The handler notes the outcome as it goes, and the middleware writes the line."""

import logging
import re
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.types import Scope

from pagemill.server.errors import ApiError
from pagemill.server.settings import Settings

log = logging.getLogger("pagemill")

# Requests to these paths are logged only when they fail.
POLLED_PATHS = ("/health", "/ping", "/metrics", "/live")


class Counted(Protocol):
    finishes: Counter[str]
    choices: int

    def usage(self) -> dict[str, Any]: ...


@dataclass(slots=True)
class Outcome:
    reply: Counted | None = None
    counts: str = ""
    cause: str = ""

    def settle(self) -> None:
        """Replaces the reply with a summary string.

        A replica has to serialise the outcome, and a connection's timers would otherwise keep the reply in memory.
        """
        if self.reply is None:
            return
        usage, finishes, choices = self.reply.usage(), self.reply.finishes, self.reply.choices
        finishes = finishes + Counter({"error" if self.cause else "abort": choices - finishes.total()})
        reasons = ",".join(f"{reason}:{count}" if choices > 1 else reason for reason, count in finishes.items())
        prompt = f"prompt={usage['prompt_tokens']} cached={usage['prompt_tokens_details']['cached_tokens']}"
        self.reply, self.counts = None, f"{prompt} output={usage['completion_tokens']} finish={reasons}"


_outcome: ContextVar[Outcome] = ContextVar("outcome")


def begin() -> Outcome:
    """Creates the outcome of the request that the current task handles."""
    _outcome.set(outcome := Outcome())
    return outcome


def note_reply(reply: Counted) -> None:
    _outcome.get(Outcome()).reply = reply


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


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self._every_request = not settings.disable_uvicorn_access_log
        self._counts = settings.enable_log_requests
        self._counts_asked_for = self._counts and "enable_log_requests" in settings.model_fields_set
        self._left_out = {path.strip() for path in settings.disable_access_log_for_endpoints.split(",")}

    def write(self, scope: Scope, request_id: str, status: int | None, seconds: float, outcome: Outcome) -> None:
        outcome.settle()
        path = scope["path"]
        if path in self._left_out or (status == 200 and path in POLLED_PATHS):
            return
        if self._every_request or (self._counts_asked_for and outcome.counts):
            client = (scope.get("client") or ["-"])[0]
            counts = outcome.counts if self._counts else ""
            details = "".join(f" {part}" for part in (counts, outcome.cause) if part)
            # The query is left out, since it may hold a secret.
            call = f"{scope['method']} {_escaped(path[:200])}"
            log.info("%s %s %s %d %.3f s%s", request_id, client, call, status, seconds, details)


def _escaped(text: str) -> str:
    """Escapes control characters, so that a client cannot forge a log line."""
    return text.encode("unicode_escape").decode()
