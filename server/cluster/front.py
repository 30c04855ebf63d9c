"""A cluster's front end, which proxies each request to a replica through Ray's router."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from prometheus_client.core import Metric
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pagemill.server import page
from pagemill.server.api.common.dialect import KEY_HEADERS
from pagemill.server.api.errors import dialect_of
from pagemill.server.api.operations.routes import exposition
from pagemill.server.cluster.affinity import conversation_key
from pagemill.server.errors import ApiError
from pagemill.server.page import markdown
from pagemill.server.threads import in_thread

log = logging.getLogger("pagemill")

FORWARDED = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "state")
# Ray buffers a response without limit, so a client that stops reading for this long is dropped.
SLOW_CLIENT_SECONDS = 60


class Front:
    def __init__(self, handle: Any, switchboard: Any) -> None:
        # These are Ray's handles to the `Replica` deployment and the `Switchboard` actor.
        self._handle, self._switchboard = handle, switchboard
        # This holds the latest poll of each replica method.
        self._polls: dict[str, asyncio.Future[Any]] = {}
        self.draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        request = Request(scope, receive)
        if response := await self._own_response(request):
            await response(scope, receive, send)
        else:
            await self._forward(request, send)

    async def _own_response(self, request: Request) -> Response | None:
        """Answers the operational routes, which must not wait in Ray's request queue or count against its limit."""
        match request.method, request.scope["path"]:
            case _, "/health" | "/ping":
                _unless_empty(await self._poll(self._switchboard.ask_any, "ready"))
                return Response()
            case _, "/metrics":
                return exposition(await self.metrics())
            case _, "/":
                return await page.page()
            case "GET", "/live":
                readings = _unless_empty(await self._poll(self._switchboard.ask_all, "reading"))
                replica = min(readings, key=lambda name: readings[name]["status"] != "live")
                return page.reply(readings[replica] | {"replica": replica})
            case "POST", markdown.PATH:
                return await markdown.answer(request)
            case "POST", "/reset_prefix_cache":
                _unless_empty(await self._switchboard.ask_all.remote("reset_prefix_cache"))
                return JSONResponse({"success": True})
        return None

    async def metrics(self) -> list[Metric]:
        return merged((await self._poll(self._switchboard.ask_all, "metrics")).items())

    async def _poll(self, ask: Any, query: str) -> Any:
        """Polls the replicas. These routes need no API key, so concurrent callers share one poll to bound the load."""
        if query not in self._polls or self._polls[query].done():
            self._polls[query] = asyncio.ensure_future(ask.remote(query))
        return await asyncio.shield(self._polls[query])

    def cut_off(self) -> None:
        self._switchboard.ask_all.remote("cut_off")

    async def _forward(self, request: Request, send: Send) -> None:
        body = await request.body()
        key = request.headers.get("x-session-id") or await in_thread(len(body), lambda: conversation_key(body))
        scope = {name: request.scope[name] for name in FORWARDED}
        scope["headers"] = [pair for pair in request.scope["headers"] if pair[0] not in KEY_HEADERS]
        # This stays None until the response's headers have arrived.
        streaming: bool | None = None
        for last_try in (False, True):
            reply = self._handle.options(stream=True, session_id=key).answer.remote(scope, body)
            try:
                async for batch in reply:
                    async with asyncio.timeout(SLOW_CLIENT_SECONDS):
                        for message in batch:
                            if streaming is None:
                                streaming = b"event-stream" in dict(message["headers"]).get(b"content-type", b"")
                            await send(message)
                return
            except BackPressureError:
                raise ApiError(429, "Every replica is busy. Try again shortly.", code="queue_full") from None
            except TimeoutError:
                raise ApiError(408, "The client stopped reading.", code="slow_client") from None
            except (RayError, RayServeException) as cause:
                log.error("Request %s lost its replica (%s).", scope["state"]["request_id"], type(cause).__name__)
                error = ApiError(503, "The replica was lost. Send the request again.", code="engine_lost")
                if streaming:
                    dialect = dialect_of(scope["path"])
                    ending = dialect.error_event(error) + dialect.stream_end
                    return await send({"type": "http.response.body", "body": ending})
                if last_try or streaming is not None:
                    raise error from None
            finally:
                reply.cancel()


def _unless_empty(answers: Any) -> Any:
    if not answers:
        raise ApiError(503, "No replica is ready. Try again shortly.", code="engine_starting")
    return answers


def merged(replicas: Iterable[tuple[str, list[Metric]]]) -> list[Metric]:
    """Merges the replicas' metrics into one set of families, with a `replica` label on each sample."""
    families: dict[str, Metric] = {}
    for replica, own in replicas:
        for family in own:
            whole = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
    return list(families.values())
