"""Session affinity. Ray hashes a conversation's key onto a replica, so later turns hit that replica's prefix cache."""

import hashlib
import itertools
import json
import uuid
from typing import Any

import msgspec

from pagemill.server.api.anthropic.body import BILLING_LINE
from pagemill.server.fields.base import check_values

# A completion's key covers this many characters or tokens of its prompt.
PROMPT_HEAD = 1024


class _Opening(msgspec.Struct):
    """The only fields that routing parses. The replica validates the rest of the body."""

    messages: list[dict[str, Any]] | None = None
    input: str | list[dict[str, Any]] | None = None
    prompt: str | list[Any] | None = None
    instructions: Any = None
    system: Any = None
    cache_salt: Any = None


def conversation_key(body: bytes) -> str:
    """Hashes the part of a request that stays the same as a conversation grows.

    That is everything up to its first user messages, or the start of a completion's prompt.
    """
    try:
        check_values(body)
        request = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf") or b"{}", type=_Opening)
    except (ValueError, RecursionError):
        return uuid.uuid4().hex
    turns = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    turns = request.messages or turns or []
    lead = sum(1 for _ in itertools.takewhile(lambda turn: turn.get("role") != "user", turns))
    # Codex's first user message is its environment, which its conversations share, so the following ones count too.
    lead += sum(1 for _ in itertools.takewhile(lambda turn: turn.get("role") == "user", turns[lead:]))
    opening = [_stable_parts(content) for content in (request.system, *(turn.get("content") for turn in turns[:lead]))]
    key = [request.cache_salt, request.instructions, opening, (request.prompt or "")[:PROMPT_HEAD]]
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def _stable_parts(content: Any) -> list[Any]:
    """Strips what Claude Code changes between turns: its billing line, and `cache_control` with its wrapper block."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            part = part.get("text", {key: value for key, value in part.items() if key != "cache_control"})
        parts.append(BILLING_LINE.sub("", part) if isinstance(part, str) else part)
    return [part for part in parts if part]
