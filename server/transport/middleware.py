"""The middleware: request ids, API keys, origin checks, body limits, disconnect detection and the access log."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import logging
import re
import time
import uuid
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pagemill.server.api.common.dialect import KEY_HEADERS
from pagemill.server.api.errors import dialect_of
from pagemill.server.errors import ApiError
from pagemill.server.logs.requests import Outcome, begin, log_request, note_error
from pagemill.server.settings import Settings

log = logging.getLogger("pagemill")

OPEN_PATHS = ("/health", "/ping", "/metrics", "/")
WRONG_KEY = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
# This is nginx's status for a client that disconnected. It is only logged, and never sent.
CLIENT_LEFT = 499
# A request keeps its body until it ends. Small bodies are bounded by the queue's length, so the limit below skips them.
SMALL_BODY_BYTES = 2**17
# For each engine, larger bodies share OPEN_BYTES, or room for OPEN_BODIES of the largest size if that is more.
OPEN_BYTES, OPEN_BODIES = 2**30, 32


@dataclass(slots=True)
class _Reply:
    """Wraps ASGI's `send`, to add the request id to the headers and to record how the response ends."""

    request_id: bytes
    id_headers: tuple[bytes, ...]
    client: Send
    status: int | None = None
    complete: bool = False
    outcome: Outcome = field(default_factory=begin)

    async def send(self, message: Message) -> None:
        if self.status is None:
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), *((name, self.request_id) for name in self.id_headers)]
        elif not message.get("more_body"):
            # In a cluster, the replica attaches its outcome to the last message.
            self.complete, self.outcome = True, message.pop("outcome", self.outcome)
        await self.client(message)


def guarded(app: ASGIApp, settings: Settings, body_paths: Container[str]) -> ASGIApp:
    """Wraps the app in the middleware. Only a POST to one of `body_paths` has its body read."""
    gate = Gate(app, settings, body_paths)
    if not gate.allowed_origins:
        return gate
    # CORS wraps the gate, because a browser's preflight request carries no API key.
    return CORSMiddleware(
        gate,
        allow_origins=gate.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def replaying(body: bytes) -> Receive:
    """Returns an ASGI `receive` that gives a body which has already been read, and then waits forever."""
    pending: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return pending.pop() if pending else await asyncio.Future()

    return receive


class Gate:
    """Checks each request before the app sees it.

    It is plain ASGI, because Starlette's BaseHTTPMiddleware would put a queue and a task between each event and its
    socket.
    """

    def __init__(self, app: ASGIApp, settings: Settings, body_paths: Container[str]) -> None:
        self._app, self._body_paths = app, body_paths
        self._keys = [key.get_secret_value().strip().encode(errors="surrogateescape") for key in settings.api_key]
        self.allowed_origins = [origin.rstrip("/") for origin in settings.allowed_origins]
        self._settings, self._root_path = settings, settings.root_path
        self._max_body = settings.max_body_bytes
        self._max_open = max(OPEN_BYTES, OPEN_BODIES * self._max_body) * (settings.replicas or 1)
        # This counts the bytes in the large bodies of open requests.
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, headers = time.monotonic(), dict(scope["headers"])
        # The proxy may or may not have stripped the root path.
        if self._root_path and f"{scope['path']}/".startswith(f"{self._root_path}/"):
            scope["path"] = scope["path"].removeprefix(self._root_path) or "/"
        offered = headers.get(b"x-request-id", b"")
        chosen = offered if re.fullmatch(rb"[\w.:-]{1,128}", offered) else uuid.uuid4().hex.encode()
        dialect = dialect_of(scope["path"])
        reply = _Reply(chosen, dialect.id_headers, send)
        request_id = scope.setdefault("state", {})["request_id"] = reply.request_id.decode()
        try:
            if key := self._valid_key(headers):
                # The digest selects this key's own prefix cache.
                scope["state"]["key_digest"] = hashlib.sha256(key).hexdigest()
            else:
                self._check_origin(headers)
                if self._keys and scope["path"] not in OPEN_PATHS:
                    raise ApiError(401, WRONG_KEY, code="invalid_api_key")
            takes_body = scope["method"] == "POST" and scope["path"] in self._body_paths
            body = await self._read_body(headers, receive) if takes_body else b""
            if body is not None:
                with self._holding(len(body)):
                    await self._run(scope, body, receive, reply)
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("Request %s failed.", request_id)
                error = ApiError(500, f"The server failed. Its log has the cause, under the id {request_id}.")
            note_error(error)
            if reply.status is None:
                challenge = {"www-authenticate": "Bearer"} if error.status == 401 else {}
                await dialect.error_response(error, challenge)(scope, receive, reply.send)
            reply.status, reply.complete = error.status, True
        finally:
            status = reply.status if reply.complete else CLIENT_LEFT
            log_request(self._settings, scope, status, time.monotonic() - started, reply.outcome)

    def _valid_key(self, headers: dict[bytes, bytes]) -> bytes | None:
        values = [(headers.get(name, b""), lead) for name, lead in KEY_HEADERS.items()]
        offered = [value[len(lead) :].strip() for value, lead in values if value.lower().startswith(lead)]
        valid = [key for each in offered for key in self._keys if hmac.compare_digest(each, key)]
        return valid[0] if valid else None

    def _check_origin(self, headers: dict[bytes, bytes]) -> None:
        """Refuses requests from web pages of other origins that are not allowed.

        A browser lets any page send a POST to any address, and CORS only keeps the page from reading the reply.
        """
        origin, host = (headers.get(name, b"").decode("latin-1") for name in (b"origin", b"host"))
        scheme, _, address = origin.lower().partition("://")
        if scheme not in ("http", "https", "null"):
            return  # The client is not a web page: it sent no origin, or that of an extension or a desktop app.
        if "*" in self.allowed_origins or origin in self.allowed_origins:
            return
        if address == host.lower() and _needs_no_dns(address):
            return  # The page is the server's own.
        message = f"Pages of this origin may not call the server, unless --allowed-origins lists it: {origin[:200]}"
        raise ApiError(403, message, code="origin_not_allowed")

    async def _read_body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes | None:
        """Returns the request's body, or None if the client disconnects first."""
        body, declared = bytearray(), int(headers.get(b"content-length", 0))
        while max(declared, len(body)) <= self._max_body:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= self._max_body:
                return bytes(body)
        raise ApiError(413, f"The request's body is over the limit of {self._max_body:,} bytes.", code="body_too_large")

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        if size <= SMALL_BODY_BYTES:
            size = 0
        if self._open + size > self._max_open:
            message = f"The server is busy: open requests hold at most {self._max_open:,} bytes. Try again shortly."
            raise ApiError(429, message, code="too_many_bodies")
        self._open += size
        try:
            yield
        finally:
            self._open -= size

    async def _run(self, scope: Scope, body: bytes, receive: Receive, reply: _Reply) -> None:
        """Runs the app, and cancels it if the client disconnects.

        That frees the sequences, with or without streaming.
        """

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not reply.complete:
                disconnect.reschedule(0)

        disconnect = asyncio.timeout(None)
        try:
            async with disconnect:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, replaying(body), reply.send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not disconnect.expired():
                raise


def _needs_no_dns(address: str) -> bool:
    """Returns whether the host is an IP address or localhost.

    Any other name could be pointed at this machine by its owner (DNS rebinding), which makes Origin equal Host.
    """
    name = re.sub(r":\d+\Z", "", address).strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
