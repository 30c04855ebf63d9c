"""Runs an ASGI app under uvicorn, with graceful shutdown."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import logging
import math
import signal
import socket
import sys
from collections.abc import Iterable, Iterator
from typing import Protocol

import uvicorn
import uvloop
from prometheus_client.core import Metric
from starlette.types import ASGIApp

from pagemill.engine.ipc.process import EngineProcess
from pagemill.server.api.operations.routes import metric_families
from pagemill.server.api.router import BODY_PATHS
from pagemill.server.app import create_app
from pagemill.server.logs.start import announce
from pagemill.server.logs.throughput import ReadMetrics, log_throughput
from pagemill.server.page import markdown
from pagemill.server.settings import Settings
from pagemill.server.transport.connection import Budgets, Connection
from pagemill.server.transport.listener import BACKLOG, url_of
from pagemill.server.transport.middleware import guarded

log = logging.getLogger("pagemill")

# Proxies keep an idle connection for 60 s. A longer timeout here makes the proxy close it first.
KEEP_ALIVE = 75
# At shutdown, a client gets this long to read the error that ends its stream.
FLUSH_SECONDS = 2
# These constants come from glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Backend(Protocol):
    draining: bool

    def cut_off(self) -> None: ...


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own handlers would re-raise the signal, so the process would not exit with status 0.
        yield

    def hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _give_back_large_buffers() -> None:
    """Fixes glibc's mmap and trim thresholds.

    By default it raises them to fit the largest request body so far, and each heap then retains that much.
    """
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**20)
        mallopt(M_TRIM_THRESHOLD, 2**21)


def run(settings: Settings, listener: socket.socket, process: EngineProcess) -> None:
    """Serves from one engine."""
    app = create_app(settings)
    link = app.state.link

    async def metrics() -> Iterable[Metric]:
        return metric_families(app)

    async def serve() -> None:
        await link.start(process)
        try:
            announce(link.info, app.state.text, app.state.names.adapters)
            await host(app, link, settings, listener, app.state.names.base[0], metrics, link.engine.task)
        finally:
            await link.stop()

    uvloop.run(serve())


async def host(
    app: ASGIApp,
    backend: Backend,
    settings: Settings,
    listener: socket.socket,
    title: str,
    metrics: ReadMetrics | None = None,
    failure: asyncio.Task[None] | None = None,
) -> None:
    """Serves until a signal comes, or until `failure` raises."""
    loop = asyncio.get_running_loop()
    config = uvicorn.Config(
        guarded(app, settings, {*BODY_PATHS, markdown.PATH}),
        interface="asgi3",
        http=functools.partial(Connection, Budgets(settings.max_body_bytes)),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + 2 * FLUSH_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    server = _Server(config)

    def drain() -> None:
        """Starts the shutdown. Open requests get no grace period after a second signal or an engine failure."""
        grace = 0 if backend.draining or (failure and failure.done()) else settings.shutdown_timeout
        log.info("Shutting down. Open requests have %g s to finish.", grace)
        backend.draining = server.should_exit = True
        loop.call_later(grace, backend.cut_off)
        loop.call_later(grace + FLUSH_SECONDS, server.hang_up)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, drain)
    if failure:
        failure.add_done_callback(lambda task: None if task.cancelled() else drain())
    _give_back_large_buffers()
    # Without this, each full garbage collection would walk every imported module while all streams wait.
    gc.freeze()
    logging.getLogger("pagemill.ready").info("Serving %s at %s", title, url_of(settings, listener.getsockname()[1]))
    meter = asyncio.create_task(log_throughput(metrics)) if metrics and not settings.disable_log_stats else None
    await server.serve([listener])
    if meter:
        meter.cancel()
    if failure and failure.done():
        failure.result()
