"""Builds llguidance's list of grammars: rules in Lark's syntax, and the JSON schemas that they refer to."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_GRAMMAR_BYTES

Grammar = dict[str, Any]  # one entry of the list

MAX_WORK = 2**20  # keywords, listed values and characters of patterns, counted each time that they are read
# With fixed separators there is no free whitespace for a model to loop on.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class Rules:
    """Whatever is added twice is defined once. Errors name the request's `field`."""

    def __init__(self, field: str) -> None:
        self.lines: list[str] = []
        self.grammars: list[Grammar] = []
        self._field = field
        self._names: dict[str, str] = {}
        self._size = self._work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            message = f"{self._field} takes more than {MAX_WORK:,} steps to turn into a grammar."
            raise ApiError(400, message, self._field)

    def rule(self, body: str, options: str = "") -> str:
        return self._line("rule", f"{options}: {body}")

    def terminal(self, body: str) -> str:
        return self._line("TERMINAL", f": {body}")

    def parametric(self, options: Iterable[str]) -> str:
        """A rule that carries 64 bits. An option names the rule itself as `SELF`."""
        return self._line("parametric", "::_: " + " | ".join(options))

    def json(self, schema: dict[str, Any], or_else: dict[str, Any] | None = None) -> str:
        """With `or_else`, a schema that does not compile gives way to that one."""
        grammar = json_grammar(schema, lenient=or_else is not None)
        grammar |= {} if or_else is None else {"or_else": json_grammar(or_else)}
        text = json.dumps(grammar, ensure_ascii=False)
        if text not in self._names:
            self.grammars.append({"name": self._new("json", text), **grammar})
        return "@" + self._names[text]

    def _line(self, kind: str, definition: str) -> str:
        self.spend(len(definition) // 8)
        if kind + definition not in self._names:
            name = self._new(kind, kind + definition)
            self.lines.append(name + (definition.replace("SELF", name) if kind == "parametric" else definition))
        return self._names[kind + definition]

    def _new(self, kind: str, text: str) -> str:
        self._size += len(text)
        check_size(self._size, self._field)
        self._names[text] = f"{kind}_{len(self._names)}"
        return self._names[text]


def json_grammar(schema: dict[str, Any], lenient: bool = False) -> Grammar:
    return {"json_schema": schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}}}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, texts))


def regex(source: str) -> str:
    r"""As in a JSON schema, `\d` and `\w` are ASCII."""
    return f"/{regex_to_lark(source, 'dw')}/"


def check_size(size: int, field: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise ApiError(400, f"{field} makes a grammar of more than {MAX_GRAMMAR_BYTES:,} characters.", field)
