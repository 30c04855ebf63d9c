"""The live page in Chromium, behind the real middleware, with a scripted engine and scripted replies."""

import asyncio
import base64
import io
import json
import re
import shutil
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import httpx
import PIL.Image
import pytest
import uvicorn
from checkpoints import checkpoint
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from playwright.sync_api import expect, sync_playwright
from servers import eventually, serve

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.scheduler.plan import EngineStats
from pagemill.server import page as live_page
from pagemill.server.api.router import BODY_PATHS
from pagemill.server.metrics import Metrics
from pagemill.server.names import ServedNames
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import Gate

KEY = "clé-1"
HTML = '<b>bold</b> <img src="x" onerror="window.ran = 1"> <script>window.ran = 1</script> &amp;'
INFO = EngineInfo("cpu", "A chip", "bfloat16", "cpu", "off", 600, 10**9, 1200, 2**20, 64, 25, 4096, 32, 512, 40e9)
expect.set_options(timeout=20_000)


async def chat(request: Request):
    messages = (await request.json())["messages"]
    request.app.state.chats.append(messages)
    question = messages[-1]["content"]
    question = question if isinstance(question, str) else question[-1]["text"]
    if question == "fail":
        return JSONResponse({"error": {"message": HTML}}, 400)

    async def events():
        deltas = [
            {"role": "assistant"},
            {"reasoning_content": "<i>hm</i>"},
            {"content": HTML[:15]},
            {"content": HTML[15:]},
        ]
        for delta in deltas[: {"wait": 1, "think": 2}.get(question)]:
            yield f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"
        if question in ("wait", "think", "go on"):
            try:
                await asyncio.Future()
            finally:
                request.app.state.hung_up = True
        yield f"data: {json.dumps({'choices': [{'finish_reason': 'length' if question == 'long' else 'stop'}]})}\n\n"
        yield 'data: {"choices": [], "usage": {"completion_tokens": 3}}\n\ndata: [DONE]\n\n'

    return StreamingResponse(events(), media_type="text/event-stream")


@pytest.fixture(scope="module")
def site():
    app = FastAPI()
    app.include_router(live_page.router)
    app.post("/v1/chat/completions")(chat)
    app.add_middleware(Gate, settings=Settings(api_key=[KEY]), body_paths=BODY_PATHS)
    app.state.names = ServedNames(Settings(), "<u>model</u>")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield app.state
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, site):
    stats = EngineStats(running=4, waiting=7, kv_blocks=300, state_blocks=100, cached_blocks=200)
    engine = SimpleNamespace(ready=True)
    site.link = SimpleNamespace(info=INFO, metrics=Metrics(), engine=engine, draining=False)
    site.link.metrics.stepped(stats)
    site.chats, site.hung_up = [], False
    with browser.new_page() as page:
        faults, addresses = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(site.url)
        yield page
        assert not faults
        assert all(address.startswith((site.url, "data:")) for address in addresses)


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def on_screen(page):
    return page.locator("#log :is(.user, .answer)").all_text_contents()


def test_without_the_key_there_is_a_page_but_no_data(site):
    with httpx.Client(base_url=site.url, trust_env=False) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/live").status_code == 401


def test_the_page_asks_for_the_key_and_then_shows_the_engine(page, site):
    for seconds in (0.25, 9):
        site.link.metrics.first_token.observe(seconds)
    enter(page, "#key", "wrong")
    expect(page.locator("#key-note")).to_have_text("The server refused that key.")
    expect(page.locator("main")).to_be_hidden()
    enter(page, "#key", KEY)
    shown = {"status": "live", "model": "<u>model</u>", "running": "4", "waiting": "7", "kv": "300 MiB"}
    for name, text in shown.items():
        expect(page.locator(f"#{name}")).to_have_text(text)
    expect(page.locator("#first_token td")).to_have_text(["250 ms", "9 s"])
    assert [page.locator(f"#pool .{use}").count() for use in ("kv", "state", "cached", "free")] == [150, 50, 100, 300]


def test_rates_come_from_the_servers_clock_and_a_lost_server_shows(page, site):
    expect(page.locator("#key")).to_be_visible()
    reading = httpx.get(f"{site.url}live", headers={"authorization": f"Bearer {KEY}".encode()}, trust_env=False).json()

    def two_seconds_later(route):
        reading["time"] += 2
        reading["output_tokens"] += 500
        reading["stats"]["prefilled_tokens"] += 3000
        reading["stats"]["bytes_moved"] += 60e9
        route.fulfill(json=reading)

    page.route("**/live", two_seconds_later)
    enter(page, "#key", KEY)
    expect(page.locator("#speed")).to_have_text("250")
    expect(page.locator("#prompt-speed")).to_have_text("1,500")
    expect(page.locator("#share")).to_have_text("75%")
    page.route("**/live", lambda route: route.abort())
    expect(page.locator("#status")).to_have_text("no answer")


def test_each_tier_that_is_on_shows_its_bytes_and_hits(page, site):
    site.link.info = replace(INFO, host_cache_bytes=2**31)
    site.link.metrics.stepped(EngineStats(host_bytes=2**20, host_hits=1280))
    enter(page, "#key", KEY)
    expect(page.locator("#host-tier")).to_have_text("Host memory: 1 MiB of 2 GiB, 1,280 prompt tokens loaded")
    expect(page.locator("#disk-tier")).to_be_hidden()


