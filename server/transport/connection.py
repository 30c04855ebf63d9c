"""uvicorn's HTTP/1.1 connection, with limits on what a request may cost before any handler has seen the whole of it."""

import asyncio
import http
import logging
import resource
from collections import deque
from typing import Any, NoReturn

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from pagemill.server.api.errors import dialect_of
from pagemill.server.errors import ApiError
from pagemill.server.transport.budget import Budget

log = logging.getLogger("pagemill")

MAX_HEAD_BYTES, MAX_HEADERS = 2**16, 256  # the request line and headers. Also bounds trailers and chunk extensions.
MAX_CHUNKS = 2**18  # of a chunked body; each costs a call, however small it is
MAX_PIPELINED = 32  # requests on one connection that have had no reply yet
ARRIVAL_SECONDS = 30.0  # from a request's first byte to its last,
SLOWEST_UPLOAD = 2**14  # and a second more for so many bytes of body
LINGER_SECONDS = 2.0  # after a refusal. Closing on unread input would reset the connection, and lose the error.

WAITING_BYTES, CONNECTION_BYTES = 2**28, 2**14  # for all connections that await a request; what one counts as at least
UNFINISHED_BYTES, UNFINISHED_BODIES = 2**28, 8  # the larger of these, with bodies of the largest size
UNREAD_BYTES = 2**30


