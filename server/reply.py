"""Turns the engine's outputs for one submission into text, reasoning and tool calls, streamed or not."""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pagemill.engine.ipc.messages import Logprob, Output
from pagemill.server.chat.parsing.parser import ReplyParser
from pagemill.server.chat.parsing.scanner import Piece, joined
from pagemill.server.errors import ApiError
from pagemill.server.repetition import RepetitionDetector
from pagemill.server.submission import Submission
from pagemill.server.text.stops import StopStrings
from pagemill.server.text.tokenizer import Detokenizer, Tokenizer


@dataclass(slots=True)
class Delta:
    """The output that one step added to one choice. A whole choice is the sum of its deltas."""

    index: int
    first: bool = True
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    # A finished choice has "stop", "length", "repetition" or "tool_calls" here.
    finish: str | None = None
    # This is the stop string that ended the choice, if one did.
    stop_string: str | None = None

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish, self.stop_string = later.finish, later.stop_string

    def text(self, kind: str = "content") -> str:
        return "".join([text for each, text in self.pieces if each == kind])

    def calls(self) -> list[tuple[str, str]]:
        """Returns the name and the arguments of each tool call in a whole choice."""
        calls: list[tuple[str, str]] = []
        for kind, text in joined(self.pieces):
            if kind == "call":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = (calls[-1][0], text)
        return calls


def message(choice: Delta) -> dict[str, Any]:
    """Formats a whole choice as an OpenAI assistant message."""
    calls, reasoning = choice.calls(), choice.text("reasoning") or None
    formatted = {
        "role": "assistant",
        "content": choice.text() or (None if calls else ""),
        "reasoning_content": reasoning,
        "reasoning": reasoning,
    }
    return formatted | {"tool_calls": [tool_call(*call) for call in calls]} if calls else formatted


def tool_call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": new_id("call"), "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str, nbytes: int = 12) -> str:
    return f"{prefix}_{secrets.token_hex(nbytes)}"


def failure(output: Output, submission: Submission) -> ApiError:
    cause = output.error or "The engine failed on this request."
    if output.fault == "grammar":
        fields = submission.grammar_fields
        return ApiError(400, f"{' or '.join(fields)} cannot be enforced: {cause}", fields[0])
    if output.fault == "busy":
        return ApiError(429, f"{cause} Try again shortly.", code="queue_full")
    return ApiError(400 if output.fault == "request" else 500, cause)


