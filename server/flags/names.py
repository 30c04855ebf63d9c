"""The names that a setting can be given under, and how each is spelt in a flag or a file."""

import contextlib
import difflib
import json
import typing
from collections.abc import Iterable
from typing import Any

from pagemill.server.flags import vllm
from pagemill.server.flags.remarks import Given
from pagemill.server.settings import Settings

FIELDS = Settings.model_fields


def _takes(annotation: Any) -> vllm.Takes:
    if annotation is bool:
        return "nothing"
    return "list" if typing.get_origin(annotation) is list else "value"


# This maps the name of every known flag, vLLM's included, to the arguments that it takes.
TAKES: dict[str, vllm.Takes] = {"config": "value"}
TAKES |= {name: flag.takes for name, flag in vllm.FLAGS.items()}
TAKES |= {name: _takes(field.annotation) for name, field in FIELDS.items()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def negated(name: str) -> str | None:
    """Returns NAME if `name` is `no_NAME` and NAME is a boolean flag."""
    return name[3:] if name.startswith("no_") and TAKES.get(name[3:]) == "nothing" else None


def listed(words: list[str]) -> list[str] | str:
    """Returns the words of a list flag. A single word that looks like a JSON array stays a string, to be parsed."""
    is_array = len(words) == 1 and words[0].startswith("[") and (words[0].endswith("]") or '"' in words[0])
    return words[0] if is_array else words


def set_inside(given: Given, name: str, path: str, value: Any, place: str) -> None:
    """Applies a dotted flag.

    As in vLLM, `--NAME.a.b 1` means `--NAME '{"a": {"b": 1}}'`, and `--NAME.a+ x,y` appends to a list.
    """
    whole = _json_or_text(given.get(name, ({}, ""))[0])
    if not isinstance(whole, dict):
        whole = {}
    inner = whole
    *parents, key = path.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(inner.get(parent), dict):
            inner[parent] = {}
        inner = inner[parent]
    if path.endswith("+"):
        inner[key] = [*(inner[key] if isinstance(inner.get(key), list) else ()), *str(value).split(",")]
    else:
        inner[key] = _json_or_text(value)
    given[name] = (whole, place)


def _json_or_text(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def advice(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), 1, 0.75)
    if close:
        return f"Did you mean {close[0]}?"
    return otherwise or "See pagemill serve --help."
