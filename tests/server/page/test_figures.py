"""The live page's figures, its status and its API key, with a scripted engine."""

from dataclasses import replace

import httpx
from live_page import INFO, KEY, enter
from playwright.sync_api import expect

from pagemill.scheduler.plan import EngineStats


def test_without_the_key_there_is_a_page_but_no_data(site):
    with httpx.Client(base_url=site.url, trust_env=False) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/live").status_code == http.post("/live/markdown", content="a").status_code == 401


def test_the_page_asks_for_the_key_and_then_shows_the_engine(locked_page, site):
    page = locked_page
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


def test_rates_come_from_the_servers_clock_and_a_lost_server_shows(locked_page, site):
    page = locked_page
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


def test_each_tier_that_is_on_shows_its_bytes_and_hits(locked_page, site):
    page = locked_page
    site.link.info = replace(INFO, host_cache_bytes=2**31)
    site.link.metrics.stepped(EngineStats(host_bytes=2**20, host_hits=1280))
    enter(page, "#key", KEY)
    expect(page.locator("#host-tier")).to_have_text("Host memory: 1 MiB of 2 GiB, 1,280 prompt tokens loaded")
    expect(page.locator("#disk-tier")).to_be_hidden()


def test_the_page_is_not_live_while_the_engine_is_down(locked_page, site):
    page = locked_page
    site.link.engine.ready = False
    enter(page, "#key", KEY)
    expect(page.locator("#status:not(.live)")).to_have_text("engine down")
    expect(page.locator("#verdict")).to_contain_text("was lost")
    site.link.engine.ready = True
    expect(page.locator("#status.live")).to_have_text("live")


def test_a_refusal_of_the_key_does_not_stay_while_the_server_is_down(locked_page):
    page = locked_page
    enter(page, "#key", "wrong")
    expect(page.locator("#key-note")).to_have_text("The server refused that key.")
    page.route("**/live", lambda route: route.abort())
    enter(page, "#key", KEY)
    expect(page.locator("#key-note")).to_contain_text("The server cannot be reached.")
    page.unroute("**/live")
    expect(page.locator("#status")).to_have_text("live")