class Reply:
    def __init__(
        self, submission: Submission, tokenizer: Tokenizer, first_id: int, end_early: Callable[[int], None]
    ) -> None:
        """`end_early` is called with the id of a sequence that the server ends, as it does at a stop string."""
        self.submission, self.tokenizer = submission, tokenizer
        requests, self.n = submission.requests, submission.requests[0].n
        # A prompt's first token has no logprob, so each list starts at its second.
        self.prompt_logprobs: list[list[Logprob]] = [[] for _ in requests]
        self._finishes = Counter[str]()
        self._first_id = first_id
        self._end_early = end_early
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._cached = [0] * len(requests)
        self._tokens = self._reasoning_tokens = 0
        # Outputs wait here until all logprobs of their prompt have arrived.
        self._early: list[Output] = []
        self._choices = [_Choice(index, submission, tokenizer) for index in range(submission.sequences)]

    def take(self, output: Output) -> list[Delta]:
        """Returns the deltas that this output makes ready. Raises ApiError if the sequence failed."""
        index = output.id - self._first_id
        choice = self._choices[index]
        if choice.finished:
            return []
        prompt = index // self.n
        if output.finish == "error":
            error = failure(output, self.submission)
            raise error.of_prompt(prompt) if len(self.submission.requests) > 1 and not error.param else error
        if output.cached_tokens and index % self.n == 0:
            self._cached[prompt] = output.cached_tokens
        if choice.request.prompt_logprobs is None:
            return self._read(choice, output)
        self.prompt_logprobs[prompt] += output.prompt_logprobs or ()
        waiting, self._early, deltas = [*self._early, output], [], []
        for each in waiting:
            choice = self._choices[each.id - self._first_id]
            if len(self.prompt_logprobs[choice.index // self.n]) >= len(choice.request.prompt) - 1:
                deltas += self._read(choice, each)
            elif each.tokens or each.finish:
                self._early.append(each)
        return deltas

    def stop_reason(self, last: Delta) -> str | int | None:
        """Returns vLLM's `stop_reason`: the client's stop string or stop token, or "repetition_detected"."""
        if last.finish == "repetition":
            return "repetition_detected"
        named = last.tokens and last.tokens[-1] in self.submission.named_stops
        return last.stop_string or (last.tokens[-1] if named else None)

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def summary(self, failed: bool) -> str:
        """Returns the counts for the request's log line. An unfinished choice counts as failed or as aborted."""
        choices = len(self._choices)
        finishes = self._finishes + Counter({"error" if failed else "abort": choices - self._finishes.total()})
        reasons = ",".join(f"{reason}:{count}" if choices > 1 else reason for reason, count in finishes.items())
        return f"prompt={self._prompt_tokens} cached={sum(self._cached)} output={self._tokens} finish={reasons}"

    def _read(self, choice: "_Choice", output: Output) -> list[Delta]:
        if choice.finished or not (output.tokens or output.finish):
            return []
        before = choice.reasoning_tokens
        delta = choice.read(output)
        self._tokens += len(delta.tokens)
        self._reasoning_tokens += choice.reasoning_tokens - before
        if delta.finish:
            self._finishes[delta.finish] += 1
            if not output.finish:
                self._end_early(output.id)
        return [delta]


class _Choice:
    """Reads one sequence a token at a time, so that the result does not depend on how many tokens a step brings."""

    def __init__(self, index: int, submission: Submission, tokenizer: Tokenizer) -> None:
        self.index, self.request = index, submission.requests[index // submission.requests[0].n]
        self.finished = False
        self.reasoning_tokens = 0
        self._count = 0
        body = submission.generation
        self._show_stop, self._show_reasoning = body.include_stop_str_in_output, body.include_reasoning
        self._detokenizer = Detokenizer(tokenizer, submission.hidden, at_start=submission.chat)
        self._parser = ReplyParser(submission.thinking, submission.tools)
        stops = [each for each in ([body.stop] if isinstance(body.stop, str) else body.stop) if each]
        self._stops = StopStrings(stops, self._show_stop) if stops else None
        repetition = body.repetition_detection
        self._repetition = RepetitionDetector(repetition) if repetition.max_pattern_size else None

    def read(self, output: Output) -> Delta:
        parser, stops, before = self._parser, self._stops, self._count
        pieces: list[Piece] = []
        finish: str | None = output.finish
        stop_at = before + len(output.tokens) if finish == "stop" and not self._show_stop else None
        for token in output.tokens:
            self._count += 1
            if self._count != stop_at:
                self.reasoning_tokens += parser.thinking
                new = parser.feed(self._detokenizer.push(token))
                pieces += self._until_stop(new, stops) if stops else new
                if parser.answer.done or (stops and stops.found):
                    finish = "stop"
                    break
            if finish and self._count == before + len(output.tokens):
                # As in vLLM, an end token or the token limit wins over a repetition loop that ends on the same token.
                break
            if self._repetition and self._repetition.push(token) and self._count >= self.request.min_tokens:
                finish = "repetition"
                break
        if finish:
            self.finished = True
            finish = self._finish(finish, pieces)
        if not self._show_reasoning:
            pieces = [piece for piece in pieces if piece[0] != "reasoning"]
        taken = self._count - before
        logprobs = output.logprobs[:taken] if output.logprobs else []
        found = stops.found if stops else None
        return Delta(self.index, not before, pieces, output.tokens[:taken], logprobs, finish, found)

    def _finish(self, finish: str, pieces: list[Piece]) -> str:
        parser, stops = self._parser, self._stops
        if not (stops and stops.found):
            rest = parser.feed(self._detokenizer.flush()) + parser.finish(complete=finish == "stop")
            pieces += self._until_stop(rest, stops) if stops else rest
        if stops and (held := stops.flush()):
            pieces.append(("content", held))
        return "tool_calls" if finish == "stop" and parser.answer.calls else finish

    def _until_stop(self, pieces: list[Piece], stops: StopStrings) -> list[Piece]:
        """Passes pieces through until a stop string. Stop strings apply only to content, not to reasoning or tools."""
        if self._count <= self.request.min_tokens:
            return pieces
        passed: list[Piece] = []
        for kind, text in pieces:
            content = stops.push(text) if kind == "content" else stops.flush()
            if content:
                passed.append(("content", content))
            if stops.found:
                break
            if kind != "content":
                passed.append((kind, text))
        return passed
