"""Readers of one tool call, in Qwen3.5's XML-like form and in the JSON form of Qwen2 and Qwen3.

Each gives the call's arguments as JSON text, as early as it can, and supplies the closing tags that a model forgets.
A search gives a whole match in preference to an earlier partial one, so within a pattern no alternative may be complete
while one that starts before it still waits for text.
"""

import json
from typing import Self

import regex

from pagemill.server.chat.parsing.scanner import END, GAP, Scanner
from pagemill.server.chat.parsing.values import as_json, read_untidy_json, surely_string
from pagemill.server.chat.schemas.signatures import ANY, OTHERS, Signature

_NAME = rf"[^<>\n{END}]{{1,256}}"
_KEY = rf"<parameter=(?P<key>{_NAME})>"
_TELLING = 1024  # characters. A value that is not known to be a string by then is held to its end, and not read again.
_TAG = r"[\w:=.-]{1,64}"
_CLOSER = regex.compile(rf"</{_TAG}>")
_STRAY = rf"{GAP}</(?!parameter>){_TAG}>"
_STRUCTURE = rf"{GAP}(?:<parameter=|</function>|</tool_call>|<tool_call>|{END})"
_PARAMETER_TAG = regex.compile(r"param(?:eters?)?(?:[=:_].*)?")


class XmlCall:
    OPENING = regex.compile(rf"{GAP}(?:(?:<tool_call>{GAP})?<function=(?P<name>{_NAME})>|(?P<end>{END}))")
    _NEXT = regex.compile(rf"{_KEY}(?:\n|(?=[^\n]))|</tool_call>|(?P<stray></{_TAG}>)")
    # A closing tag counts only where the call's structure goes on after it, so a value may hold such tags itself.
    _IN_VALUE = regex.compile(
        rf"\n</parameter>(?=(?P<doubled>\n</parameter>){_STRUCTURE})"
        rf"|\n?</parameter>(?=(?:{_STRAY}){{0,4}}{_STRUCTURE})"
        rf"|\n?</(?!function>|tool_call>)(?P<tag>{_TAG})>(?={_STRUCTURE})"
        rf"|\n(?:</function>\n)?(?={_KEY})"
        rf"|\n?(?=(?:</function>{GAP})?(?:</tool_call>{GAP})?{END})"
        rf"|\n(?=(?:</function>{GAP})?</tool_call>{GAP}<tool_call>)"
        rf"|(?P<element><parameter[ >])"
        rf"|(?P<example><function={_NAME}>)(?={GAP}(?:<parameter=|</function>))"
    )
    # Example calls in a value end at the closing tag after which the value goes on.
    _EXAMPLE_END = regex.compile(
        rf"</(?:function|tool_call)>(?={GAP}+(?!</?tool_call>|<function=)[^{END}]{{12}})|(?P<end>{END})"
    )

    def __init__(self, name: str, parameters: Signature) -> None:
        self.name = name
        self.closed = False
        self._parameters = parameters
        self._seen: set[str] = set()
        self._key: str | None = None  # whose value is being read
        self._types = ANY  # that it may have
        self._value: list[str] | None = []  # held until its type is known; None while it streams as a string
        self._start = ""  # of that
        self._has_element = False  # it has opened a <parameter> of its own
        self._example: list[str] | None = None  # a call that it quotes, held until that is known to be whole

    @classmethod
    def open(cls, match: regex.Match[str], schemas: dict[str, Signature]) -> Self | None:
        name = match["name"].strip(" \"'")
        return cls(name, schemas.get(name, {}))

    def read(self, scanner: Scanner) -> str:
        written: list[str] = []
        going = True
        while going and not self.closed:
            if self._example is not None:
                going = self._read_example(self._example, scanner, written)
            else:
                going = (self._read_between if self._key is None else self._read_value)(scanner, written)
        return "".join(written)

    def _read_between(self, scanner: Scanner, written: list[str]) -> bool:
        scanner.text = scanner.text.lstrip()
        match = self._NEXT.match(scanner.text, partial=True, concurrent=False)
        if match and match.partial:
            return False
        scanner.text = scanner.text[match.end() if match else 0 :]
        if match and match["key"]:
            self._key, self._value, self._start, self._has_element = match["key"].strip(), [], "", False
            self._types = self._parameters.get(self._key) or self._parameters.get(OTHERS, ANY)
            written.append(f"{', ' if self._seen else '{'}{_quote(self._key)}: ")
            self._seen.add(self._key)
        elif not (match and match["stray"]):
            written.append("}" if self._seen else "{}")
            self.closed = True
        return True

    def _read_value(self, scanner: Scanner, written: list[str]) -> bool:
        text, match = scanner.until(self._IN_VALUE)
        self._write(text, written)
        if match is None:
            return False
        if match["example"] and not scanner.replaying:
            self._example = [match[0]]
        elif not self._ends_value(match):
            self._write(match[0], written)
        else:
            written.append('"' if self._value is None else as_json("".join(self._value), self._types))
            self._key = None
        return True

    def _ends_value(self, match: regex.Match[str]) -> bool:
        found = match.groupdict()
        if tag := found.get("tag"):
            return tag == self._key or bool(_PARAMETER_TAG.fullmatch(tag))
        key = found.get("key")
        if found.get("element") or (key and (key in self._seen or key not in self._parameters)):
            self._has_element = True
            return False
        return not (found["example"] or (found.get("doubled") and self._has_element))

    def _read_example(self, held: list[str], scanner: Scanner, written: list[str]) -> bool:
        text, match = scanner.until(self._EXAMPLE_END)
        held.append(text)
        if match is None:
            return False
        text, self._example = "".join(held) + match[0], None
        if match["end"]:  # it was part of a call only, and the closing tags were the real ones
            scanner.text, scanner.replaying = text, True
        else:
            self._write(text, written)
        return True

    def _write(self, text: str, written: list[str]) -> None:
        if self._value is None:
            written.append(_quote(text)[1:-1])
            return
        self._value.append(text)
        self._start += text[: _TELLING - len(self._start)]
        if surely_string(self._start, self._types):
            written.append(_quote("".join(self._value))[:-1])
            self._value = None


