"""The XML-like form writes every value as bare text. A tool's schema says which JSON type the text stands for."""

import ast
import json
import re
import warnings
from typing import Any

from pagemill.server.chat.schemas.signatures import SPELLINGS, Types, type_of
from pagemill.server.fields.base import check_values, read_json

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # Qwen's template writes True, False and None
_NUMBER = re.compile(r"[-+.\deE]*")


def surely_string(start: str, types: Types) -> bool:
    """Whether every value that starts like this is a string, so that it can stream."""
    start = start.strip()
    return "string" in types and not (
        ("object" in types and "{".startswith(start[:1]))
        or ("array" in types and "[".startswith(start[:1]))
        or ("number" in types and _NUMBER.fullmatch(start))
        or any(word.startswith(start) for kind in types & SPELLINGS.keys() for word in SPELLINGS[kind])
    )


def as_json(text: str, types: Types) -> str:
    """Text that is no value of an allowed type stays a string, and the tool can say what is wrong with it."""
    try:
        if "string" in types:
            value = _WORDS[text.lower()] if text.lower() in _WORDS else read_untidy_json(text)
            return _dump(value if type_of(value) in types - {"string"} else text)
        return _dump(_lenient(text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _dump(text)


def read_untidy_json(text: str) -> Any:
    """Also takes raw line breaks and other control characters in strings."""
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
        return read_untidy_json(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            return read_json(json.dumps(ast.literal_eval(text)))  # Python's spelling: single quotes, True, None


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
