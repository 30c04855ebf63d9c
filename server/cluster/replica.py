"""One replica: a whole server with its own engine, reached through Ray instead of a socket."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from prometheus_client.core import Metric
from starlette.types import Message, Scope

from pagemill.engine.ipc import wire
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.ipc.process import EngineProcess
from pagemill.server import page
from pagemill.server.api.operations.routes import metric_families
from pagemill.server.app import create_app
from pagemill.server.cluster.switchboard import attend
from pagemill.server.engine_client.link import EngineLink
from pagemill.server.logs import requests
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import replaying

MAX_BATCH = 256


class Replica:
    async def __init__(self, settings: Settings, switchboard: Any) -> None:  # type: ignore[misc]
        """Ray Serve awaits an asynchronous constructor."""
        from ray import serve

        process = EngineProcess()
        try:
            self._app = create_app(settings)
            self._link: EngineLink = self._app.state.link
            await self._link.start(process)
        except BaseException:
            process.close()
            raise
        name = serve.get_replica_context().replica_id.unique_id
        self._attending = asyncio.create_task(attend(switchboard, name, self))

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Yields the response's ASGI messages in batches, because each message through Ray has a high fixed cost."""
        # Ray keeps routing requests here while a restarted engine loads.
        while not self._link.engine.ready:
            await self.check_health()
            await asyncio.sleep(0.1)
        messages: asyncio.Queue[Message] = asyncio.Queue(MAX_BATCH)

        async def handle() -> None:
            outcome = requests.begin()

            async def send(message: Message) -> None:
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    outcome.settle()
                    # The front end writes the request's log line from this.
                    message["outcome"] = outcome
                await messages.put(message)

            try:
                await self._app(scope, replaying(body), send)
            finally:
                if not handler.cancelling():
                    await messages.put({})

        handler = asyncio.create_task(handle())
        try:
            while True:
                batch = [await messages.get(), *(messages.get_nowait() for _ in range(messages.qsize()))]
                yield [message for message in batch if message]
                if not batch[-1]:
                    await handler
                    return
        finally:
            handler.cancel()

    async def info(self) -> EngineInfo:
        return self._link.info

    async def check_health(self) -> None:
        """Raises once the replica has given up on starting engines. Ray then starts it afresh, perhaps elsewhere."""
        for task in (self._link.engine.task, self._attending):
            if task.done():
                task.result()

    # The front end calls the methods below through the switchboard.

    def ready(self) -> bool:
        return self._link.engine.ready

    def metrics(self) -> list[Metric]:
        return list(metric_families(self._app))

    def reading(self) -> dict[str, Any]:
        return page.reading(self._app)

    def reset_prefix_cache(self) -> None:
        self._link.engine.send(wire.ResetPrefixCache())

    def cut_off(self) -> None:
        self._link.cut_off()
