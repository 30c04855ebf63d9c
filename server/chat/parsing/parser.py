"""Splits a reply into reasoning, content and tool calls. The result never depends on how the text is chunked."""

from dataclasses import replace

import regex

from pagemill.server.chat.parsing.markdown import Markdown
from pagemill.server.chat.parsing.scanner import END, GAP, Piece, Scanner
from pagemill.server.chat.parsing.tool_calls import GuidedXmlCall, JsonCall, XmlCall, skip_closers
from pagemill.server.chat.request import Thinking
from pagemill.server.chat.schemas.signatures import Tools

_OWN_REASONING = regex.compile(r"\A\s{0,64}<think>")
_REASONING_END = regex.compile(rf"\n{{0,64}}(?:(?P<closed></think>)|{END})")
_NO_ANSWER = regex.compile(rf"{GAP}{END}")
_TOOL_NAME = regex.compile(r"\w[\w.:/-]{0,255}")
# A tool call's opening has at most this many characters, unless it is JSON that must be read whole.
_LONGEST_OPENING = 1024


class ReplyParser:
    def __init__(self, thinking: Thinking = "no", tools: Tools | None = None) -> None:
        self.thinking = thinking in ("open", "resumed")
        self._undecided = thinking == "maybe"
        # Newlines right after <think> or </think> belong to the format, and are dropped.
        self._after_tag = thinking == "open"
        self._scanner = Scanner()
        self.answer = AnswerParser(tools)
        self._last_calls = _LastCalls(tools) if tools and not tools.guided else None

    def feed(self, text: str) -> list[Piece]:
        if not (self.thinking or self._undecided or self._after_tag):
            return self.answer.feed(text)
        scanner = self._scanner
        scanner.text += text
        if self._undecided:
            match = _OWN_REASONING.match(scanner.text, partial=True, concurrent=False)
            if match and match.partial:
                return []
            self._undecided = False
            if match:
                scanner.text, self.thinking, self._after_tag = scanner.text[match.end() :], True, True
        pieces: list[Piece] = []
        if self.thinking:
            self._think(pieces)
        if not self.thinking and self._settle_calls(pieces):
            self._skip_newlines()
            pieces += self.answer.feed(scanner.text)
            scanner.text = ""
        return pieces

    def finish(self, complete: bool) -> list[Piece]:
        """Returns the buffered text. If the model ended the reply itself (`complete`), open tags are closed."""
        if complete:
            return self.feed(END)
        reasoning = self._last_calls.rest() if self._last_calls else ""
        text = self._scanner.text
        if self.thinking:
            reasoning, text = reasoning + text, ""
        pieces: list[Piece] = [("reasoning", reasoning)] if reasoning else []
        pieces += self.answer.feed(text.lstrip("\n") if self._after_tag else text)
        return pieces + self.answer.cut_short()

    def _skip_newlines(self) -> None:
        if self._after_tag:
            self._scanner.text = self._scanner.text.lstrip("\n")
            self._after_tag = not self._scanner.text

    def _think(self, pieces: list[Piece]) -> None:
        self._skip_newlines()
        text, match = self._scanner.until(_REASONING_END)
        if self._last_calls:
            text = self._last_calls.feed(text) + (self._last_calls.feed(END) if match else "")
        if text:
            pieces.append(("reasoning", text))
        if match:
            self.thinking, self._after_tag = False, True
            if not match["closed"]:
                self._scanner.text += END

    def _settle_calls(self, pieces: list[Piece]) -> bool:
        """Treats tool calls at the end of reasoning as real if no answer follows. Returns False until that is known."""
        if self._last_calls and self._last_calls.found:
            match = _NO_ANSWER.match(self._scanner.text, partial=True, concurrent=False)
            if match and match.partial:
                return False
            if match:
                self._scanner.text = self._last_calls.rest() + END
            else:
                pieces.append(("reasoning", self._last_calls.rest()))
        self._last_calls = None
        return True