class Budgets:
    """Shared by a server's connections. They are separate, so that clients without a key cannot evict one with it."""

    def __init__(self, max_body_bytes: int) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # idle connections must not take the last of them
        self.waiting = Budget(min(WAITING_BYTES, CONNECTION_BYTES * files * 3 // 4), Connection.evict_waiting)
        self.unfinished = Budget(max(UNFINISHED_BYTES, UNFINISHED_BODIES * max_body_bytes), Connection.evict_unfinished)
        self.unread = Budget(UNREAD_BYTES, Connection.evict_unread)


class Connection(HttpToolsProtocol):
    def __init__(self, budgets: Budgets, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._budgets = budgets
        self._unanswered: deque[RequestResponseCycle] = deque()  # oldest first
        self._in_head = self._in_body = self._refused = False
        self._framing = 0  # bytes since the last head, piece of a body, or request ended
        self._chunks = 0
        self._plain_head = b""  # of a request that offered an upgrade, without the offer
        self._deadline = self._timer_due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(self.timeout_keep_alive)
        self._budgets.waiting.add(self, CONNECTION_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        self._budgets.unread.release(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser gathers a header whole before it reports it, so it is fed no more than the limit leaves."""
        while data and not self._refused:
            room = MAX_HEAD_BYTES - self._framing
            piece, data = data[:room], data[room:]
            self._framing += len(piece)
            if again := self._parse(piece):
                data, self._framing = again + data, 0
            if self._framing >= MAX_HEAD_BYTES:
                message = f"The request's line and headers are over the limit of {MAX_HEAD_BYTES:,} bytes."
                self._refuse(ApiError(431, message, code="headers_too_large"))
            elif self._framing and not self._refused:
                self._budgets.waiting.add(self, min(self._framing, len(piece)))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head, self._chunks = True, 0
        self._allow(ARRIVAL_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS and self._in_head:
            self._stop(ApiError(431, f"The request has more than {MAX_HEADERS} headers.", code="headers_too_large"))
        if self._in_head:  # a trailer is dropped
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self._unanswered) == MAX_PIPELINED:
            self._stop(ApiError(429, f"More than {MAX_PIPELINED} requests were pipelined.", code="queue_full"))
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = [b"%b:%b" % pair for pair in self.headers if pair[0] != b"upgrade"]
            self._plain_head = b"\r\n".join([line, *headers, b"", b""])
            return
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        if self.cycle.waiting_for_100_continue:
            self._close_after_early_reply(self.cycle)
        self._in_head, self._in_body, self._framing = False, True, 0
        self._budgets.waiting.release(self)

    def on_chunk_header(self) -> None:
        self._chunks += 1
        if self._chunks > MAX_CHUNKS:
            self._stop(ApiError(413, f"The request's body has more than {MAX_CHUNKS:,} chunks.", code="body_too_large"))

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        if not self.cycle.response_complete and not self._refused:  # or else it is dropped, and earns no time
            super().on_body(body)
            self._deadline += len(body) / SLOWEST_UPLOAD
            self._budgets.unfinished.add(self, len(body))

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        super().on_message_complete()
        self._in_body, self._framing = False, 0
        self._budgets.unfinished.release(self)
        self._allow(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if self.transport.is_closing():
            return
        # A pipelined request was not read while it waited, so its time starts again.
        self._allow(ARRIVAL_SECONDS if self._in_head or self._in_body else self.timeout_keep_alive)
        if not self._unanswered:
            self._budgets.unfinished.release(self)
            self._budgets.waiting.add(self, CONNECTION_BYTES)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._budgets.unread.add(self, self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._budgets.unread.release(self)

    def evict_waiting(self) -> None:
        self._refuse(ApiError(429, "Too many connections have yet to send a whole request.", code="too_many_waiting"))
        self.transport.close()  # its file is wanted now

    def evict_unfinished(self) -> None:
        limit = self._budgets.unfinished.limit
        message = f"Unfinished bodies are over the server's limit of {limit:,} bytes. Send this one again shortly."
        self._refuse(ApiError(429, message, code="too_many_bodies"))

    def evict_unread(self) -> None:
        log.info("%s was dropped: unread replies are over %s bytes.", self._address, f"{UNREAD_BYTES:,}")
        self._abandon()
        self.transport.abort()

    @property
    def _address(self) -> str:
        return self.client[0] if self.client else "-"

    def _parse(self, piece: bytes) -> bytes:
        """Gives what has to be parsed again.

        Java's client offers `Upgrade: h2c` with every request. The parser then takes the body for the new protocol's,
        and cannot be told that the offer is declined. So a new parser reads the same request without it.
        """
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserError:
            self._refuse(ApiError(400, "The request is not valid HTTP/1.1."))
        except httptools.HttpParserUpgrade as offer:
            head, self._plain_head = self._plain_head, b""
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn has its own
            return head and head + piece[offer.args[0] :]  # CONNECT has no offer to take out
        return b""

    def _close_after_early_reply(self, cycle: RequestResponseCycle) -> None:
        """After a reply in place of `100 Continue`, nobody can tell whether the body or the next request will come."""
        send = cycle.send

        async def send_closing(message: Any) -> None:
            if not (cycle.waiting_for_100_continue and cycle.more_body):
                return await send(message)
            await send(message | {"headers": [*message.get("headers", ()), (b"connection", b"close")]})
            cycle.keep_alive, cycle.on_response = True, self._linger  # uvicorn would close at once

        cycle.send = send_closing  # type: ignore[method-assign]

    def _allow(self, seconds: float) -> None:
        """A later deadline leaves the timer as it is, and is seen when that fires."""
        self._deadline = self.loop.time() + seconds
        if not self._refused and (self._timer is None or self._timer_due > self._deadline):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self.loop.call_later(seconds, self._check_deadline), self._deadline

    def _check_deadline(self) -> None:
        self._timer = None
        if (left := self._deadline - self.loop.time()) > 0:
            self._allow(left)
        elif self._unanswered and not (self._in_body and self._unanswered[0] is self.cycle):
            self._allow(ARRIVAL_SECONDS)  # the client is the one who waits
        else:
            limit = f"{ARRIVAL_SECONDS:g} s, and 1 s more for each {SLOWEST_UPLOAD:,} bytes of its body"
            self._refuse(ApiError(408, f"The request did not arrive within {limit}.", code="request_timeout"))

    def _stop(self, error: ApiError) -> NoReturn:
        """From one of the parser's callbacks, where only an exception keeps it from going on."""
        self._refuse(error)
        raise error

    def _refuse(self, error: ApiError) -> None:
        """Ends the connection. The error is sent only where the client will take it for its request's reply."""
        if self._refused or self.transport.is_closing():
            return
        if self._in_body:
            is_next = bool(self._unanswered) and self._unanswered[0] is self.cycle and not self.cycle.response_started
        else:
            is_next = not self._unanswered and (self._in_head or error.status in (400, 431))
        if not is_next:
            self._abandon()
            return self.transport.close()
        log.info("%s was refused with %d: %s", self._address, error.status, error.message)
        path = self.url.partition(b"?")[0].decode("latin-1") if self._in_head or self._in_body else ""
        response = dialect_of(path).error_response(error, {"connection": "close"})
        status = f"HTTP/1.1 {error.status} {http.HTTPStatus(error.status).phrase}".encode()
        self.transport.write(b"\r\n".join([status, *map(b": ".join, response.raw_headers), b"", bytes(response.body)]))
        self._linger()

    def _linger(self) -> None:
        """Ends the connection after what has been written, and drops whatever the client still sends."""
        self._abandon()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()
        self._timer = self.loop.call_later(LINGER_SECONDS, self.transport.abort)

    def _abandon(self) -> None:
        """uvicorn tells only the latest request that its client has gone, and a pipelined one may be running."""
        self._refused = True
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        if self._timer:
            self._timer.cancel()
        self._budgets.waiting.release(self)
        self._budgets.unfinished.release(self)
