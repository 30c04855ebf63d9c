"""What the live page's browser tests share: a scripted server, and a user's actions."""

import asyncio
import base64
import json

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.server import page as live_page
from pagemill.server.api.errors import add_error_handlers
from pagemill.server.api.operations import models
from pagemill.server.api.router import BODY_PATHS
from pagemill.server.errors import ApiError, PromptTooLong
from pagemill.server.page import markdown
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import Gate

KEY = "clé-1"
HTML = '<b>bold</b> <img src="x" onerror="window.ran = 1"> <script>window.ran = 1</script>'
INFO = EngineInfo("cpu", "A chip", "bfloat16", "cpu", "off", 600, 10**9, 1200, 2**20, 64, 25, 4096, 32, 512, 40e9)


def scripted_app():
    """The real page, middleware and list of models, with a scripted chat and a scripted /tokenize."""
    app = FastAPI()
    app.state.settings = Settings(api_key=[KEY], served_model_name=["<u>model</u>", "alias"])
    app.include_router(live_page.router)
    app.include_router(models.router)
    app.post("/v1/chat/completions")(_chat)
    app.post("/tokenize")(_tokenize)
    add_error_handlers(app)
    app.add_middleware(Gate, settings=app.state.settings, body_paths={*BODY_PATHS, markdown.PATH})
    return app


async def _chat(request: Request):
    """The question chooses the reply. For "stream", the test puts pieces of text in `state.pieces`, and then None."""
    state, body = request.app.state, await request.json()
    state.chats.append(body["messages"])
    state.models.append(body.get("model"))
    question = body["messages"][-1]["content"]
    question = question if isinstance(question, str) else question[-1].get("text")
    if question == "fail":
        return JSONResponse({"error": {"message": HTML}}, 400)
    if question == "overlong":
        raise PromptTooLong(INFO.max_model_len, "messages")
    if question == "oversized":
        raise ApiError(413, "The body is too large.")

    def event(**choice):
        return f"data: {json.dumps({'choices': [choice]})}\n\n"

    async def events():
        deltas = [
            {"role": "assistant"},
            {"reasoning_content": "<i>hm</i>"},
            {"content": HTML[:15]},
            {"content": HTML[15:]},
        ]
        for delta in deltas[: {"wait": 1, "stream": 1, "think": 2}.get(question)]:
            yield event(delta=delta)
        while question == "stream":
            if not state.pieces:
                await asyncio.sleep(0.01)
            elif (piece := state.pieces.pop(0)) is None:
                break
            else:
                yield event(delta={"content": piece})
        if question in ("wait", "think", "go on"):
            try:
                await asyncio.Future()
            finally:
                state.hung_up = True
        if question == "crash":
            raise RuntimeError("The server stops in the middle of a reply.")
        yield event(finish_reason="length" if question in ("long", "fill") else "stop")
        usage = {"completion_tokens": 3, "total_tokens": INFO.max_model_len if question == "fill" else 9}
        yield f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def _tokenize(request: Request):
    """Counts a token for each byte of a file, and refuses a ZIP archive."""
    [part] = (await request.json())["messages"][0]["content"]
    data = base64.b64decode(part["file"]["file_data"].partition(",")[2])
    if data.startswith(b"PK"):
        raise ApiError(400, "In messages[0], file 1 cannot be used, since it is an archive.")
    return {"count": len(data), "max_model_len": INFO.max_model_len}


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def choose(page, *files):
    """Picks files, each given as its name, its type and its bytes."""
    page.set_input_files("#files", [dict(zip(("name", "mimeType", "buffer"), file)) for file in files])
