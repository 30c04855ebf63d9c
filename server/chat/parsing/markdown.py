"""Follows a reply's Markdown just far enough to tell whether a tag stands in code, by CommonMark's rules."""

import re

_LINE = re.compile(r"(?P<indent> *)(?P<bullets>(?:(?:[-+*]|\d{1,9}[.)]) +)*)(?P<fence>`{3,}|~{3,})?")
_TICKS = re.compile(r"(\\*+)(`*+)")


class Markdown:
    """Text is read only when a tag comes, and only once."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._begun = False  # the unread text continues a line
        self._fence = ""  # that opened the block of code
        self._in_info = False  # on that fence's own line
        self._margin = 0  # where the text of the current list item starts
        self._span = 0  # how many backticks opened the inline code
        self._quoting = False  # the last tag was in inline code

    def add(self, text: str) -> None:
        self._unread.append(text)

    def quotes(self, lead: str) -> bool:
        """Adds `lead`, which is the space before a tag and its `<`, and says whether that tag is in code."""
        lines = "".join([*self._unread, lead]).split("\n")
        if self._begun:
            self._continue_line(lines.pop(0))
        for line in lines:
            self._start_line(line.expandtabs(4))
        self._unread, self._begun = [], True
        # A backtick that is never closed is plain text. That is known too late, so a tag that starts a line wins.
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
        if self._in_info and self._fence.startswith("`"):  # no fence after all
            self._fence, self._span = "", len(self._fence)
        if not self._fence:
            for slashes, ticks in _TICKS.findall(text):
                if not self._span:
                    self._span = len(ticks[len(slashes) % 2 :])
                elif len(ticks) == self._span:
                    self._span = 0
