"""The live page in Chromium, behind the real gate, with a scripted engine and scripted replies."""

import asyncio
import json
import shutil
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from checkpoints import checkpoint
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from playwright.sync_api import expect, sync_playwright
from servers import eventually, serve

from pagemill.engine.ipc.messages import EngineInfo, EngineStats
from pagemill.server import page as live_page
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
    if messages[-1]["content"] == "fail":
        return JSONResponse({"error": {"message": HTML}}, 400)

    async def events():
        for delta in ({"reasoning_content": "<i>hm</i>"}, {"content": HTML[:15]}, {"content": HTML[15:]}):
            yield f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"
        if messages[-1]["content"] == "go on":
            try:
                await asyncio.Future()
            finally:
                request.app.state.hung_up = True
        yield 'data: {"choices": [], "usage": {"completion_tokens": 3}}\n\ndata: [DONE]\n\n'

    return StreamingResponse(events(), media_type="text/event-stream")


@pytest.fixture(scope="module")
def site():
    app = FastAPI()
    app.include_router(live_page.router)
    app.post("/v1/chat/completions")(chat)
    app.add_middleware(Gate, settings=Settings(api_key=[KEY]))
    stats = EngineStats(running=4, waiting=7, kv_blocks=300, state_blocks=100, cached_blocks=200)
    app.state.link = SimpleNamespace(info=INFO, stats=stats, metrics=Metrics())
    app.state.link.metrics.first_token.observe(0.25)
    app.state.names, app.state.chats, app.state.hung_up = ServedNames(Settings(), "<u>model</u>"), [], False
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
    with browser.new_page() as page:
        faults, addresses = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(site.url)
        yield page
        assert not faults
        assert all(address.startswith(site.url) for address in addresses)


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def test_without_the_key_there_is_a_page_but_no_data(site):
    with httpx.Client(base_url=site.url, trust_env=False) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/live").status_code == 401


def test_the_page_asks_for_the_key_and_then_shows_the_engine(page):
    enter(page, "#key", "wrong")
    expect(page.locator("#key-note")).to_have_text("The server refused that key.")
    expect(page.locator("main")).to_be_hidden()
    enter(page, "#key", KEY)
    shown = {"status": "live", "model": "<u>model</u>", "running": "4", "waiting": "7", "kv": "300 MiB"}
    for name, text in shown.items():
        expect(page.locator(f"#{name}")).to_have_text(text)
    expect(page.locator("#first_token td").first).to_have_text("250 ms")
    assert [page.locator(f"#pool .{use}").count() for use in ("kv", "state", "cached", "free")] == [150, 50, 100, 300]


def test_rates_come_from_the_servers_clock_and_a_lost_server_shows(page, site):
    expect(page.locator("#key")).to_be_visible()
    reading = httpx.get(f"{site.url}live", headers={"authorization": f"Bearer {KEY}".encode()}, trust_env=False).json()

    def two_seconds_later(route):
        reading["time"] += 2
        reading["output_tokens"] += 500
        reading["stats"]["bytes_moved"] += 60e9
        route.fulfill(json=reading)

    page.route("**/live", two_seconds_later)
    enter(page, "#key", KEY)
    expect(page.locator("#speed")).to_have_text("250")
    expect(page.locator("#share")).to_have_text("75%")
    page.route("**/live", lambda route: route.abort())
    expect(page.locator("#status")).to_have_text("no answer")


def test_html_in_a_chat_stays_text(page, site):
    enter(page, "#key", KEY)
    enter(page, "#message", "fail")
    expect(page.locator("#log .error")).to_have_text(HTML)
    enter(page, "#message", HTML)
    expect(page.locator("#log")).to_contain_text("3 tokens")
    for part, text in {"user": HTML, "thought": "<i>hm</i>", "answer": HTML}.items():
        expect(page.locator(f"#log .{part}").last).to_have_text(text)
    assert page.locator("#log :is(b, i, img, script)").count() == 0
    assert page.evaluate("window.ran") is None

    enter(page, "#message", "go on")
    expect(page.locator("#log .answer").nth(2)).to_have_text(HTML)
    assert [message["content"] for message in site.chats[-1]] == [HTML, HTML, "go on"]
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#log")).to_contain_text("Stopped")
    assert eventually(lambda: site.hung_up)


def test_a_real_servers_data_counts_a_request_but_holds_none_of_its_text():
    with serve(checkpoint("hybrid"), "--api-key", "swordfish", "--kernels", "torch") as server:
        assert (server.http.get("/").status_code, server.http.get("/live").status_code) == (200, 401)
        server.http.headers["authorization"] = "Bearer swordfish"
        server.ok("/v1/completions", prompt="swordfish", user="swordfish", max_tokens=3, ignore_eos=True)
        live = server.http.get("/live")
    assert "swordfish" not in live.text
    assert live.json()["output_tokens"] == 3
    assert all(p99 >= p50 > 0 for p50, p99 in live.json()["latency"].values())
