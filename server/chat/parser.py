"""Splits a reply into thought, answer and tool calls. How the text is cut into pieces never changes the result."""

from dataclasses import dataclass
from typing import Literal

import regex

from pagemill.server.chat.calls import JsonCall, XmlCall
from pagemill.server.chat.scanner import END, Piece, Scanner
from pagemill.server.chat.values import Signature
from pagemill.server.text.template import CallForm

# Where a reply starts: outside any thought, at the start of one, in the middle of one, or where the model may open one.
Thinking = Literal["no", "open", "resumed", "maybe"]

_OWN_THOUGHT = regex.compile(r"\A\s{0,64}<think>")
_THOUGHT_END = regex.compile(rf"\n{{0,64}}(?:(?P<closed></think>)|{END})")
_THOUGHT_END_OR_CALL = regex.compile(rf"\n{{0,64}}(?:(?P<closed></think>)|{END}|(?P<call><tool_call>))")
_FENCE = regex.compile(r"^ {0,3}```", regex.MULTILINE)
_FENCE_WIDTH = 6
_LONGEST_OPENING = 1024  # characters. Only a JSON call that must be read whole is held for longer.


@dataclass(frozen=True)
class Tools:
    form: CallForm
    schemas: dict[str, Signature]  # by the tool's name
    parallel: bool = True


class ReplyParser:
    def __init__(self, thinking: Thinking = "no", tools: Tools | None = None) -> None:
        self.thinking = thinking in ("open", "resumed")
        self._undecided = thinking == "maybe"
        self._after_tag = thinking == "open"  # newlines here belong to the format
        self._tools = tools
        self._scanner = Scanner()
        self._answer = _Answer(tools)
        self._trial: _Trial | None = None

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
        while self.thinking and self._think(pieces):
            pass
        if not self.thinking:
            self._skip_newlines()
            pieces += self._answer.feed(scanner.text)
            scanner.text = ""
        return pieces

    def finish(self, complete: bool) -> list[Piece]:
        """Gives what was held back. `complete`: the model ended the reply, so what it left open can be closed."""
        if complete:
            return self.feed(END)
        pieces: list[Piece] = []
        if self._trial:
            self._scanner.text, self._trial = self._trial.text(), None
        if self.thinking:
            return [("reasoning", text)] if (text := self._scanner.text) else []
        if self._undecided:
            pieces += self._answer.feed(self._scanner.text)
        return pieces + self._answer.cut_short()

    def _skip_newlines(self) -> None:
        if self._after_tag:
            self._scanner.text = self._scanner.text.lstrip("\n")
            self._after_tag = not self._scanner.text

    def _think(self, pieces: list[Piece]) -> bool:
        """Reads on in the thought. False when it needs more text."""
        scanner = self._scanner
        if self._trial:
            return self._try_calls(self._trial, pieces)
        self._skip_newlines()
        text, match = scanner.until(_THOUGHT_END_OR_CALL if self._tools else _THOUGHT_END)
        if text:
            pieces.append(("reasoning", text))
        if match is None:
            return False
        if match.lastgroup == "closed":
            self.thinking, self._after_tag = False, True
        elif match.lastgroup == "call":
            assert self._tools
            self._trial, scanner.text = _Trial(self._tools), match[0] + scanner.text
        return True

    def _try_calls(self, trial: "_Trial", pieces: list[Piece]) -> bool:
        """Calls inside a thought are real only if nothing follows them. Until that is known they are held."""
        text, self._scanner.text = self._scanner.text, ""
        if not trial.feed(text):
            held = trial.text()
            cut = held.index("<") + 1
            pieces.append(("reasoning", held[:cut]))
            self._scanner.text, self._trial = held[cut:], None
            return True
        if text.endswith(END):
            self._scanner.text, self._trial, self.thinking = trial.text(), None, False
        return False


class _Trial:
    def __init__(self, tools: Tools) -> None:
        self._answer = _Answer(Tools(tools.form, tools.schemas))
        self._held: list[str] = []
        self._tail = ""

    def feed(self, text: str) -> bool:
        """False once the text is known to be more than a run of calls."""
        self._held.append(text)
        self._tail = self._tail[-len("</think>") :] + text
        return "</think>" not in self._tail and all(kind != "content" for kind, _ in self._answer.feed(text))

    def text(self) -> str:
        return "".join(self._held)


class _Answer:
    """Text with calls in it. Markup is a call only if it names an offered tool and is not quoted as code."""

    def __init__(self, tools: Tools | None) -> None:
        self.calls = 0
        self.done = False
        self._tools = tools
        self._form = XmlCall if tools and tools.form == "xml" else JsonCall
        self._scanner = Scanner()
        self._call: XmlCall | JsonCall | None = None
        self._said: list[str] = []  # since the last call, less what has been searched for fences
        self._fences = 0  # in that
        self._spoke = False

    def feed(self, text: str) -> list[Piece]:
        if self._tools is None:
            return [("content", text)] if (text := text.removesuffix(END)) else []
        scanner = self._scanner
        latest, held = scanner.text[-len("tool_call>") :] + text, len(scanner.text)
        scanner.text += text
        if held > _LONGEST_OPENING and not self._call and "tool_call>" not in latest and END not in latest:
            return []  # nothing else can end it, and a search for each token would be quadratic
        pieces: list[Piece] = []
        while not self.done:
            if self._call:
                if arguments := self._call.read(scanner):
                    pieces.append(("arguments", arguments))
                if not self._call.closed:
                    break
                self._call, self.done = None, not self._tools.parallel
                continue
            text, match = scanner.until(self._form.OPENING)
            self._say(text, pieces)
            if match is None:
                break
            if match.lastgroup == "end":
                self._say(match[0].removesuffix(END), pieces)
            elif not self._quoted(match[0]) and (call := self._form.open(match, self._tools.schemas)):
                pieces.append(("call", call.name))
                self._call, self._said, self._fences, self.calls = call, [], 0, self.calls + 1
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
        if self.calls and not self._said and text:  # the space after a call is the format's
            text = ("\n\n" if self._spoke else "") + text.lstrip() if text.strip() else ""
        if text:
            self._said.append(text)
            self._spoke = True
            pieces.append(("content", text))

    def _quoted(self, markup: str) -> bool:
        said = "".join(self._said)
        if said:  # of its last line, only the start and the last character can still matter
            earlier, _, line = said.rpartition("\n")
            self._fences += len(_FENCE.findall(earlier))
            said = "\n" + line[:_FENCE_WIDTH] + line[_FENCE_WIDTH:][-1:]
            self._said = [said]
        if said and "<tool_call>" not in markup and "\n<" not in markup:
            return True  # models do forget the outer tag, but in the middle of a line the inner one alone is talk
        return (said.endswith("`") and markup.startswith("<")) or (self._fences + len(_FENCE.findall(said))) % 2 == 1
