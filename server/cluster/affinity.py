"""Which requests belong together. Ray hashes the key onto a replica, so a conversation finds its prefix again."""

import hashlib
import itertools
import json
import uuid
from typing import Any

import msgspec

from pagemill.server.api.anthropic.body import BILLING_LINE
from pagemill.server.fields.base import check_values

PROMPT_HEAD = 1024  # characters or tokens


class _Opening(msgspec.Struct):
    """Only these are parsed, and the replica is left to judge the rest."""

    messages: list[dict[str, Any]] | None = None
    input: str | list[dict[str, Any]] | None = None
    prompt: str | list[Any] | None = None
    instructions: Any = None
    system: Any = None
    cache_salt: Any = None


def conversation_key(body: bytes) -> str:
    """What stays the same as a conversation grows: all up to its first user messages, or the head of its prompt."""
    try:
        check_values(body)
        request = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf") or b"{}", type=_Opening)
    except (ValueError, RecursionError):
        return uuid.uuid4().hex
    turns = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    turns = request.messages or turns or []
    lead = sum(1 for _ in itertools.takewhile(lambda turn: turn.get("role") != "user", turns))
    # Codex's first user message is only its environment, which its other conversations share. The task follows.
    lead += sum(1 for _ in itertools.takewhile(lambda turn: turn.get("role") == "user", turns[lead:]))
    opening = [_lasting(content) for content in (request.system, *(turn.get("content") for turn in turns[:lead]))]
    key = [request.cache_salt, request.instructions, opening, (request.prompt or "")[:PROMPT_HEAD]]
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def _lasting(content: Any) -> list[Any]:
    """Without what Claude Code changes between turns: its billing line, and `cache_control` with the block round it."""
    lasting = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            part = part.get("text", {key: value for key, value in part.items() if key != "cache_control"})
        lasting.append(BILLING_LINE.sub("", part) if isinstance(part, str) else part)
    return [part for part in lasting if part]
