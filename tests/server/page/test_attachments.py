"""Files in the live page's chat, with a scripted server."""

import base64
import io

import PIL.Image
from live_page import HTML, choose, enter
from playwright.sync_api import expect

PIL.Image.new("RGB", (40, 30), "red").save(_png := io.BytesIO(), "PNG")
PNG = ("a.png", "image/png", _png.getvalue())
PDF = ("<b>.pdf", "application/pdf", b"%PDF")
TIFF = ("c.tiff", "image/tiff", b"II*")
ZIP = ("d.zip", "application/zip", b"PK")


def transfer(page, event, name, kind, data):
    """Pastes or drops a file. `data` is its bytes, or the size of a file of zeros."""
    script = """(box, [event, name, type, data]) => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(data)], name, { type }));
        const Event = event === "paste" ? ClipboardEvent : DragEvent;
        box.dispatchEvent(new Event(event, { clipboardData: files, dataTransfer: files, bubbles: true }));
    }"""
    page.locator("#message").evaluate(script, [event, name, kind, data if isinstance(data, int) else list(data)])


def part(name, kind, data):
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def test_files_are_chosen_pasted_or_dropped_and_come_back_with_a_refused_question(page, site):
    choose(page, PNG, PNG)
    transfer(page, "paste", *PDF)
    transfer(page, "drop", *TIFF)
    expect(page.locator("#attachments .name")).to_have_text(["a.png", "a.png", "<b>.pdf", "c.tiff"])
    expect(page.locator("#attachments")).not_to_contain_text("checking")
    page.get_by_role("button", name="Remove a.png").first.click()
    enter(page, "#message", "fail")
    expect(page.locator("#log .error")).to_have_text(HTML)
    expect(page.locator("#attachments button")).to_have_count(3)
    enter(page, "#message", "look")
    expect(page.locator("#log .note")).to_contain_text("3 tokens")
    assert [page.locator(f"#log .user {each}").count() for each in (".chip", "img", "button")] == [3, 1, 0]
    expect(page.locator("#attachments")).to_be_empty()
    content = [part(*PNG), part(*PDF), part(*TIFF), {"type": "text", "text": "look"}]
    assert site.chats[-1] == [{"role": "user", "content": content}]


def test_a_file_that_cannot_be_used_is_named_at_once_with_the_reason(page, site):
    choose(page, ZIP, PDF, ("book.txt", "text/plain", b"a" * 5000))
    reasons = [
        "d.zip was not attached: it is an archive.",
        "book.txt was not attached: a message with it takes 5,000 tokens, and the context holds 4,096.",
    ]
    expect(page.locator("#refusals p")).to_have_text(reasons)
    transfer(page, "drop", "film.mp4", "video/mp4", 2**25 + 1)
    expect(page.locator("#refusals")).to_have_text("film.mp4 was not attached: it is over the limit of 32 MiB.")
    expect(page.locator("#attachments .name")).to_have_text(["<b>.pdf"])
    assert site.chats == []


def test_a_message_waits_for_the_check_of_its_file_and_stays_if_that_is_refused(page, site):
    def send_during_the_check(route):
        enter(page, "#message", "read this")
        page.keyboard.press("Enter")
        route.continue_()

    page.route("**/tokenize", send_during_the_check)
    choose(page, ZIP)
    expect(page.locator("#refusals")).to_contain_text("d.zip")
    expect(page.locator("#message")).to_have_value("read this")
    choose(page, PDF)
    expect(page.locator("#log .note")).to_contain_text("3 tokens")
    assert site.chats == [[{"role": "user", "content": [part(*PDF), {"type": "text", "text": "read this"}]}]]


def test_a_network_fault_keeps_a_file_and_a_new_chat_drops_it(page, site):
    page.route("**/tokenize", lambda route: route.abort())
    choose(page, PNG)
    expect(page.locator("#attachments")).to_contain_text("not checked")
    page.click("#clear")
    expect(page.locator("#attachments")).to_be_empty()
    enter(page, "#message", "hello")
    expect(page.locator("#log")).to_contain_text("3 tokens")
    assert site.chats == [[{"role": "user", "content": "hello"}]]
