"""Runs the app under uvicorn, from the engine's start to a graceful end."""

import asyncio
import contextlib
import gc
import logging
import math
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop
from fastapi import FastAPI

from pagemill.engine.process import EngineProcess
from pagemill.server.app import start_engine
from pagemill.server.link import EngineLink
from pagemill.server.listener import BACKLOG, url_of
from pagemill.server.settings import Settings

log = logging.getLogger("pagemill")

KEEP_ALIVE = 75  # longer than the 60 s for which proxies keep an idle connection, so that they close it first


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handling would end the process by the signal, not with status 0


def run(app: FastAPI, listener: socket.socket, process: EngineProcess) -> None:
    uvloop.run(_serve(app, listener, process))


async def _serve(app: FastAPI, listener: socket.socket, process: EngineProcess) -> None:
    settings: Settings = app.state.settings
    link: EngineLink = app.state.link
    loop = asyncio.get_running_loop()
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + 2,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    server = _Server(config)

    def drain() -> None:
        """A second signal does not wait."""
        grace = 0 if link.draining else settings.shutdown_timeout
        log.info("Shutting down. Open requests have %g s to finish.", grace)
        link.draining = server.should_exit = True
        loop.call_later(grace, link.fail_all, "The server shut down before the reply was complete.", "shutting_down")

    await start_engine(app, process)
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, drain)
        link.engine.task.add_done_callback(lambda _: setattr(server, "should_exit", True))
        gc.freeze()
        log.info("Serving %s at %s", app.state.model_names[0], url_of(settings, listener.getsockname()[1]))
        await server.serve([listener])
        if link.engine.task.done():
            link.engine.task.result()
    finally:
        await link.stop()