def test_html_in_a_chat_stays_text(page, site):
    enter(page, "#key", KEY)
    enter(page, "#message", "fail")
    expect(page.locator("#log .error")).to_have_text(HTML)
    enter(page, "#message", HTML)
    expect(page.locator("#log")).to_contain_text("3 tokens")
    for part, text in {"user": HTML, "reasoning": "<i>hm</i>", "answer": HTML}.items():
        expect(page.locator(f"#log .{part}").last).to_have_text(text)
    assert page.locator("#log :is(b, i, img, script)").count() == 0
    assert page.evaluate("window.ran") is None

    enter(page, "#message", "go on")
    expect(page.locator("#log .answer").nth(1)).to_have_text(HTML)
    assert [message["content"] for message in site.chats[-1]] == [HTML, HTML, "go on"]
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#log")).to_contain_text("Stopped")
    assert eventually(lambda: site.hung_up)


def test_images_are_chosen_or_pasted_and_come_back_with_a_refused_question(page, site):
    PIL.Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    enter(page, "#key", KEY)
    page.set_input_files("#files", [{"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()}] * 2)
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "b.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.locator("#message").evaluate(paste, list(file.getvalue()))
    expect(page.locator("#pictures img")).to_have_count(3)
    page.locator("#pictures button").first.click()
    enter(page, "#message", "fail")
    expect(page.locator("#log .error")).to_have_text(HTML)
    expect(page.locator("#pictures img")).to_have_count(2)
    enter(page, "#message", "look")
    expect(page.locator("#log")).to_contain_text("3 tokens")
    assert (page.locator("#log .user img").count(), page.locator("#pictures img").count()) == (2, 0)
    image = {"type": "image_url", "image_url": {"url": url}}
    assert site.chats[-1] == [{"role": "user", "content": [image, image, {"type": "text", "text": "look"}]}]


def test_the_page_is_not_live_while_the_engine_is_down(page, site):
    site.link.engine.ready = False
    enter(page, "#key", KEY)
    expect(page.locator("#status:not(.live)")).to_have_text("engine down")
    expect(page.locator("#verdict")).to_contain_text("was lost")
    site.link.engine.ready = True
    expect(page.locator("#status.live")).to_have_text("live")


def test_a_reply_that_the_limit_cut_says_so(page):
    enter(page, "#key", KEY)
    for question, start in (("long", "Cut off at the token limit · 3 tokens"), ("short", "3 tokens")):
        enter(page, "#message", question)
        expect(page.locator("#log .quiet").last).to_have_text(re.compile(f"^{start}"))


def test_a_double_click_sends_once_and_stops_nothing(page):
    enter(page, "#key", KEY)
    page.fill("#message", "go on")
    page.dblclick("#send")
    expect(page.locator("#log .answer")).to_have_text(HTML)
    expect(page.locator("#send")).to_have_text("Stop")


@pytest.mark.parametrize(("question", "kept"), [("wait", []), ("think", ["think", ""])])
def test_after_a_stop_the_history_is_what_the_screen_shows(page, site, question, kept):
    enter(page, "#key", KEY)
    enter(page, "#message", question)
    expect(page.locator("#log .reasoning")).to_have_text("<i>hm</i>" if kept else "")
    page.dblclick("#send")
    expect(page.locator("#log")).to_contain_text("Stopped")
    expect(page.locator("#message")).to_have_value("" if kept else question)
    enter(page, "#message", "next")
    expect(page.locator("#log")).to_contain_text("3 tokens")
    assert [message["content"] for message in site.chats[-1]] == on_screen(page)[:-1] == [*kept, "next"]


def test_a_failed_send_gives_the_text_back(page):
    enter(page, "#key", KEY)
    enter(page, "#message", "fail")
    expect(page.locator("#log .error")).to_be_visible()
    expect(page.locator("#message")).to_have_value("fail")

    with page.expect_request("**/completions"):
        page.route("**/completions", lambda route: (page.fill("#message", "typed meanwhile"), route.abort()))
        enter(page, "#message", "lost on the way")
    expect(page.locator("#message")).to_have_value("lost on the way\n\ntyped meanwhile")
    expect(page.locator("#log .user")).to_have_count(0)


def test_on_a_phone_the_chat_is_on_the_first_screen(page):
    page.set_viewport_size({"width": 375, "height": 667})
    enter(page, "#key", KEY)
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 375]


def test_a_real_server_counts_a_request_but_shows_its_text_to_no_page_and_no_other_key():
    flags = ["--api-key", "swordfish", "other", "--hf-token", "swordfish", "--kernels", "torch"]
    with serve(checkpoint("hybrid"), *flags) as server:
        assert (server.http.get("/").status_code, server.http.get("/live").status_code) == (200, 401)
        server.http.headers["authorization"] = "Bearer swordfish"
        ask = {"prompt": "swordfish " * 40, "user": "swordfish", "max_tokens": 3, "ignore_eos": True}
        usages = [server.ok("/v1/completions", **ask)["usage"] for _ in range(3)]
        live = server.http.get("/live")
        server.http.headers["authorization"] = "Bearer other"
        assert server.ok("/v1/completions", **ask)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert (
            server.ok("/v1/completions", prompt="a", guided_choice=["swordfish"])["choices"][0]["text"] == "swordfish"
        )
        paths = [path for path, methods in server.http.get("/openapi.json").json()["paths"].items() if "get" in methods]
        for path in [*paths, "/health", "/metrics", "/version", "/openapi.json"]:
            reply = server.http.get(path.replace("{model}", "m"))
            assert reply.status_code == 200 and "swordfish" not in reply.text
    assert "/live" in paths
    assert (live.json()["status"], live.json()["output_tokens"]) == ("live", 9)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached and live.json()["stats"]["prefilled_tokens"] == 3 * usages[0]["prompt_tokens"] - cached
    assert all(p99 >= p50 > 0 for p50, p99 in live.json()["latency"].values())
