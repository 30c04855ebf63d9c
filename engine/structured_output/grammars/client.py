"""The engine's end of the grammar processes. Only `poll` waits, and for no longer than it is told."""

import contextlib
import itertools
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc import wire
from pagemill.engine.structured_output.grammars import limits, protocol
from pagemill.engine.structured_output.grammars.protocol import Mask

COMMAND = [sys.executable, "-P", "-m", "pagemill.engine.structured_output.grammars.host"]
RESEND_SECONDS = 0.001  # until more is sent of a grammar that did not fit the socket
LONGEST_GAP = 0.5  # seconds between two looks that count as waiting; the rest was the engine's own long step


class Channel:
    """Frames over a socket that never blocks: what the other end has no room for stays in `unsent`."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        connection.setblocking(False)
        self.connection, self._frames = connection, wire.Frames(kinds)
        self.unsent = bytearray()
        self.descriptors: deque[int] = deque()  # that came with the messages

    def flush(self) -> None:
        try:
            del self.unsent[: self.connection.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` reports it
            self.unsent.clear()

    def receive(self) -> list[Any] | None:
        """Of a readable socket. None once the other end is gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.connection, 2**18, 16)
        except ConnectionError:
            return None
        self.descriptors += descriptors
        return list(self._frames.feed(data)) if data else None


@dataclass(eq=False)
class Grammar:
    key: int
    source: str
    priority: int  # the highest of its requests', which is the lowest number
    channel: Channel | None = None
    first: Mask | None = None  # set once it is compiled
    error: RequestError | None = None
    matchers: dict[int, "Matcher"] = field(default_factory=dict)


class Matcher:
    """One sequence's place in a grammar. Its masks arrive some time after they are asked for, in `Grammars.poll`."""

    def __init__(self, grammars: "Grammars", grammar: Grammar, sequence: int) -> None:
        self._grammars, self._grammar, self._sequence = grammars, grammar, sequence
        self._mask: Mask | None = None
        self._error: RequestError | None = None
        self._waited = self._checked_at = 0.0
        self._masks_owed = self._peeks_owed = 0
        self.peeked: list[Mask] = []  # after each draft of the latest `peek`; empty until the answer comes

    @property
    def pending(self) -> bool:
        """Whether there is anything to wait for."""
        owed = self._masks_owed or self._peeks_owed or not self._grammar.first
        return bool(owed) and not (self._error or self._grammar.error)

    def mask(self) -> Mask | None:
        """For the next token, or None if it has yet to come. Raises RequestError."""
        if self._masks_owed and not self._error:
            now = time.monotonic()
            self._waited, self._checked_at = self._waited + min(now - self._checked_at, LONGEST_GAP), now
            if self._waited > limits.ANSWER_SECONDS:
                self._error = RequestError("grammar", f"it is too slow: a token took over {limits.ANSWER_SECONDS:g} s.")
        if error := self._error or self._grammar.error:
            raise RequestError(error.fault, str(error))
        return None if self._masks_owed else self._mask or self._grammar.first

    def consume(self, tokens: list[int]) -> None:
        self._masks_owed, self._waited, self._checked_at = self._masks_owed + 1, 0.0, time.monotonic()
        self._grammars.send(self._grammar.channel, protocol.Consume(self._sequence, tokens))

    def peek(self, drafts: list[int]) -> None:
        self._peeks_owed, self.peeked = self._peeks_owed + 1, []
        self._grammars.send(self._grammar.channel, protocol.Peek(self._sequence, drafts))

    def close(self) -> None:
        del self._grammar.matchers[self._sequence]
        self._grammars.send(self._grammar.channel, protocol.Forget(self._sequence))
        if self._masks_owed and (self._waited > LONGEST_GAP or not self._grammar.matchers):
            self._grammars.retire(self._grammar)  # its worker may be stuck on that mask
        self._grammars.release(self._grammar)

    def take(self, answer: protocol.Consumed | protocol.Peeked | protocol.Failed) -> None:
        """A sequence's answers come in the order of its asks."""
        if isinstance(answer, protocol.Consumed):
            self._masks_owed, self._mask = self._masks_owed - 1, answer.mask
        elif isinstance(answer, protocol.Peeked):
            self._peeks_owed -= 1
            self.peeked = [] if self._peeks_owed else answer.masks
        else:
            self._error = self._error or RequestError("grammar", answer.message)


