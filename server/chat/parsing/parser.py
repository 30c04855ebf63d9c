"""Splits a reply into thought, answer and tool calls. How the text is cut into pieces never changes the result."""

from dataclasses import replace

import regex

from pagemill.server.chat.parsing.markdown import Markdown
from pagemill.server.chat.parsing.scanner import END, GAP, Piece, Scanner
from pagemill.server.chat.parsing.tool_calls import GuidedXmlCall, JsonCall, XmlCall, skip_closers
from pagemill.server.chat.request import Thinking
from pagemill.server.chat.schemas.signatures import Tools

_OWN_THOUGHT = regex.compile(r"\A\s{0,64}<think>")
_THOUGHT_END = regex.compile(rf"\n{{0,64}}(?:(?P<closed></think>)|{END})")
_NO_ANSWER = regex.compile(rf"{GAP}{END}")
_TOOL_NAME = regex.compile(r"\w[\w.:/-]{0,255}")
_LONGEST_OPENING = 1024  # characters. Only a JSON call that must be read whole is held for longer.


class ReplyParser:
    def __init__(self, thinking: Thinking = "no", tools: Tools | None = None) -> None:
        self.thinking = thinking in ("open", "resumed")
        self._undecided = thinking == "maybe"
        self._after_tag = thinking == "open"  # newlines here belong to the format
        self._scanner = Scanner()
        self._answer = _Answer(tools)
        self._last_calls = _LastCalls(tools) if tools and not tools.guided else None

    @property
    def calls(self) -> int:
        return self._answer.calls

    @property
    def done(self) -> bool:
        """The one call that was allowed is complete, so the sequence can end."""
        return self._answer.done

    def feed(self, text: str) -> list[Piece]:
        if not (self.thinking or self._undecided or self._after_tag):
            return self._answer.feed(text)
        scanner = self._scanner
        scanner.text += text
        if self._undecided:
            match = _OWN_THOUGHT.match(scanner.text, partial=True, concurrent=False)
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
            pieces += self._answer.feed(scanner.text)
            scanner.text = ""
        return pieces

    def finish(self, complete: bool) -> list[Piece]:
        """Gives what was held back. `complete`: the model ended the reply, so what it left open can be closed."""
        if complete:
            return self.feed(END)
        thought, text = self._last_calls.rest() if self._last_calls else "", self._scanner.text
        if self.thinking:
            thought, text = thought + text, ""
        pieces: list[Piece] = [("reasoning", thought)] if thought else []
        pieces += self._answer.feed(text.lstrip("\n") if self._after_tag else text)
        return pieces + self._answer.cut_short()

    def _skip_newlines(self) -> None:
        if self._after_tag:
            self._scanner.text = self._scanner.text.lstrip("\n")
            self._after_tag = not self._scanner.text

    def _think(self, pieces: list[Piece]) -> None:
        self._skip_newlines()
        text, match = self._scanner.until(_THOUGHT_END)
        if self._last_calls:
            text = self._last_calls.feed(text) + (self._last_calls.feed(END) if match else "")
        if text:
            pieces.append(("reasoning", text))
        if match:
            self.thinking, self._after_tag = False, True
            self._scanner.text += "" if match["closed"] else END

    def _settle_calls(self, pieces: list[Piece]) -> bool:
        """Calls that end a thought are real only if no answer follows. False while that is not yet known."""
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
    """Passes a thought on, but holds back a run of calls until something follows it."""

    def __init__(self, tools: Tools) -> None:
        self._reader = _Answer(replace(tools, parallel=True))
        self._held: list[str] = []
        self._passed = 0  # characters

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


class _Answer:
    """Text with calls in it."""

    def __init__(self, tools: Tools | None) -> None:
        self.calls = 0
        self.done = False
        self.run_start: int | None = None  # the position of the first call that no text has followed yet
        self._tools = tools
        self._form = (GuidedXmlCall if tools.guided else XmlCall) if tools and tools.form == "xml" else JsonCall
        self._scanner = Scanner()
        self._length = 0
        self._call: XmlCall | JsonCall | None = None
        self._after_call = False  # where closing tags are strays
        self._markdown = Markdown()
        self._spoke = False

    @property
    def position(self) -> int:
        """How many characters have been taken."""
        return self._length - len(self._scanner.text)

    def feed(self, text: str) -> list[Piece]:
        if self._tools is None:
            return [("content", text)] if (text := text.removesuffix(END)) else []
        scanner = self._scanner
        latest, held = scanner.text[-len("tool_call>") :] + text, len(scanner.text)
        scanner.text += text
        self._length += len(text)
        if held > _LONGEST_OPENING and not self._call and "tool_call>" not in latest and END not in latest:
            return []  # nothing else can end it, and a search for each token would be quadratic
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
            self._say(text, pieces)
            self._markdown.add(text)
            if match is None:
                break
            if match.lastgroup == "end":
                self._say(match[0].removesuffix(END), pieces)
            elif call := self._open(match, self._tools):
                pieces.append(("call", call.name))
                self._call, self._markdown, self.calls = call, Markdown(), self.calls + 1
                if self.run_start is None:
                    self.run_start = self.position - len(match[0])
            else:
                self._say(scanner.reject(match), pieces)
        return pieces

    def cut_short(self) -> list[Piece]:
        """An unfinished call keeps its unfinished JSON, so that no client takes it for a whole one."""
        pieces: list[Piece] = []
        if not self._call and not self.done:
            self._say(self._scanner.text, pieces)
        return pieces

    def _say(self, text: str, pieces: list[Piece]) -> None:
        if self.run_start is not None:  # the space after a call is the format's
            text = ("\n\n" if self._spoke else "") + text.lstrip() if text.strip() else ""
        if text:
            self._spoke, self.run_start = True, None
            pieces.append(("content", text))

    def _open(self, match: regex.Match[str], tools: Tools) -> XmlCall | JsonCall | None:
        """The call that this markup starts, unless it is only talked about."""
        lead = match[0][: match[0].index("<") + 1]
        wrapped = match[0].lstrip().startswith("<tool_call>\n" if tools.guided else "<tool_call>")
        # Models do forget the outer tag, but in the middle of a line the inner one alone is talk.
        starts_line = lead.endswith("\n<") or not self._spoke or self.run_start is not None
        if self._markdown.quotes(lead) or not (wrapped or (starts_line and not tools.guided)):
            return None
        call = self._form.open(match, tools.schemas)
        if call is None or call.name in tools.schemas:
            return call
        # The client tells the model that there is no such tool, and the model can try again.
        return call if wrapped and not tools.guided and _TOOL_NAME.fullmatch(call.name) else None
