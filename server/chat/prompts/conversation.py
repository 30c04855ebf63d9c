"""Puts a conversation's messages into the form that chat templates expect."""

from collections import defaultdict, deque
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

import pydantic_core

from pagemill.server.chat.request import Message
from pagemill.server.fields.base import read_json

NO_RESULT = "[no result]"


def one_system_prompt(messages: list[Message]) -> list[Message]:
    """Merges the system messages at the start into one."""
    leading = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
    return [messages[0] | {"content": "\n\n".join(leading)}, *messages[len(leading) :]] if leading else messages


def in_call_order(messages: list[Message]) -> list[Message]:
    """Sorts tool results into the order of their tool calls.

    Templates print no ids, so the model pairs them by position, but clients send results as they finish.
    """
    ordered: list[Message] = []
    call_ids: list[str] = []
    for is_reply, group in groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        if is_reply:
            call_ids = [call["id"] for message in run for call in message.get("tool_calls", ())]
        ordered += run if is_reply else _sorted_results(run, call_ids)
    return ordered


def _sorted_results(messages: list[Message], call_ids: list[str]) -> list[Message]:
    """Sorts one round of results.

    A message between two results moves with the first. Results whose ids match no tool call fill the free places.
    """
    starts = [at for at, message in enumerate(messages) if message["role"] == "tool"]
    if not starts:
        return messages
    end = starts[-1] + 1
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)  # Some clients give all tool calls one id.
    for place, call_id in enumerate(call_ids):
        places[call_id].append(place)
    matched: dict[int, list[Message]] = {}
    unmatched: deque[list[Message]] = deque()
    for start, stop in zip(starts, [*starts[1:], end]):
        if free := places[messages[start].get("tool_call_id")]:
            matched[free.popleft()] = messages[start:stop]
        else:
            unmatched.append(messages[start:stop])
    results = []
    for place in range(max(matched, default=-1) + 1):
        if place in matched:
            results += matched[place]
        elif unmatched:
            results += unmatched.popleft()
        # Without a placeholder for a missing result, each later result would be paired with the tool call before its
        # own.
        else:
            results.append({"role": "tool", "tool_call_id": call_ids[place], "content": NO_RESULT})
    return [*messages[: starts[0]], *results, *(message for run in unmatched for message in run), *messages[end:]]


def is_query(message: Message) -> bool:
    """Returns whether a message is a new user query. Some frameworks send tool results as tagged user messages."""
    content = message["content"].strip()
    wrapped = content.startswith("<tool_response>") and content.endswith("</tool_response>")
    return message["role"] == "user" and not wrapped and not message.get("aside")


def past_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    arguments = _as_object(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(text: str) -> dict[str, Any]:
    """Parses a generated tool call's arguments. A truncated call keeps only its complete parameters."""
    with suppress(ValueError):
        parsed = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
        if isinstance(parsed, dict):
            return parsed
    return _as_object(text)


def _as_object(text: str) -> dict[str, Any]:
    """Parses arguments leniently into an object, so that a truncated tool call in the history causes no error."""
    try:
        parsed = read_json(text.strip() or "{}")
    except ValueError:
        parsed = text
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else {"arguments": text}