class Grammars:
    """Starts a host. Once that is `lost`, every grammar has failed, and this object is of no more use."""

    def __init__(self, folder: str, mask_bits: int, slots: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*COMMAND, str(theirs.fileno()), folder, str(mask_bits), str(slots + limits.SPARE_WORKERS)]
            # In a session of its own, Ctrl-C does not reach it while streams have yet to finish.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._end_host = weakref.finalize(self, _end_group, self.process, os.getpid())
        self._host = Channel(ours, protocol.FromHost)
        self._selector = selectors.DefaultSelector()
        self._selector.register(ours, selectors.EVENT_READ)
        self._numbers = itertools.count()
        self._by_key: dict[int, Grammar] = {}
        self._by_source: dict[str, Grammar] = {}  # those that a new request may share, the latest used last
        self._unflushed: set[Channel] = set()
        self._patience, self._polled_at = limits.INDEX_SECONDS, time.monotonic()  # until the host counts as hung
        self.lost = False

    @property
    def sending(self) -> bool:
        """The host has yet to get some command, which may be to stop a compilation."""
        return bool(self._host.unsent) and not self.lost

    def open(self, source: str, priority: int) -> Matcher:
        grammar = self._by_source.pop(source, None)
        if grammar is None:
            grammar = Grammar(next(self._numbers), source, priority)
            self.send(self._host, protocol.Compile(grammar.key, source, priority))
            self._by_key[grammar.key] = grammar
        elif priority < grammar.priority:
            grammar.priority = priority
            self.send(self._host, protocol.Promote(grammar.key, priority))
        # The newest string is the key, so that the other prompts of its call match by identity, without a comparison.
        grammar.source, self._by_source[source] = source, grammar
        sequence = next(self._numbers)
        grammar.matchers[sequence] = Matcher(self, grammar, sequence)
        return grammar.matchers[sequence]

    def poll(self, seconds: float = 0.0) -> None:
        """Sends what was asked, waits up to `seconds` for an answer, and takes in what has come."""
        self.flush()
        for selected, _ in self._selector.select(min(seconds, RESEND_SECONDS if self._unflushed else LONGEST_GAP)):
            if selected.data is None:
                self._hear_host()
            elif selected.data.channel:
                self._hear_worker(selected.data)
        now = time.monotonic()
        self._patience -= min(now - self._polled_at, LONGEST_GAP)
        self._polled_at = now
        if self._patience < 0 and not self.lost:
            self._lose_host("stopped answering")

    def flush(self) -> None:
        for channel in self._unflushed:
            channel.flush()
        self._unflushed = {channel for channel in self._unflushed if channel.unsent}

    def send(self, channel: Channel | None, message: protocol.ToHost | protocol.ToWorker) -> None:
        if channel and not self.lost:
            channel.unsent += wire.frame(message)
            self._unflushed.add(channel)

    def retire(self, grammar: Grammar) -> None:
        """No new request gets this worker, so it ends with the last one that has it."""
        if self._by_source.get(grammar.source) is grammar:
            del self._by_source[grammar.source]

    def release(self, grammar: Grammar) -> None:
        """A compiled grammar that nobody uses is cached, and one that is still compiling is stopped."""
        if grammar.matchers:
            return
        if not grammar.first or self._by_source.get(grammar.source) is not grammar:
            self._stop(grammar)
        idle = [each for each in self._by_source.values() if not each.matchers]
        for each in idle[: -limits.CACHED_WORKERS]:
            self._stop(each)

    def _hear_host(self) -> None:
        if (messages := self._host.receive()) is None:
            return self._lose_host("was lost")
        self._patience = limits.SILENT_SECONDS
        for message in messages:
            if isinstance(message, protocol.Heartbeat):
                continue
            grammar = self._by_key.get(message.key)
            if isinstance(message, protocol.Ended):
                if grammar:
                    self._fail(grammar, RequestError(message.fault, message.message))
            elif grammar:
                grammar.channel = Channel(socket.socket(fileno=self._host.descriptors.popleft()), protocol.FromWorker)
                self._selector.register(grammar.channel.connection, selectors.EVENT_READ, grammar)
            else:
                os.close(self._host.descriptors.popleft())

    def _lose_host(self, how: str) -> None:
        self.lost = True
        for each in list(self._by_key.values()):
            self._fail(each, RequestError("engine", f"The grammars' process {how}. Send the request again."))
        self._selector.unregister(self._host.connection)
        self._end_host()

    def _hear_worker(self, grammar: Grammar) -> None:
        assert grammar.channel
        if (answers := grammar.channel.receive()) is None:  # the host will say why
            self.retire(grammar)
            return self._disconnect(grammar)
        for answer in answers:
            if isinstance(answer, protocol.Compiled):
                grammar.first = answer.first
            elif answer.sequence is None:
                self._fail(grammar, RequestError("grammar", answer.message))
            elif matcher := grammar.matchers.get(answer.sequence):
                matcher.take(answer)

    def _fail(self, grammar: Grammar, error: RequestError) -> None:
        grammar.error = error
        self._stop(grammar)

    def _stop(self, grammar: Grammar) -> None:
        self.retire(grammar)
        self._disconnect(grammar)
        if self._by_key.pop(grammar.key, None):
            self.send(self._host, protocol.Stop(grammar.key))

    def _disconnect(self, grammar: Grammar) -> None:
        if channel := grammar.channel:
            grammar.channel = None
            self._unflushed.discard(channel)
            self._selector.unregister(channel.connection)
            channel.connection.close()


def _end_group(host: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # not in a fork of the program that uses `LLM`
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(host.pid, signal.SIGKILL)
        host.wait()
