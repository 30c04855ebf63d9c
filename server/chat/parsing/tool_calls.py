"""Streaming parsers of one tool call, in Qwen3.5's XML-like format and in the JSON format of Qwen2 and Qwen3.

Each emits the arguments as JSON text as early as it can, and supplies the closing tags that a model forgets. A regex
search prefers a complete match to an earlier partial one. So within a pattern, no alternative may be complete while one
that starts before it is still waiting for text.
"""

from typing import Self

import regex

from pagemill.server.chat.parsing.scanner import END, GAP, Scanner
from pagemill.server.chat.parsing.values import as_json, read_lenient_json, surely_string
from pagemill.server.chat.schemas.signatures import ANY, OTHERS, Signature
from pagemill.server.fields.base import to_json

_NAME = rf"[^<>\n{END}]{{1,256}}"
_KEY = rf"<parameter=(?P<key>{_NAME})>"
# A value that is not known to be a string after this many characters is buffered to its end without more checks.
_MAX_TYPE_LOOKAHEAD = 1024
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
    # A tool call that a value quotes ends at the closing tag after which the value continues.
    _EXAMPLE_END = regex.compile(
        rf"</(?:function|tool_call)>(?={GAP}+(?!</?tool_call>|<function=)[^{END}]{{12}})|(?P<end>{END})"
    )

    def __init__(self, name: str, parameters: Signature) -> None:
        self.name = name
        self.closed = False
        self._parameters = parameters
        self._seen: set[str] = set()
        # This is the parameter whose value is being read.
        self._key: str | None = None
        # These are the JSON types that the current value may have.
        self._types = ANY
        # The value is buffered here until its type is known. This is None while it streams as a string.
        self._value: list[str] | None = []
        # These are the first characters of the buffered value.
        self._start = ""
        # This is true if the value contains a <parameter> tag of its own.
        self._has_element = False
        # A tool call that the value quotes is buffered here until it is known to be complete.
        self._example: list[str] | None = None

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
            elif self._key is None:
                going = self._read_between(scanner, written)
            else:
                going = self._read_value(scanner, written)
        return "".join(written)

    def _read_between(self, scanner: Scanner, written: list[str]) -> bool:
        scanner.text = scanner.text.lstrip()
        match = self._NEXT.match(scanner.text, partial=True, concurrent=False)
        if match and match.partial:
            return False
        if match:
            scanner.text = scanner.text[match.end() :]
        if match and match["key"]:
            self._key, self._value, self._start, self._has_element = match["key"].strip(), [], "", False
            self._types = self._parameters.get(self._key) or self._parameters.get(OTHERS, ANY)
            written.append(f"{', ' if self._seen else '{'}{to_json(self._key)}: ")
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
        # The value quoted only the start of a tool call, so the closing tags were real. Parse the text again.
        if match["end"]:
            scanner.text, scanner.replaying = text, True
        else:
            self._write(text, written)
        return True

    def _write(self, text: str, written: list[str]) -> None:
        if self._value is None:
            written.append(to_json(text)[1:-1])
            return
        self._value.append(text)
        self._start += text[: _MAX_TYPE_LOOKAHEAD - len(self._start)]
        if surely_string(self._start, self._types):
            written.append(to_json("".join(self._value))[:-1])
            self._value = None


class GuidedXmlCall(XmlCall):
    """Parses a tool call that a grammar has constrained, so a value ends exactly where the grammar ends it."""

    _IN_VALUE = regex.compile(rf"\n</parameter>\n|(?={END})|(?P<example><function={_NAME}>\n<parameter=)")
    _EXAMPLE_END = regex.compile(rf"</function>|(?P<end>{END})")


class JsonCall:
    # The arguments can stream if the name precedes them. Otherwise, the whole tool call must be read first.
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
        # This stack holds the closing character of each open bracket and string.
        self._closers: list[str] = []
        # These closing tags are still expected after the arguments.
        self._trailer: list[str] = []

    @classmethod
    def open(cls, match: regex.Match[str], schemas: dict[str, Signature]) -> Self | None:
        if match["name"]:
            return cls(match["name"])
        try:
            call = read_lenient_json(match["whole"])
            arguments = call.get("arguments") or call.get("parameters") or {}
            arguments = read_lenient_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        sound = isinstance(call.get("name"), str) and isinstance(arguments, dict)
        return cls(call["name"], to_json(arguments)) if sound else None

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
            # JSON forbids a raw line break or a lone backslash in a string, so those are escaped.
            return mark if escape else to_json(mark)[1:-1]
        if not in_string and mark in ('"', "{", "["):
            closers.append({'"': '"', "{": "}", "[": "]"}[mark])
            return mark
        # What was found is either the matching closing character or the end of the tool call, which closes everything
        # in turn.
        return closers.pop()


def skip_closers(scanner: Scanner) -> bool:
    """Drops any closing tags that come next. Returns False while more of them may follow."""
    while match := _CLOSER.match(text := scanner.text.lstrip(), partial=True, concurrent=False):
        if match.partial:
            scanner.text = text
            return False
        scanner.text = text[match.end() :]
    scanner.text = text
    return True


def _skip(scanner: Scanner, tag: str) -> bool:
    """Drops `tag` if it comes next. Returns False while too little text has arrived to tell."""
    text = scanner.text = scanner.text.lstrip()
    if len(text) < len(tag) and tag.startswith(text):
        return False
    scanner.text = text.removeprefix(tag)
    return True
