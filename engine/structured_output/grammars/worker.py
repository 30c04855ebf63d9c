"""One grammar's process: it compiles the grammar, and then computes masks for each sequence that uses it."""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from pagemill.engine.ipc import wire
from pagemill.engine.structured_output.grammars import limits, protocol
from pagemill.engine.structured_output.grammars.protocol import Consume, Failed, FromWorker, Mask, Peek

NICENESS = 5  # The engine gets the CPU before any grammar does.


class SequenceMatcher:
    """One sequence's matcher. It counts its own CPU time, so another sequence's slow masks never make it fail."""

    def __init__(self, start: LLMatcher, queries: "Queries") -> None:
        self.queries = queries  # A sequence always uses the same thread's queue, so that its answers stay in order.
        self._matcher = start.deep_copy()
        self._excess_seconds = 0.0
        self.slow = False
        self.latest: Consume | Peek | None = None  # This is the sequence's most recent query.
        self.forgotten = False

    def answer(self, query: Consume | Peek) -> FromWorker:
        if isinstance(query, Peek):
            return protocol.Peeked(query.sequence, self._peek(query.tokens))
        mask = self._mask_after(self._matcher, query.tokens)
        if mask is None:
            return Failed(query.sequence, _cause(self._matcher.get_error()))
        if self._excess_seconds > limits.MAX_EXCESS_SECONDS:
            limit = f"{limits.MASK_SECONDS * 1000:g} ms a token by more than {limits.MAX_EXCESS_SECONDS:g} s"
            return Failed(query.sequence, f"it is too slow, having exceeded {limit}. It may be ambiguous.")
        return protocol.Consumed(query.sequence, mask)

    def _peek(self, drafts: list[int]) -> list[Mask]:
        """Works on a copy, because not every grammar can roll back, and a rollback may leave a stale mask."""
        if self.slow or not drafts:
            return []
        copy, masks = self._matcher.deep_copy(), list[Mask]()
        for token in drafts[: copy.validate_tokens(drafts)]:
            if self.slow or (mask := self._mask_after(copy, [token])) is None:
                break
            masks.append(mask)
        return masks

    def _mask_after(self, matcher: LLMatcher, tokens: list[int]) -> Mask | None:
        began = time.thread_time()
        for index, token in enumerate(tokens):
            if index:
                # Computing a mask at this position would have done this as a side effect, and a lexeme's `max_tokens`
                # depends on it.
                matcher.compute_ff_bytes()
            matcher.consume_token(token)
        mask = _mask_of(matcher)
        excess = time.thread_time() - began - limits.MASK_SECONDS
        self.slow, self._excess_seconds = excess > 0, max(self._excess_seconds + excess, 0)
        return mask


Queries = SimpleQueue[tuple[SequenceMatcher, Consume | Peek]]


def _answer_in_order(queries: Queries, send: Callable[[FromWorker], None]) -> None:
    """Answers one queue's queries in order.

    Several threads run this, since llguidance computes a mask without the GIL.
    """
    while True:
        matcher, query = queries.get()
        # The engine's step has already gone ahead without this answer.
        if isinstance(query, Peek) and query is not matcher.latest:
            query = Peek(query.sequence, [])
        if not matcher.forgotten:
            send(matcher.answer(query))
        del matcher  # Otherwise an idle thread would keep its last sequence in memory.


def compile_grammar(vocabulary: LLTokenizer, source: str) -> tuple[LLMatcher, Mask]:
    """Raises ValueError. Beside llguidance's own entries, a list of grammars may hold `{"lark_or_gbnf": text}`.

    An entry that does not compile is replaced by its `or_else`, if it has one.
    """
    if source.startswith("{"):
        listed = json.loads(source)
        for entry in listed["grammars"]:
            if "lark_or_gbnf" in entry:
                entry["lark_grammar"] = grammar_from("grammar", entry.pop("lark_or_gbnf"))
            fallback = entry.pop("or_else", None)
            # llguidance reports a failure here by returning its error text.
            if fallback and LLMatcher.validate_grammar(json.dumps({"grammars": [entry]})):
                entry.update(fallback)
        source = json.dumps(listed, ensure_ascii=False)
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if (first := _mask_of(matcher)) is None:  # The first mask builds the lexer, so it is the slow one.
        raise ValueError(matcher.get_error())
    return matcher, first


def run(channel: socket.socket, vocabulary: LLTokenizer, source: str) -> None:
    """Runs a grammar worker.

    The main thread only writes to the socket, so masks are still computed while the engine is not reading.
    """
    os.nice(NICENESS)
    with contextlib.suppress(OSError):  # Linux then ends this process, and not the engine, if memory runs out.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(limits.STACK_BYTES)
    threading.excepthook = _exit_after
    answers: SimpleQueue[FromWorker] = SimpleQueue()
    threading.Thread(target=_serve, args=(channel, vocabulary, source, answers.put)).start()
    with contextlib.suppress(ConnectionError):
        while True:
            ready = [answers.get(), *(answers.get() for _ in range(answers.qsize()))]
            channel.sendall(b"".join(map(wire.frame, ready)))


def _serve(channel: socket.socket, vocabulary: LLTokenizer, source: str, send: Callable[[FromWorker], None]) -> None:
    try:
        start, first = compile_grammar(vocabulary, source)
    except ValueError as error:
        return send(Failed(None, _cause(str(error))))
    send(protocol.Compiled(first))

    queues = [Queries() for _ in range(limits.MASK_THREADS)]
    for queries in queues:
        threading.Thread(target=_answer_in_order, args=(queries, send)).start()
    turns = itertools.cycle(queues)
    frames = wire.Frames(protocol.ToWorker)
    matchers: dict[int, SequenceMatcher] = {}
    while data := channel.recv(2**16):
        for query in frames.feed(data):
            if isinstance(query, protocol.Forget):
                if query.sequence in matchers:
                    matchers.pop(query.sequence).forgotten = True
                continue
            if query.sequence not in matchers:
                matchers[query.sequence] = SequenceMatcher(start, next(turns))
            matcher = matchers[query.sequence]
            matcher.latest = query
            matcher.queries.put((matcher, query))
    os._exit(0)


def _exit_after(failure: threading.ExceptHookArgs) -> None:
    """Ends the process when one of its threads fails, because its sequences would otherwise wait for ever."""
    if not isinstance(failure.exc_value, ConnectionError):
        traceback.print_exception(failure.exc_value)
    os._exit(1)


def _mask_of(matcher: LLMatcher) -> Mask | None:
    bits, accepting = matcher.compute_bitmask(), matcher.is_accepting()
    return None if matcher.is_error() else Mask(bits, accepting)


def _cause(error: str) -> str:
    """Keeps the first line of llguidance's error and any regex error. The other lines only repeat the grammar."""
    if error.startswith("NoExtension"):
        return "it allows no next token."
    first, *rest = error.strip().splitlines()
    causes = [line.removeprefix("error: ")[:100] for line in rest if line.startswith("error: ")]
    return " ".join([first[:300], *causes[:1]])
