"""The live page's chat, with scripted replies."""

import re
from types import SimpleNamespace

import pytest
from live_page import HTML, choose, enter
from playwright.sync_api import expect
from servers import eventually


def test_html_in_a_chat_stays_text(page, site):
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


def test_a_reply_that_the_limit_cut_says_so(page):
    for question, start in (("long", "Cut off at the token limit · 3 tokens"), ("short", "3 tokens")):
        enter(page, "#message", question)
        expect(page.locator("#log .note").last).to_have_text(re.compile(f"^{start}"))


def test_a_double_click_sends_once_and_stops_nothing(page):
    page.fill("#message", "go on")
    page.dblclick("#send")
    expect(page.locator("#log .answer")).to_have_text(HTML)
    expect(page.locator("#send")).to_have_text("Stop")


@pytest.mark.parametrize(("question", "kept"), [("wait", []), ("think", ["think", ""])])
def test_after_a_stop_the_history_is_what_the_screen_shows(page, site, question, kept):
    enter(page, "#message", question)
    expect(page.locator("#log .reasoning")).to_have_text("<i>hm</i>" if kept else "")
    page.dblclick("#send")
    expect(page.locator("#log")).to_contain_text("Stopped")
    expect(page.locator("#message")).to_have_value("" if kept else question)
    enter(page, "#message", "next")
    expect(page.locator("#log")).to_contain_text("3 tokens")
    on_screen = page.locator("#log :is(.user, .answer)").all_text_contents()
    assert [message["content"] for message in site.chats[-1]] == on_screen[:-1] == [*kept, "next"]


def test_a_failed_send_gives_the_text_back(page):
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
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 375]


def test_on_a_laptop_the_chat_is_the_wider_half_and_no_reply_widens_the_page(page, site):
    site.pieces += [f"```\n{'code ' * 99}\n```\n\n{'word' * 99}\n\n{'|heading' * 30}\n{'|-' * 30}", None]
    enter(page, "#message", "stream")
    expect(page.locator("#log th")).to_have_count(30)
    assert page.locator("#log").bounding_box()["width"] > 640
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.documentElement, log].every((each) => each.scrollWidth === each.clientWidth)")


def test_a_full_chat_offers_a_new_one_that_keeps_the_question(page, site):
    offer = page.get_by_role("button", name="Start a new chat")
    enter(page, "#message", "overlong")
    expect(page.locator("#log .error")).to_contain_text("Shorten it.")
    expect(offer).to_have_count(0)
    for question in ("overlong", "oversized"):
        enter(page, "#message", "hello")
        expect(page.locator("#log")).to_contain_text("3 tokens")
        choose(page, ("a.txt", "text/plain", b"text"))
        enter(page, "#message", question)
        expect(page.locator("#log .error")).to_have_text("This chat has no room left for that message.")
        offer.click()
        expect(page.locator("#log")).to_be_empty()
        expect(page.locator("#message")).to_have_value(question)
        page.get_by_role("button", name="Remove a.txt").click()
    enter(page, "#message", "fill")
    expect(page.locator("#log .error")).to_contain_text("this chat is full")
    expect(offer).to_be_visible()
    assert site.chats[-1] == [{"role": "user", "content": "fill"}]


def test_network_faults_are_told_in_plain_words(page):
    enter(page, "#message", "crash")
    expect(page.locator("#log .error")).to_have_text("The connection to the server was lost before the reply ended.")
    page.route("**/completions", lambda route: route.abort())
    enter(page, "#message", "hello")
    expect(page.locator("#log .unanswered")).to_contain_text("The server cannot be reached.")
    page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    enter(page, "#message", "hello")
    expect(page.locator("#log .unanswered")).to_contain_text("a proxy in front of it, answered with HTTP 502")


def test_pasted_code_keeps_its_indent_when_it_is_sent_or_given_back(page, site):
    code = "    if a:\n        b()"
    page.route("**/completions", lambda route: route.abort(), times=1)
    enter(page, "#message", f" \n{code}\n")
    expect(page.locator("#log .error")).to_be_visible()
    assert page.input_value("#message") == code
    page.keyboard.press("Enter")
    expect(page.locator("#log")).to_contain_text("3 tokens")
    assert site.chats == [[{"role": "user", "content": code}]]


def test_the_box_keeps_the_focus_and_escape_stops_a_reply(page, site):
    page.keyboard.type("go on")
    page.click("#send")
    expect(page.locator("#log .answer")).to_have_text(HTML)
    expect(page.locator("#message")).to_be_focused()
    page.click("h1")
    page.keyboard.press("Escape")
    expect(page.locator("#log .note")).to_have_text("Stopped")
    assert eventually(lambda: site.hung_up)
    page.click("#clear")
    expect(page.locator("#message")).to_be_focused()


def test_enter_does_not_send_while_an_input_method_composes(page, site):
    page.fill("#message", "first")
    for fields in ({"isComposing": True}, {"keyCode": 229}, {"shiftKey": True}):
        page.dispatch_event("#message", "keydown", {"key": "Enter", **fields})
    enter(page, "#message", "second")
    expect(page.locator("#log")).to_contain_text("3 tokens")
    assert site.chats == [[{"role": "user", "content": "second"}]]


def test_the_log_follows_a_reply_until_the_reader_scrolls_up(page, site):
    def grow(end):
        site.pieces.append("line\n\n" * 40 + f"{end}\n\n")
        expect(page.locator("#log")).to_contain_text(end)
        page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")

    enter(page, "#message", "stream")
    grow("first")
    expect(page.get_by_text("first")).to_be_in_viewport()
    top = page.evaluate("log.scrollTop -= 10")
    grow("second")
    assert page.evaluate("log.scrollTop") == top
    page.evaluate("log.scrollTop = log.scrollHeight; new Promise(requestAnimationFrame)")
    grow("third")
    expect(page.get_by_text("third")).to_be_in_viewport()


def test_the_picker_shows_only_with_adapters_and_chooses_who_answers(page, site):
    def new_chat():
        with page.expect_response("**/v1/models"):
            page.click("#clear")
        enter(page, "#message", "hello")
        expect(page.locator("#log")).to_contain_text("3 tokens")

    new_chat()
    expect(page.locator("#adapter")).to_be_hidden()
    site.names.adapters["<b>poet"] = SimpleNamespace(weights="a folder")
    page.reload()
    expect(page.locator("#adapter option")).to_have_text(["Base model", "<b>poet"])
    page.select_option("#adapter", "<b>poet")
    site.names.adapters.clear()
    new_chat()
    expect(page.locator("#log .note")).to_contain_text("<b>poet")
    assert site.models == [None, "<b>poet"]
