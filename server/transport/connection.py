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

# These limit the request line and headers. The byte limit also applies to trailers and chunk extensions.
MAX_HEAD_BYTES, MAX_HEADERS = 2**16, 256
# A chunked body may have this many chunks. Each costs a Python callback, however small it is.
MAX_CHUNKS = 2**18
# One connection may have this many unanswered requests.
MAX_PIPELINED = 32
# A request must arrive in full within ARRIVAL_SECONDS, plus one second for each SLOWEST_UPLOAD bytes of its body.
ARRIVAL_SECONDS = 30.0
SLOWEST_UPLOAD = 2**14
# A refused connection stays open this long. Closing with unread input would reset it, and lose the error response.
LINGER_SECONDS = 2.0

# Connections that wait for a request share WAITING_BYTES, and each is charged at least CONNECTION_BYTES.
WAITING_BYTES, CONNECTION_BYTES = 2**28, 2**14
# Partly received bodies share UNFINISHED_BYTES, or room for UNFINISHED_BODIES of the largest size if that is more.
UNFINISHED_BYTES, UNFINISHED_BODIES = 2**28, 8
# Responses that their clients have yet to read share this many bytes.
UNREAD_BYTES = 2**30


class Budgets:
    """The memory budgets that all connections share.

    They are separate, so that unauthenticated clients cannot evict authenticated ones.
    """

    def __init__(self, max_body_bytes: int) -> None:
        # Idle connections must not use up all file descriptors.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.waiting = Budget(min(WAITING_BYTES, CONNECTION_BYTES * files * 3 // 4), Connection.evict_waiting)
        self.unfinished = Budget(max(UNFINISHED_BYTES, UNFINISHED_BODIES * max_body_bytes), Connection.evict_unfinished)
        self.unread = Budget(UNREAD_BYTES, Connection.evict_unread)


class Connection(HttpToolsProtocol):
    def __init__(self, budgets: Budgets, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._budgets = budgets
        # The requests without a complete response are kept oldest first.
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._in_head = self._in_body = self._refused = False
        # This counts the bytes received since the end of the last head, body chunk or request.
        self._framing = 0
        self._chunks = 0
        # After a request offers a protocol upgrade, this holds its head without the Upgrade header.
        self._plain_head = b""
        self._deadline = self._timer_due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(self.timeout_keep_alive)
        self._budgets.waiting.add(self, CONNECTION_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        self._budgets.unread.release(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feeds received bytes to the HTTP parser.

        The parser buffers a whole header before reporting it, so it is only fed as much as the limit allows.
        """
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
        self._set_deadline(ARRIVAL_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS and self._in_head:
            self._stop(ApiError(431, f"The request has more than {MAX_HEADERS} headers.", code="headers_too_large"))
        # Trailers are dropped.
        if self._in_head:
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
        # After a response or a refusal, the rest of the body is dropped and does not extend the deadline.
        if not self.cycle.response_complete and not self._refused:
            super().on_body(body)
            self._deadline += len(body) / SLOWEST_UPLOAD
            self._budgets.unfinished.add(self, len(body))

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        super().on_message_complete()
        self._in_body, self._framing = False, 0
        self._budgets.unfinished.release(self)
        self._set_deadline(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if self.transport.is_closing():
            return
        # A pipelined request was not read while it waited, so its time starts again.
        self._set_deadline(ARRIVAL_SECONDS if self._in_head or self._in_body else self.timeout_keep_alive)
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
        # The connection closes without lingering, because its file descriptor is needed now.
        self.transport.close()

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
        """Feeds the parser, and returns any bytes that must be parsed again.

        Java's HTTP client sends `Upgrade: h2c` with every request. The parser then treats the body as data of the new
        protocol, and cannot be told that the upgrade is declined. So a new parser reads the request without that
        header.
        """
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserError:
            self._refuse(ApiError(400, "The request is not valid HTTP/1.1."))
        except httptools.HttpParserUpgrade as offer:
            head, self._plain_head = self._plain_head, b""
            self.parser = httptools.HttpRequestParser(self)
            # uvicorn configures its own parser in the same way.
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            # CONNECT also raises this exception, but has no Upgrade header to remove.
            if head:
                return head + piece[offer.args[0] :]
        return b""

    def _close_after_early_reply(self, cycle: RequestResponseCycle) -> None:
        """Closes the connection if a response is sent instead of `100 Continue`.

        The server could not tell whether the next bytes are the body or a new request.
        """
        send = cycle.send

        async def send_closing(message: Any) -> None:
            if not (cycle.waiting_for_100_continue and cycle.more_body):
                return await send(message)
            await send(message | {"headers": [*message.get("headers", ()), (b"connection", b"close")]})
            # Without keep_alive, uvicorn would close at once instead of lingering.
            cycle.keep_alive, cycle.on_response = True, self._linger

        cycle.send = send_closing  # type: ignore[method-assign]

    def _set_deadline(self, seconds: float) -> None:
        """Sets the deadline to `seconds` from now. The timer is replaced only if it would fire too late."""
        self._deadline = self.loop.time() + seconds
        if not self._refused and (self._timer is None or self._timer_due > self._deadline):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self.loop.call_later(seconds, self._check_deadline), self._deadline

    def _check_deadline(self) -> None:
        self._timer = None
        if (left := self._deadline - self.loop.time()) > 0:
            self._set_deadline(left)
        elif self._unanswered and not (self._in_body and self._unanswered[0] is self.cycle):
            # The client is waiting for the server's response, so it is not late.
            self._set_deadline(ARRIVAL_SECONDS)
        else:
            limit = f"{ARRIVAL_SECONDS:g} s, and 1 s more for each {SLOWEST_UPLOAD:,} bytes of its body"
            self._refuse(ApiError(408, f"The request did not arrive within {limit}.", code="request_timeout"))

    def _stop(self, error: ApiError) -> NoReturn:
        """Refuses the request from inside a parser callback, where only an exception stops the parsing."""
        self._refuse(error)
        raise error

    def _refuse(self, error: ApiError) -> None:
        """Ends the connection. The error is sent only if the client will read it as the response to the bad request."""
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
        """Marks every unanswered request as disconnected.

        uvicorn only marks the latest, while an earlier pipelined one may be running.
        """
        self._refused = True
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        if self._timer:
            self._timer.cancel()
        self._budgets.waiting.release(self)
        self._budgets.unfinished.release(self)
