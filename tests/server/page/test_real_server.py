"""The live page on a real server, with a tiny model."""

import io

import PIL.Image
import pytest
from documents import locked_pdf, pdf
from live_page import choose, enter
from playwright.sync_api import expect
from seeing import sighted
from servers import serve


@pytest.fixture(scope="module")
def server():
    flags = ["--api-key", "swordfish", "other", "--hf-token", "swordfish", "--kernels", "torch"]
    with serve(sighted(), *flags, "--override-generation-config", '{"max_new_tokens": 8}') as server:
        yield server


def test_a_request_is_counted_but_its_text_is_shown_to_no_page_and_no_other_key(server):
    assert (server.http.get("/").status_code, server.http.get("/live").status_code) == (200, 401)
    server.http.headers["authorization"] = "Bearer swordfish"
    ask = {"prompt": "swordfish " * 40, "user": "swordfish", "max_tokens": 3, "ignore_eos": True}
    usages = [server.ok("/v1/completions", **ask)["usage"] for _ in range(3)]
    live = server.http.get("/live")
    server.http.headers["authorization"] = "Bearer other"
    assert server.ok("/v1/completions", **ask)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert server.ok("/v1/completions", prompt="a", guided_choice=["swordfish"])["choices"][0]["text"] == "swordfish"
    paths = [path for path, methods in server.http.get("/openapi.json").json()["paths"].items() if "get" in methods]
    for path in [*paths, "/health", "/metrics", "/version", "/openapi.json"]:
        reply = server.http.get(path.replace("{model}", "m"))
        assert reply.status_code == 200 and "swordfish" not in reply.text
    assert "/live" in paths
    assert (live.json()["status"], live.json()["output_tokens"]) == ("live", 9)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached and live.json()["stats"]["prefilled_tokens"] == 3 * usages[0]["prompt_tokens"] - cached
    assert all(p99 >= p50 > 0 for p50, p99 in live.json()["latency"].values())


def test_the_chat_takes_what_the_server_takes_and_names_the_rest(server, tab):
    PIL.Image.new("RGB", (40, 30), "red").save(tiff := io.BytesIO(), "TIFF")
    tab.goto(server.url)
    enter(tab, "#key", "other")
    tab.wait_for_selector("#message")
    good = [("a.tiff", "image/tiff", tiff.getvalue()), ("b.pdf", "application/pdf", pdf("Hello")), ("c", "", b"text")]
    choose(tab, *good, ("d.pdf", "application/pdf", locked_pdf()), ("e.png", "image/png", bytes(range(256))))
    reasons = ["d.pdf was not attached: it is locked", "e.png was not attached: it is not a PNG"]
    expect(tab.locator("#refusals p")).to_contain_text(reasons)
    expect(tab.locator("#attachments .chip")).to_have_text(["a.tiff×", "b.pdf×", "c×"])
    with tab.expect_response("**/live/markdown") as rendered:
        enter(tab, "#message", "Read these.")
    assert rendered.value.json()["rest"] == rendered.value.request.post_data
    expect(tab.locator("#log .note")).to_contain_text("tokens · TTFT")
    expect(tab.locator("#log .name")).to_have_text(["a.tiff", "b.pdf", "c"])
    enter(tab, "#message", "word " * 20_000)
    expect(tab.get_by_role("button", name="Start a new chat")).to_be_visible()
    assert not tab.faults and "/live/markdown" not in server.log.read_text()
