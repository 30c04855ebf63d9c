"""A small OpenAI-compatible server whose replies are known, for the load generator's tests.

A request's `fake` field steers it. Run as a script, it takes a port.
"""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager

from aiohttp import web


class Fake:
    def __init__(self, key=None, tokens_a_word=1, pause=0):
        self.key, self.tokens_a_word, self.pause = key, tokens_a_word, pause
        self.bodies, self.active, self.most_active = [], 0, 0
        self.url = None

    def app(self):
        app = web.Application()
        app.router.add_get("/health", self.metrics)
        app.router.add_get("/metrics", self.metrics)
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self.complete)
        app.router.add_post("/v1/responses", self.respond)
        return app

    async def respond(self, request):
        self.bodies.append(body := await request.json())
        return web.Response(text="".join(f"event: x\ndata: {json.dumps(event)}\n\n" for event in body["fake"]))

    async def metrics(self, request):
        return web.Response(text='# TYPE vllm:x_total counter\nvllm:x_total{a="1"} 2\nvllm:x_total{a="2"} 3\n')

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "fake"}]})

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        how = body.get("fake", {})
        if "status" in how:
            return web.json_response({"error": {"message": "the queue is full"}}, status=how["status"])
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            while self.most_active < how.get("hold_until", 0):
                await asyncio.sleep(0.002)
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            async for event in self.events(body, how):
                data = event if isinstance(event, str) else json.dumps(event)
                await response.write(f"data: {data}\r\n\r\n".encode())
            return response
        finally:
            self.active -= 1

    async def events(self, body, how):
        chat, usage = "messages" in body, how.get("usage", "running")
        prompt = " ".join(str(message["content"]) for message in body["messages"]) if chat else body["prompt"]
        length = len(prompt) if isinstance(prompt, list) else len(prompt.split()) * self.tokens_a_word + 10 * chat

        def counts(sent):
            details = {"cached_tokens": how.get("cached", 0)}
            return {"usage": {"prompt_tokens": length, "completion_tokens": sent, "prompt_tokens_details": details}}

        if chat:
            yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]} | (
                counts(0) if usage == "running" else {}
            )
        sent = 0
        for size in how.get("sizes", [1] * body["max_tokens"]):
            await asyncio.sleep(self.pause)
            sent += size
            choice = {"delta": {how.get("field", "content"): "x" * size}} if chat else {"text": "x" * size}
            yield {"choices": [choice]} | (counts(sent) if usage == "running" else {})
        if "instead_of_end" in how:
            for event in how["instead_of_end"]:
                yield event
            return
        yield {"choices": [{"finish_reason": "length"}]} | (counts(sent) if usage == "with_finish" else {})
        if usage in ("running", "last"):
            yield {"choices": []} | counts(sent)
        yield "[DONE]"


@contextmanager
def fake_server(**options):
    fake, loop = Fake(**options), asyncio.new_event_loop()
    runner = web.AppRunner(fake.app(), handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield fake
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


if __name__ == "__main__":
    web.run_app(Fake().app(), host="127.0.0.1", port=int(sys.argv[1]))
