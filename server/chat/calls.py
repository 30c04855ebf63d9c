"""Readers of one tool call, in Qwen3.5's XML-like form and in the JSON form of Qwen2 and Qwen3.

Each gives the call's arguments as JSON text, as early as it can, and supplies the closing tags that a model forgets.
"""

import json
from typing import Self

import regex

from pagemill.server.chat.scanner import END, GAP, Scanner
from pagemill.server.chat.values import ANY, Signature, as_json, surely_string
from pagemill.server.fields.base import read_json

_NAME = rf"[^<>\n{END}]{{1,256}}"
_KEY = rf"<parameter=(?P<key>{_NAME})>"
_TELLING = 1024  # characters. A value that is not known to be a string by then is held to its end, and not read again.
_NEXT_CALL = "<tool_call>|<function="


class XmlCall:
    OPENING = regex.compile(rf"{GAP}(?:(?:<tool_call>{GAP})?<function=(?P<name>{_NAME})>|(?P<end>{END}))")
    _NEXT = regex.compile(rf"{_KEY}(?:\n|(?=[^\n]))|(?P<inner></function>)|</tool_call>|(?={_NEXT_CALL}|[^\s<])")
    # A closing tag counts only where the call's structure goes on after it, so a value may hold such tags itself.
    _VALUE_END = regex.compile(
        rf"\n?</parameter>(?={GAP}(?:<parameter=|</function>|</tool_call>|<tool_call>|{END}))"
        rf"|\n(?={_KEY})"
        rf"|\n?(?=(?:</function>{GAP})?(?:</tool_call>{GAP})?{END})"
        rf"|\n(?=(?:</function>{GAP})?</tool_call>{GAP}<tool_call>)"
    )

    def __init__(self, name: str, parameters: Signature) -> None:
        self.name = name
        self.closed = False
        self._parameters = parameters
        self._seen: set[str] = set()
        self._key: str | None = None  # whose value is being read
        self._types = ANY  # that it may have
        self._value: str | None = ""  # held until its type is known; None while it streams as a string
        self._ending = False

    @classmethod
    def open(cls, match: regex.Match[str], schemas: dict[str, Signature]) -> Self | None:
        name = match["name"].strip(" \"'")
        return cls(name, schemas[name]) if name in schemas else None

    def read(self, scanner: Scanner) -> str:
        written: list[str] = []
        while not self.closed and (self._read_between if self._key is None else self._read_value)(scanner, written):
            pass
        return "".join(written)

    def _read_between(self, scanner: Scanner, written: list[str]) -> bool:
        if self._ending:
            self.closed = _skip(scanner, "</tool_call>")
            return False
        scanner.text = scanner.text.lstrip()
        match = self._NEXT.match(scanner.text, partial=True, concurrent=False)
        if match and match.partial:
            return False
        scanner.text = scanner.text[match.end() if match else 0 :]
        if match and match["key"]:
            self._key, self._value = match["key"].strip(), ""
            self._types = self._parameters.get(self._key, ANY)
            written.append(f"{', ' if self._seen else '{'}{_quote(self._key)}: ")
            self._seen.add(self._key)
        else:
            written.append("}" if self._seen else "{}")
            self._ending = bool(match and match["inner"])
            self.closed = not self._ending
        return True

    def _read_value(self, scanner: Scanner, written: list[str]) -> bool:
        text, match = scanner.until(self._VALUE_END)
        ended = match is not None
        if match and match["key"] and (match["key"] in self._seen or match["key"] not in self._parameters):
            text, ended = text + match[0], False  # not a parameter that the call still lacks
        if self._value is None:
            written.append(_quote(text)[1:-1])
        else:
            self._value += text
            if surely_string(self._value[:_TELLING], self._types):
                written.append(_quote(self._value)[:-1])
                self._value = None
            elif ended:
                written.append(as_json(self._value, self._types))
        if ended:
            written.append('"' if self._value is None else "")
            self._key = None
        return match is not None


class JsonCall:
    # In the usual order the arguments can stream. In any other, the whole call has to be read first.
    OPENING = regex.compile(
        rf'{GAP}(?:<tool_call>{GAP}(?:\{{{GAP}"name"{GAP}:{GAP}"(?P<name>[^"{END}]{{1,256}})"{GAP},'
        rf'{GAP}"(?:arguments|parameters)"{GAP}:{GAP}(?=\{{)'
        rf"|(?P<whole>\{{(?:(?!</?tool_call>)[^{END}])*+)(?:</tool_call>|(?=<tool_call>|{END})))|(?P<end>{END}))"
    )
    _IN_STRING = regex.compile(rf'\\[^{END}]|["\x00-\x1f]|\\?(?={END})')
    _OUTSIDE = regex.compile(rf'["{{}}\[\]]|{GAP}(?=</?tool_call>|{END})')

    def __init__(self, name: str, whole: str | None = None) -> None:
        self.name = name
        self.closed = False
        self._whole = whole
        self._closers: list[str] = []  # of the brackets and the string that are open
        self._trailer: list[str] = []  # what follows the arguments, once they are complete

    @classmethod
    def open(cls, match: regex.Match[str], schemas: dict[str, Signature]) -> Self | None:
        if match["name"]:
            return cls(match["name"]) if match["name"] in schemas else None
        try:
            call = read_json(match["whole"])
            arguments = call.get("arguments") or call.get("parameters") or {}
            arguments = read_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        known = isinstance(call.get("name"), str) and call["name"] in schemas and isinstance(arguments, dict)
        return cls(call["name"], json.dumps(arguments, ensure_ascii=False)) if known else None

    def read(self, scanner: Scanner) -> str:
        if self._whole:
            self.closed = True
            return self._whole
        written = []
        while not self._trailer:
            in_string = self._closers[-1:] == ['"']
            text, match = scanner.until(self._IN_STRING if in_string else self._OUTSIDE)
            written.append(text)
            if match is None:
                return "".join(written)
            written.append(self._follow(match[0], in_string))
            if not self._closers:
                self._trailer = ["}", "</tool_call>"]
        while self._trailer and _skip(scanner, self._trailer[0]):
            del self._trailer[0]
        self.closed = not self._trailer
        return "".join(written)

    def _follow(self, mark: str, in_string: bool) -> str:
        closers = self._closers
        if in_string and mark not in ('"', "\\", ""):
            return mark if mark[0] == "\\" else _quote(mark)[1:-1]  # JSON forbids a raw line break or tab here
        if not in_string and mark in ('"', "{", "["):
            closers.append({'"': '"', "{": "}", "[": "]"}[mark])
            return mark
        return closers.pop()  # its closer, or else the end of the call, which closes all in turn


def _skip(scanner: Scanner, tag: str) -> bool:
    """Drops a closing tag if it comes next. False while that is not yet known."""
    text = scanner.text = scanner.text.lstrip()
    if len(text) < len(tag) and tag.startswith(text):
        return False
    scanner.text = text.removeprefix(tag)
    return True


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
