"""Builds llguidance's list of grammars: rules in Lark's syntax, and the JSON schemas that they refer to."""

from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from pagemill.server.errors import ApiError
from pagemill.server.fields.base import to_json

# A grammar is one entry in llguidance's list of grammars.
Grammar = dict[str, Any]

MAX_GRAMMAR_BYTES = 2**21
# This limits the keywords, enum values and pattern characters that are read, counting each time that one is read.
MAX_WORK = 2**20
# With fixed separators there is no free whitespace for a model to loop on.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class Rules:
    """Collects the rules of a Lark grammar, and defines identical rules only once.

    Errors name the request's `field`.
    """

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
        """Adds a parametric rule, which carries 64 bits of state. Its options refer to the rule itself as `SELF`."""
        return self._line("parametric", "::_: " + " | ".join(options))

    def json(self, schema: dict[str, Any], or_else: dict[str, Any] | None = None) -> str:
        """Adds a JSON schema as a subgrammar. If it does not compile, the engine falls back to `or_else`."""
        grammar = json_grammar(schema, lenient=or_else is not None)
        if or_else is not None:
            grammar["or_else"] = json_grammar(or_else)
        text = to_json(grammar)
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
    return to_json(text).replace("\x7f", r"\u007f")


def any_of(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, texts))


def regex(source: str) -> str:
    r"""Returns a Lark regex literal in which `\d` and `\w` match only ASCII, as they do in a JSON schema."""
    return f"/{regex_to_lark(source, 'dw')}/"


def check_size(size: int, field: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise ApiError(400, f"{field} makes a grammar of more than {MAX_GRAMMAR_BYTES:,} characters.", field)
