"""The engine's client for the grammar processes. Only `poll` blocks, and never for longer than its argument."""

import itertools
import os
import selectors
import socket
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc import wire
from pagemill.engine.ipc.process import PYTHON_MODULE, ChildProcess
from pagemill.engine.structured_output.grammars import limits, protocol
from pagemill.engine.structured_output.grammars.protocol import Mask

COMMAND = [*PYTHON_MODULE, "pagemill.engine.structured_output.grammars.host"]
RESEND_SECONDS = 0.001  # If a message did not fit the socket's buffer, sending resumes after this long.
# At most this much of the time between two polls counts towards a timeout. Any longer gap is due to the engine's own
# slow step.
MAX_GAP_SECONDS = 0.5


class Channel:
    """Sends and receives frames over a non-blocking socket. What does not fit its buffer stays in `unsent`."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        connection.setblocking(False)
        self.connection, self._frames = connection, wire.Frames(kinds)
        self.unsent = bytearray()
        self.descriptors: deque[int] = deque()  # These file descriptors arrived with the messages.

    def flush(self) -> None:
        try:
            del self.unsent[: self.connection.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # The next `receive` reports the lost connection.
            self.unsent.clear()

    def receive(self) -> list[Any] | None:
        """Returns the messages on a readable socket, or None once the other end has closed it."""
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
    priority: int  # This is the highest priority (the lowest number) among the requests that use the grammar.
    channel: Channel | None = None
    first: Mask | None = None  # The mask for the first token arrives when the grammar has compiled.
    error: RequestError | None = None
    matchers: dict[int, "Matcher"] = field(default_factory=dict)


class Matcher:
    """One sequence's position in a grammar. The masks that it requests arrive later, in `Grammars.poll`."""

    def __init__(self, grammars: "Grammars", grammar: Grammar, sequence: int) -> None:
        self._grammars, self._grammar, self._sequence = grammars, grammar, sequence
        self._mask: Mask | None = None
        self._error: RequestError | None = None
        self._waited = self._checked_at = 0.0
        self._pending_masks = self._pending_peeks = 0
        self.peeked: list[Mask] = []  # The answer to the latest `peek` puts the mask after each draft here.

    @property
    def pending(self) -> bool:
        """True while a requested mask has not arrived and nothing has failed."""
        pending = self._pending_masks or self._pending_peeks or not self._grammar.first
        return bool(pending) and not (self._error or self._grammar.error)

    def mask(self) -> Mask | None:
        """Returns the mask for the next token, or None if it has not arrived. Raises RequestError."""
        if self._pending_masks and not self._error:
            now = time.monotonic()
            self._waited, self._checked_at = self._waited + min(now - self._checked_at, MAX_GAP_SECONDS), now
            if self._waited > limits.ANSWER_SECONDS:
                self._error = RequestError("grammar", f"it is too slow: a token took over {limits.ANSWER_SECONDS:g} s.")
        if error := self._error or self._grammar.error:
            raise RequestError(error.fault, str(error))
        if self._pending_masks:
            return None
        return self._mask or self._grammar.first

    def consume(self, tokens: list[int]) -> None:
        self._pending_masks, self._waited, self._checked_at = self._pending_masks + 1, 0.0, time.monotonic()
        self._grammars.send(self._grammar.channel, protocol.Consume(self._sequence, tokens))

    def peek(self, drafts: list[int]) -> None:
        self._pending_peeks, self.peeked = self._pending_peeks + 1, []
        self._grammars.send(self._grammar.channel, protocol.Peek(self._sequence, drafts))

    def close(self) -> None:
        del self._grammar.matchers[self._sequence]
        self._grammars.send(self._grammar.channel, protocol.Forget(self._sequence))
        if self._pending_masks and (self._waited > MAX_GAP_SECONDS or not self._grammar.matchers):
            self._grammars.retire(self._grammar)  # The worker may be stuck on that mask.
        self._grammars.release(self._grammar)

    def take(self, answer: protocol.Consumed | protocol.Peeked | protocol.Failed) -> None:
        """Records an answer from the worker. A sequence's answers arrive in the order of its queries."""
        if isinstance(answer, protocol.Consumed):
            self._pending_masks, self._mask = self._pending_masks - 1, answer.mask
        elif isinstance(answer, protocol.Peeked):
            self._pending_peeks -= 1
            self.peeked = [] if self._pending_peeks else answer.masks
        else:
            self._error = self._error or RequestError("grammar", answer.message)


class Grammars:
    """Starts the host process. Once that is `lost`, every grammar has failed and this object must be replaced."""

    def __init__(self, folder: str, mask_bits: int, slots: int) -> None:
        self.process = ChildProcess(
            [*COMMAND, folder, str(mask_bits), str(slots + limits.SPARE_WORKERS)], own_group=True
        )
        self._end_host = weakref.finalize(self, self.process.close)
        self._host = Channel(self.process.channel, protocol.FromHost)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.process.channel, selectors.EVENT_READ)
        self._numbers = itertools.count()
        self._by_key: dict[int, Grammar] = {}
        self._by_source: dict[str, Grammar] = {}  # New requests may share these. The most recently used is last.
        self._unflushed: set[Channel] = set()
        self._seconds_left = limits.INDEX_SECONDS  # The host counts as hung if it stays silent for this long.
        self._polled_at = time.monotonic()
        self.lost = False

    @property
    def sending(self) -> bool:
        """True while a command for the host is unsent. The engine keeps polling, since it may stop a compilation."""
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
        # The newest string object becomes the key, so that the request's other prompts match by identity, without
        # comparing the whole grammar.
        grammar.source, self._by_source[source] = source, grammar
        sequence = next(self._numbers)
        grammar.matchers[sequence] = Matcher(self, grammar, sequence)
        return grammar.matchers[sequence]

    def poll(self, seconds: float = 0.0) -> None:
        """Sends the queued messages, waits up to `seconds` for an answer, and processes all that have arrived."""
        self.flush()
        for selected, _ in self._selector.select(min(seconds, RESEND_SECONDS if self._unflushed else MAX_GAP_SECONDS)):
            if selected.data is None:
                self._receive_from_host()
            elif selected.data.channel:
                self._receive_from_worker(selected.data)
        now = time.monotonic()
        self._seconds_left -= min(now - self._polled_at, MAX_GAP_SECONDS)
        self._polled_at = now
        if self._seconds_left < 0 and not self.lost:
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
        """Stops new requests from sharing this grammar's worker, which then ends with its last request."""
        if self._by_source.get(grammar.source) is grammar:
            del self._by_source[grammar.source]

    def release(self, grammar: Grammar) -> None:
        """Once no sequence uses a grammar, it is cached if it has compiled, and otherwise stopped."""
        if grammar.matchers:
            return
        if not grammar.first or self._by_source.get(grammar.source) is not grammar:
            self._stop(grammar)
        idle = [each for each in self._by_source.values() if not each.matchers]
        for each in idle[: -limits.CACHED_WORKERS]:
            self._stop(each)

    def _receive_from_host(self) -> None:
        if (messages := self._host.receive()) is None:
            return self._lose_host("was lost")
        self._seconds_left = limits.SILENT_SECONDS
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

    def _receive_from_worker(self, grammar: Grammar) -> None:
        assert grammar.channel
        if (answers := grammar.channel.receive()) is None:  # The host will report why the worker ended.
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
