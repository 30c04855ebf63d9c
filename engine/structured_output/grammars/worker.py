"""One grammar's process: it compiles the grammar, and then follows each sequence that uses it."""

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
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from pagemill.engine.ipc import wire
from pagemill.engine.structured_output.grammars import limits
from pagemill.engine.structured_output.grammars.protocol import (
    Compiled,
    Consume,
    Consumed,
    Failed,
    Forget,
    FromWorker,
    Mask,
    Peek,
    Peeked,
    ToWorker,
)

NICENESS = 5  # the engine comes first


class Walker:
    """One sequence's place in the grammar. It counts its own processor time, so it never pays for another's."""

    def __init__(self, start: LLMatcher, asks: "Asks") -> None:
        self.asks = asks  # always one thread's, so that answers keep their order
        self._matcher = start.deep_copy()
        self._overdraft = 0.0
        self.slow = False
        self.latest: Consume | Peek | None = None  # of the asks that have arrived
        self.forgotten = False

    def answer(self, ask: Consume | Peek) -> FromWorker:
        if isinstance(ask, Peek):
            return Peeked(ask.sequence, self._peek(ask.tokens))
        mask = self._mask_after(self._matcher, ask.tokens)
        if mask is None:
            return Failed(ask.sequence, _cause(self._matcher.get_error()))
        if self._overdraft > limits.OVERDRAFT_SECONDS:
            limit = f"{limits.MASK_SECONDS * 1000:g} ms a token by more than {limits.OVERDRAFT_SECONDS:g} s"
            return Failed(ask.sequence, f"it is too slow, having exceeded {limit}. It may be ambiguous.")
        return Consumed(ask.sequence, mask)

    def _peek(self, drafts: list[int]) -> list[Mask]:
        """On a copy: not every grammar can roll back, and after a rollback llguidance may serve a stale mask."""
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
            if index:  # as the mask before it would have; a lexeme's `max_tokens` counts differently otherwise
                matcher.compute_ff_bytes()
            matcher.consume_token(token)
        mask = _mask_of(matcher)
        excess = time.thread_time() - began - limits.MASK_SECONDS
        self.slow, self._overdraft = excess > 0, max(self._overdraft + excess, 0)
        return mask


Asks = SimpleQueue[tuple[Walker, Consume | Peek]]


def _answer_in_order(asks: Asks, send: Callable[[FromWorker], None]) -> None:
    """Several threads run this, since llguidance computes a mask without the GIL."""
    while True:
        walker, ask = asks.get()
        if isinstance(ask, Peek) and ask is not walker.latest:  # its step went on without the answer
            ask = Peek(ask.sequence, [])
        if not walker.forgotten:
            send(walker.answer(ask))
        del walker  # or an idle thread would keep its last sequence's memory


def compile_grammar(vocabulary: LLTokenizer, source: str) -> tuple[LLMatcher, Mask]:
    """Raises ValueError. Beside llguidance's own entries, a list of grammars may hold `{"lark_or_gbnf": text}`.

    An entry that does not compile gives way to its `or_else`, if it has one.
    """
    if source.startswith("{"):
        listed = json.loads(source)
        for entry in listed["grammars"]:
            if "lark_or_gbnf" in entry:
                entry["lark_grammar"] = grammar_from("grammar", entry.pop("lark_or_gbnf"))
            if (plainer := entry.pop("or_else", None)) and LLMatcher.validate_grammar(
                json.dumps({"grammars": [entry]})
            ):
                entry.update(plainer)
        source = json.dumps(listed, ensure_ascii=False)
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if (first := _mask_of(matcher)) is None:  # the first mask builds the lexer, so it is the slow one
        raise ValueError(matcher.get_error())
    return matcher, first


def run(channel: socket.socket, vocabulary: LLTokenizer, source: str) -> None:
    """This thread only writes, so masks are computed on while the engine is not reading."""
    os.nice(NICENESS)
    with contextlib.suppress(OSError):  # Linux then ends this process, and not the engine, if memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(limits.STACK_BYTES)
    answers: SimpleQueue[FromWorker] = SimpleQueue()
    _start_thread(_serve, channel, vocabulary, source, answers.put)
    with contextlib.suppress(ConnectionError):
        while True:
            ready = [answers.get(), *(answers.get() for _ in range(answers.qsize()))]
            channel.sendall(b"".join(map(wire.frame, ready)))


def _serve(channel: socket.socket, vocabulary: LLTokenizer, source: str, send: Callable[[FromWorker], None]) -> None:
    try:
        start, first = compile_grammar(vocabulary, source)
    except ValueError as error:
        return send(Failed(None, _cause(str(error))))
    send(Compiled(first))

    queues = [Asks() for _ in range(limits.MASK_THREADS)]
    for asks in queues:
        _start_thread(_answer_in_order, asks, send)
    turns = itertools.cycle(queues)
    frames = wire.Frames(ToWorker)
    walkers: dict[int, Walker] = {}
    while data := channel.recv(2**16):
        for ask in frames.feed(data):
            if isinstance(ask, Forget):
                if ask.sequence in walkers:
                    walkers.pop(ask.sequence).forgotten = True
                continue
            if ask.sequence not in walkers:
                walkers[ask.sequence] = Walker(start, next(turns))
            walker = walkers[ask.sequence]
            walker.latest = ask
            walker.asks.put((walker, ask))
    os._exit(0)


def _start_thread(work: Callable[..., None], *arguments: Any) -> None:
    """If it fails, the process ends: a thread that died alone would leave sequences waiting."""

    def guarded() -> None:
        try:
            work(*arguments)
        except ConnectionError:
            os._exit(0)
        except BaseException:  # a panic in Rust is not an Exception
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=guarded).start()


def _mask_of(matcher: LLMatcher) -> Mask | None:
    bits, accepting = matcher.compute_bitmask(), matcher.is_accepting()
    return None if matcher.is_error() else Mask(bits, accepting)


def _cause(error: str) -> str:
    """llguidance's first line, and a regex's own error. The rest repeats the grammar."""
    if error.startswith("NoExtension"):
        return "it allows no next token."
    first, *rest = error.strip().splitlines()
    causes = [line.removeprefix("error: ")[:100] for line in rest if line.startswith("error: ")]
    return " ".join([first[:300], *causes[:1]])