class _LastCalls:
    """Passes reasoning through, but buffers a run of tool calls until other text follows it."""

    def __init__(self, tools: Tools) -> None:
        self._reader = AnswerParser(replace(tools, parallel=True))
        self._held: list[str] = []
        # This counts the characters that have been passed through.
        self._passed = 0

    @property
    def found(self) -> bool:
        return self._reader.run_start is not None

    def feed(self, text: str) -> str:
        reader = self._reader
        reader.feed(text)
        self._held.append(text.removesuffix(END))
        count = (reader.position if reader.run_start is None else reader.run_start) - self._passed
        if count <= 0:
            return ""
        held = self.rest()
        self._held, self._passed = [held[count:]], self._passed + count
        return held[:count]

    def rest(self) -> str:
        return "".join(self._held)


class AnswerParser:
    """Parses the text after the reasoning into content and tool calls."""

    def __init__(self, tools: Tools | None) -> None:
        self.calls = 0
        # This is true once the only allowed tool call is complete, so that the sequence can end.
        self.done = False
        # This is the position of the first tool call that no content has followed yet.
        self.run_start: int | None = None
        self._tools = tools
        self._form: type[XmlCall | JsonCall] = JsonCall
        if tools and tools.form == "xml":
            self._form = GuidedXmlCall if tools.guided else XmlCall
        self._scanner = Scanner()
        self._length = 0
        self._call: XmlCall | JsonCall | None = None
        # Stray closing tags are dropped right after a tool call.
        self._after_call = False
        self._markdown = Markdown()
        self._has_content = False

    @property
    def position(self) -> int:
        """The number of characters that have been consumed."""
        return self._length - len(self._scanner.text)

    def feed(self, text: str) -> list[Piece]:
        if self._tools is None:
            text = text.removesuffix(END)
            return [("content", text)] if text else []
        scanner = self._scanner
        latest, held = scanner.text[-len("tool_call>") :] + text, len(scanner.text)
        scanner.text += text
        self._length += len(text)
        if held > _LONGEST_OPENING and not self._call and "tool_call>" not in latest and END not in latest:
            # Only a tool_call tag or END can finish the buffered text, and a search per token would be quadratic.
            return []
        pieces: list[Piece] = []
        while not self.done:
            if self._call:
                if arguments := self._call.read(scanner):
                    pieces.append(("arguments", arguments))
                if not self._call.closed:
                    break
                self._call, self._after_call, self.done = None, True, not self._tools.parallel
                continue
            if self._after_call and not skip_closers(scanner):
                break
            self._after_call = False
            text, match = scanner.until(self._form.OPENING)
            self._add_content(text, pieces)
            self._markdown.add(text)
            if match is None:
                break
            if match.lastgroup == "end":
                self._add_content(match[0].removesuffix(END), pieces)
            elif call := self._open(match, self._tools):
                pieces.append(("call", call.name))
                self._call, self._markdown, self.calls = call, Markdown(), self.calls + 1
                if self.run_start is None:
                    self.run_start = self.position - len(match[0])
            else:
                self._add_content(scanner.reject(match), pieces)
        return pieces

    def cut_short(self) -> list[Piece]:
        """Flushes a truncated reply. An unfinished tool call keeps its invalid JSON, so that no client runs it."""
        pieces: list[Piece] = []
        if not self._call and not self.done:
            self._add_content(self._scanner.text, pieces)
        return pieces

    def _add_content(self, text: str, pieces: list[Piece]) -> None:
        if self.run_start is not None:
            # Whitespace after a tool call belongs to the format.
            text = text.lstrip()
            if text and self._has_content:
                text = "\n\n" + text
        if text:
            self._has_content, self.run_start = True, None
            pieces.append(("content", text))

    def _open(self, match: regex.Match[str], tools: Tools) -> XmlCall | JsonCall | None:
        """Returns the tool call that this markup starts, or None if the model only mentions the markup."""
        lead = match[0][: match[0].index("<") + 1]
        wrapped = match[0].lstrip().startswith("<tool_call>\n" if tools.guided else "<tool_call>")
        # Models do forget <tool_call>, so <function=...> alone opens a tool call, but only at the start of a line.
        starts_line = lead.endswith("\n<") or not self._has_content or self.run_start is not None
        if self._markdown.quotes(lead) or not (wrapped or (starts_line and not tools.guided)):
            return None
        call = self._form.open(match, tools.schemas)
        if call is None or call.name in tools.schemas:
            return call
        # A call to an unknown tool is passed on, so that the client can report it and the model can try again.
        return call if wrapped and not tools.guided and _TOOL_NAME.fullmatch(call.name) else None
