"""Opens the live page in Chromium. A test fails if the page throws, breaks its policy or calls another address."""

import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from live_page import INFO, KEY, enter, scripted_app
from playwright.sync_api import expect, sync_playwright

from pagemill.scheduler.plan import EngineStats
from pagemill.server.metrics import Metrics
from pagemill.server.names import ServedNames

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def scripted_server():
    app = scripted_app()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield app.state
        server.should_exit = True
        thread.join()


@pytest.fixture
def site(scripted_server):
    """The scripted server's state, as new."""
    site = scripted_server
    site.link = SimpleNamespace(info=INFO, metrics=Metrics(), engine=SimpleNamespace(ready=True), draining=False)
    site.link.metrics.stepped(EngineStats(running=4, waiting=7, kv_blocks=300, state_blocks=100, cached_blocks=200))
    site.names = ServedNames(site.settings, "model")
    site.chats, site.models, site.pieces, site.hung_up = [], [], [], False
    return site


# Playwright keeps an event loop running in this thread, so it must not outlive a module.
@pytest.fixture(scope="module")
def tab():
    """A module's tests share one tab, since opening it takes longer than most of them do."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        tab = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        tab.on("pageerror", lambda error: tab.faults.append(error))
        tab.on("console", lambda line: "Content Security Policy" in line.text and tab.faults.append(line.text))
        tab.on("request", lambda request: tab.requests.append(request))
        tab.faults, tab.requests = [], []
        yield tab


@pytest.fixture
def locked_page(tab, site):
    tab.faults, tab.requests = [], []
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.goto(site.url)
    yield tab
    tab.evaluate("sessionStorage.clear()")
    tab.unroute_all()
    assert not tab.faults
    assert all(request.url.startswith((site.url, "data:")) for request in tab.requests)


@pytest.fixture
def page(locked_page):
    enter(locked_page, "#key", KEY)
    locked_page.wait_for_selector("#message")
    return locked_page
