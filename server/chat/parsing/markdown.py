"""Parses just enough of a reply's Markdown to tell whether a tag is inside code, by CommonMark's rules."""

import re

_LINE = re.compile(r"(?P<indent> *)(?P<bullets>(?:(?:[-+*]|\d{1,9}[.)]) +)*)(?P<fence>`{3,}|~{3,})?")
_TICKS = re.compile(r"(\\*+)(`*+)")


class Markdown:
    """Tracks code blocks and inline code. Text is parsed only when a tag arrives, and only once."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        # This is true if the unread text continues a line that was partly parsed.
        self._begun = False
        # This is the fence that opened the current code block, if there is one.
        self._fence = ""
        # This is true while the line that opened the code block is being read.
        self._in_info = False
        # The text of the current list item starts at this column.
        self._margin = 0
        # This many backticks opened the current inline code.
        self._span = 0
        # This is true if the last tag was inside inline code.
        self._quoting = False

    def add(self, text: str) -> None:
        self._unread.append(text)

    def quotes(self, lead: str) -> bool:
        """Returns whether the next tag is inside code. `lead` is the whitespace before the tag, and its `<`."""
        lines = "".join([*self._unread, lead]).split("\n")
        if self._begun:
            self._continue_line(lines.pop(0))
        for line in lines:
            self._start_line(line.expandtabs(4))
        self._unread, self._begun = [], True
        # An unclosed backtick is plain text, but that is known too late. So a tag that starts a line counts as real.
        self._quoting = bool(self._span) and (self._quoting or "\n" not in lead)
        return bool(self._fence) or self._quoting

    def _start_line(self, line: str) -> None:
        start = _LINE.match(line)
        assert start
        indent, fence, rest = len(start["indent"]), start["fence"] or "", line[start.end() :]
        self._in_info = False
        if self._fence:
            if fence.startswith(self._fence) and indent < self._margin + 4 and not (start["bullets"] or rest.strip()):
                self._fence = ""
            return
        if start["bullets"]:
            self._margin, self._span = start.end("bullets"), 0
        elif line.strip():
            self._margin = min(self._margin, indent)
        else:
            self._span = 0
        if fence and indent < self._margin + 4:
            self._fence, self._in_info, self._span = fence, True, 0
            line = rest
        self._continue_line(line)

    def _continue_line(self, text: str) -> None:
        if "`" not in text:
            return
        # A backtick later on the opening line means that the fence was inline code.
        if self._in_info and self._fence.startswith("`"):
            self._fence, self._span = "", len(self._fence)
        if not self._fence:
            for slashes, ticks in _TICKS.findall(text):
                if not self._span:
                    self._span = len(ticks[len(slashes) % 2 :])
                elif len(ticks) == self._span:
                    self._span = 0