class GuidedXmlCall(XmlCall):
    """Under a grammar nothing is guessed: a value ends exactly where the grammar ended it."""

    _IN_VALUE = regex.compile(rf"\n</parameter>\n|(?={END})|(?P<example><function={_NAME}>\n<parameter=)")
    _EXAMPLE_END = regex.compile(rf"</function>|(?P<end>{END})")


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
            return cls(match["name"])
        try:
            call = read_untidy_json(match["whole"])
            arguments = call.get("arguments") or call.get("parameters") or {}
            arguments = read_untidy_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        sound = isinstance(call.get("name"), str) and isinstance(arguments, dict)
        return cls(call["name"], json.dumps(arguments, ensure_ascii=False)) if sound else None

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
            escape = mark[0] == "\\" and mark[1] in '"\\/bfnrtu'
            return mark if escape else _quote(mark)[1:-1]  # JSON forbids a raw line break or a lone backslash here
        if not in_string and mark in ('"', "{", "["):
            closers.append({'"': '"', "{": "}", "[": "]"}[mark])
            return mark
        return closers.pop()  # its closer, or else the end of the call, which closes all in turn


def skip_closers(scanner: Scanner) -> bool:
    """Drops the closing tags that come next. False while more of them may follow."""
    while match := _CLOSER.match(text := scanner.text.lstrip(), partial=True, concurrent=False):
        if match.partial:
            scanner.text = text
            return False
        scanner.text = text[match.end() :]
    scanner.text = text
    return True


def _skip(scanner: Scanner, tag: str) -> bool:
    """Drops a closing tag if it comes next. False while that is not yet known."""
    text = scanner.text = scanner.text.lstrip()
    if len(text) < len(tag) and tag.startswith(text):
        return False
    scanner.text = text.removeprefix(tag)
    return True


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
