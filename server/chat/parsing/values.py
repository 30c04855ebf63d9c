"""Converts the unquoted values of an XML-like tool call into JSON, by the types that the tool's schema allows."""

import ast
import json
import re
import warnings
from typing import Any

from pagemill.server.chat.schemas.signatures import SPELLINGS, Types, type_of
from pagemill.server.fields.base import check_values, read_json, to_json

# Qwen's template writes True, False and None, so these words are matched in any case.
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[-+.\deE]*")


def surely_string(start: str, types: Types) -> bool:
    """Returns whether every value with this start is a string, so that it can be streamed."""
    start = start.strip()
    return "string" in types and not (
        ("object" in types and "{".startswith(start[:1]))
        or ("array" in types and "[".startswith(start[:1]))
        or ("number" in types and _NUMBER.fullmatch(start))
        or any(word.startswith(start) for kind in types & SPELLINGS.keys() for word in SPELLINGS[kind])
    )


def as_json(text: str, types: Types) -> str:
    """Converts a value to JSON. Text that fits no allowed type stays a string, so that the tool can report it."""
    try:
        if "string" in types:
            value = _WORDS[text.lower()] if text.lower() in _WORDS else read_lenient_json(text)
            return to_json(value if type_of(value) in types - {"string"} else text)
        return to_json(_lenient(text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return to_json(text)


def read_lenient_json(text: str) -> Any:
    """Parses JSON whose strings may hold raw line breaks and other control characters."""
    try:
        return read_json(text)
    except ValueError:
        check_values(text)
    try:
        return read_json(json.dumps(json.loads(text, strict=False)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _lenient(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    try:
        return read_lenient_json(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            # Models also write Python literals, with single quotes, True and None.
            return read_json(json.dumps(ast.literal_eval(text)))
