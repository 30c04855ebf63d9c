"""Markdown in the live page's replies: the server's rendering, and what the browser shows and copies."""

import random

import pytest
from live_page import enter
from playwright.sync_api import expect

from pagemill.server.errors import ApiError
from pagemill.server.page import markdown

CODE = "if a < b:\n    print('<b>')"
REPLY = (
    f"# Title\n\nSome **bold** text.\n\n```python\n{CODE}\n```\n\n1. one\n\n2. two\n\n| a | b |\n|--:|---|\n| 1 | 2 |"
)
# The addresses are relative, so they would reach only the test's own server.
HOSTILE = [
    "<script>window.ran = 1</script>",
    '<img src="/leak" onerror="window.ran = 1">',
    '<svg onload="window.ran = 1"><iframe src="/leak">',
    '<meta http-equiv="refresh" content="0; url=/leak"><link rel="prefetch" href="/leak">',
    "<style>@import '/leak';</style>",
    "[click](javascript:window.ran=1) [click](/leak) <javascript:window.ran=1>",
    "![image](/leak) ![image](data:image/png;base64,AAAA) ![image][name]",
    "[name]: /leak",
]


def test_hostile_markdown_stays_text_and_runs_and_loads_nothing(page, site):
    fence = '```"><img/src=/leak/onerror=window.ran=1>\n</code></pre><img src="/leak">\n```'
    site.pieces += [f"{fence}\n\n| {HOSTILE[1]} |\n|:-:|\n\n&lt;img src=/leak&gt;\n\n", "\n\n".join(HOSTILE), None]
    enter(page, "#message", "stream")
    expect(page.locator(".answer p")).to_have_text(["<img src=/leak>", *HOSTILE])
    tags = page.locator(".answer *").evaluate_all("(all) => all.map((each) => each.localName)")
    assert set(tags) == {"div", "p", "pre", "code", "button", "table", "thead", "tr", "th"}
    assert page.evaluate("window.ran") is None
    assert not [request for request in page.requests if "leak" in request.url]


def test_a_reply_is_rendered_while_it_streams_and_finished_blocks_stay(page, site):
    start, end = REPLY.split("two")
    site.pieces += start
    enter(page, "#message", "stream")
    expect(page.locator(".answer li")).to_have_text(["one", ""])
    page.locator(".answer pre").evaluate("(pre) => getSelection().selectAllChildren(pre.firstChild)")
    site.pieces += [*"two", *end, None]
    expect(page.locator(".answer td")).to_have_text(["1", "2"])
    expect(page.locator(".answer :is(h1, strong, ol > li)")).to_have_text(["Title", "bold", "one", "two"])
    expect(page.locator(".answer pre code")).to_have_css("font-family", "ui-monospace, Menlo, Consolas, monospace")
    expect(page.locator(".answer td").first).to_have_attribute("align", "right")
    assert page.evaluate("getSelection().toString()").rstrip() == CODE
    sent = [request.post_data for request in page.requests if request.url.endswith("markdown")]
    assert "Title" not in sent[-1]
    enter(page, "#message", "next")
    expect(page.locator("#log .note").nth(1)).to_contain_text("3 tokens")
    assert site.chats[-1][1] == {"role": "assistant", "content": REPLY}


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_copy_takes_the_code_or_the_whole_reply(page, site, has_clipboard_api):
    page.evaluate("window.clipboard = navigator.clipboard")
    if not has_clipboard_api:
        page.evaluate("delete Navigator.prototype.clipboard")
    site.pieces += [REPLY, None]
    enter(page, "#message", "stream")
    for title, text in (("Copy this code", CODE), ("Copy this reply as Markdown", REPLY)):
        page.get_by_title(title).click()
        expect(page.get_by_title(title)).to_have_text("Copied")
        assert page.evaluate("clipboard.readText()") == text


def test_what_the_server_does_not_render_is_shown_as_plain_text(page, site):
    site.pieces.append("# Title\n\none\n\ntwo")
    enter(page, "#message", "stream")
    expect(page.locator(".answer p")).to_have_text(["one", "two"])
    site.pieces.append(long := " word" * (markdown.MAX_BYTES // 5))
    expect(page.locator(".answer .plain")).to_be_visible()
    site.pieces += [" <b>end", None]
    expect(page.locator(".answer > *")).to_have_text(["Title", f"one two{long} <b>end"])


@pytest.mark.parametrize("text", ["|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200, "- " * 10 + "deep"])
def test_text_that_would_swell_or_be_dropped_is_refused(text):
    with pytest.raises(ApiError, match="The Markdown has more than"):
        markdown.render(text)


def test_rendering_in_pieces_gives_the_same_as_rendering_at_once():
    lines = [*REPLY.split("\n"), "", "", "- a", "  b", "    c", "> d", "---", "===", "#e", "~~~", "f\u2028g\x0ch"]
    rng = random.Random(0)
    for _ in range(100):
        text = rng.choice(["\n", "\r\n"]).join(rng.choices(lines, k=12))
        final, rest = [], ""
        for character in text:
            result = markdown.render(rest + character)
            final, rest = final + result["blocks"][: result["final"]], result["rest"]
        assert final + markdown.render(rest)["blocks"] == markdown.render(text)["blocks"], text
