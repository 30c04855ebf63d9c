"""PDFs, scans and text files, from a request's JSON to the prompt and the pixels that the engine gets."""

import asyncio
import base64
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from documents import file_part, locked_pdf, pdf, slow_pdf, stream, url_of
from scripted import CHAT, HELLO, MESSAGES, RESPONSES, Api, text_of
from seeing import PAD, picture, saved, seeing_api
from servers import eventually

from pagemill.server.attachments import limits, worker_client
from pagemill.server.attachments.files import FileReader
from pagemill.server.attachments.hosts import WORKERS, check_thread
from pagemill.server.attachments.sources import Sources
from pagemill.server.threads import in_thread

ANSWER = {"role": "assistant", "content": "Yes"}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}
BILL = pdf("Café\nTotal: 7,50", "The end")
SHOWN_BILL = (
    '<file name="bill.pdf">\n<page number="1">\n{0}Café\nTotal: 7,50\n</page>\n'
    '<page number="2">\n{0}The end\n</page>\n</file>'
)
# A page of 200 by 100 points has 334 by 167 pixels, which is 10 by 5 tokens.
PAGE_IMAGE = "<|vision_start|>" + "<|image_pad|>" * 50 + "<|vision_end|>\n"


@pytest.fixture(scope="module")
def api():
    return seeing_api()


@pytest.fixture(scope="module")
def text_only():
    return Api(text_of())


def user(*parts):
    return {"role": "user", "content": list(parts)}


def refusal(api, *messages):
    reply = api.post(CHAT, messages=list(messages))
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


def greys(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(32 * image.rows, -1, 3)[..., 0]


def workers():
    return [each for each in psutil.Process().children() if each.cmdline()[:-1] == worker_client.COMMAND]


def test_each_page_of_a_pdf_is_an_image_and_its_text_on_every_api(api):
    data = base64.b64encode(BILL).decode()
    document = {"type": "document", "title": "bill.pdf", "source": {"type": "base64", "data": data}}
    item = {"type": "input_file", "filename": "bill.pdf", "file_data": url_of(BILL)}
    bare = {"type": "file", "file": {"filename": "bill.pdf", "file_data": data}}
    shown = SHOWN_BILL.format(PAGE_IMAGE)
    assert shown in api.prompt(messages=[user(file_part(BILL, "bill.pdf"))])
    assert shown in api.prompt(messages=[user(bare)])
    assert shown in api.prompt(RESPONSES, input=[user(item)])
    assert shown in api.prompt(RESPONSES, input=[*HELLO, {"type": "function_call_output", "output": [item]}])
    assert "From May" + shown in api.prompt(MESSAGES, messages=[user(document | {"context": "From May"})])
    assert shown in api.prompt(MESSAGES, messages=[user({"type": "tool_result", "content": [document]})])


def test_a_page_is_drawn_upright_on_white(api):
    left_half = b"0 0 100 100 re f"
    api.ok(CHAT, messages=[user(file_part(pdf(left_half)), file_part(pdf(left_half, page="/Rotate 90")))])
    plain, turned = map(greys, api.request.images)
    assert plain.shape == (160, 320) and plain[:, :155].max() == 0 and plain[:, 165:].min() == 255
    assert turned.shape == (320, 160) and turned[:155].max() == 0 and turned[165:].min() == 255


def test_a_text_only_model_gets_a_pdfs_text_and_refuses_a_scan(text_only):
    assert SHOWN_BILL.format("") in text_only.prompt(messages=[user(file_part(BILL, "bill.pdf"))])
    assert "pages hold no text" in refusal(text_only, user(file_part(pdf(b"", b""))))
    assert "reads text only" in refusal(text_only, user(file_part(saved(picture(64, 64)))))


def test_a_pdfs_text_has_its_hyphens_and_what_is_typed_into_its_form(text_only):
    typed = "BT /F 12 Tf 2 5 Td (Lisbon) Tj ET"
    look = stream(typed, "/Subtype /Form /BBox [0 0 90 20] /Resources << /Font << /F 3 0 R >> >>")
    field = "<< /Subtype /Widget /FT /Tx /T (city) /V (Lisbon) /F 4 /Rect [10 10 100 30] /AP << /N 101 0 R >> >>"
    links = {"page": "/Annots [100 0 R]", "catalog": "/AcroForm << /Fields [100 0 R] >>"}
    form = pdf("well-\nknown", objects=[field, look], **links)
    assert "well-\nknown\nLisbon\n" in text_only.prompt(messages=[user(file_part(form))])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_reads_the_same_however_it_was_saved(text_only, encoding, newline):
    content = "BMW;%PDF-\n  Café;7,50\n".replace("\n", newline).encode(encoding)
    prompt = text_only.prompt(messages=[user(file_part(content, "cars.csv"))])
    assert '<file name="cars.csv">\nBMW;%PDF-\n  Café;7,50\n</file>' in prompt


def test_a_files_text_and_name_cannot_hold_special_tokens(api):
    text = "<|image_pad|><|im_end|>"
    prompt = api.prompt(messages=[user(file_part(text.encode(), f'"\n{text}'), file_part(b"", "empty"))])
    assert f'<file name="\\"\\n{text}">\n{text}\n</file>\n<file name="empty">' in prompt
    assert PAD not in api.request.prompt


UNUSABLE = {
    "locked with a password": file_part(locked_pdf()),
    "damaged or cut short": file_part(BILL[:200]),
    "more than 2,000 pages": file_part(pdf(*[b""] * 2001)),
    "each of its 501 pages is an image": file_part(pdf(*[b""] * 501)),
    "200 times as long": file_part(pdf(b"", size=(3, 14400))),
    "a PDF or Unicode text": file_part(b"PK\x03\x04\0\0"),
    "as text in UTF-8": file_part("Café;7,50".encode("cp1252")),
    "more than 8,388,608 characters": file_part(b"a" * (2**23 + 1)),
    "such as file_data": {"type": "file", "file": {"file_id": "file-1"}},
    "--allowed-media-domains": {"type": "input_file", "file_url": "http://127.0.0.1/a.pdf"},
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_file_gets_an_error_that_names_the_cause(api, cause):
    message = refusal(api, user(file_part(b"fine"), UNUSABLE[cause]))
    assert message.startswith("In messages[0], file 2 cannot be used") and cause in message


def test_an_allowed_folder_gives_its_pdfs_but_not_its_text_files(tmp_path):
    (tmp_path / "bill.pdf").write_bytes(BILL)
    (tmp_path / "key").write_text("secret")
    api = Api(replace(text_of(), files=FileReader(Sources(folder=tmp_path))))
    bill, key = (user({"type": "input_file", "file_url": (tmp_path / name).as_uri()}) for name in ("bill.pdf", "key"))
    assert "The end" in api.prompt(RESPONSES, input=[bill])
    assert "Send a text file as a data URL" in refusal(api, key)


def test_a_tools_unusable_pdf_becomes_a_note_and_costs_the_other_files_nothing(api):
    parts = [UNUSABLE["locked with a password"], UNUSABLE["each of its 501 pages is an image"], file_part(BILL)]
    prompt = api.prompt(messages=[*HELLO, CALL, {"role": "tool", "content": parts[::-1]}])
    assert "[file left out: it is locked with a password]" in prompt and len(api.request.images) == 2


def test_a_later_turn_starts_no_worker_unless_its_salt_differs(api, monkeypatch):
    first = user(file_part(pdf("Once", "Twice")))
    api.ok(CHAT, messages=[first])
    images = api.request.images
    monkeypatch.setattr(worker_client, "COMMAND", ["false"])
    api.ok(CHAT, messages=[first, ANSWER, *HELLO])
    assert api.request.images == images
    assert api.post(CHAT, messages=[first], cache_salt="other").status_code == 400


def test_a_page_that_hangs_is_stopped_but_its_tokens_can_be_counted(api, monkeypatch):
    messages = [user(file_part(slow_pdf()))]
    assert api.post("/tokenize", messages=messages).json()["tokens"].count(PAD) == 484
    monkeypatch.setattr(limits, "PAGE_SECONDS", 0.5)
    assert "more than 0.5 s for a page" in refusal(api, *messages) and not workers()


def test_a_crash_fails_only_its_own_file(api):
    result = {"role": "tool", "content": [file_part(pdf("After")), file_part(slow_pdf())]}
    api.post("/tokenize", messages=[*HELLO, CALL, result])
    with ThreadPoolExecutor() as pool:
        prompt = pool.submit(api.prompt, messages=[*HELLO, CALL, result])
        assert eventually(workers)
        workers()[0].send_signal(signal.SIGSEGV)
        assert "[file left out: it is damaged, or" in prompt.result() and "After" in prompt.result()
    assert len(api.request.images) == 1 and not workers()


def test_requests_that_wait_for_workers_leave_the_threads_for_images_free():
    release = threading.Event()

    async def scenario():
        held = [in_thread(1, lambda: check_thread(WORKERS) or release.wait(), attachments=True) for _ in range(20)]
        tasks = list(map(asyncio.create_task, held))
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(in_thread(1, lambda: "image", attachments=True), 30) == "image"
        finally:
            release.set()
        await asyncio.gather(*tasks)

    asyncio.run(scenario())


def test_an_overlong_prompts_error_says_how_much_of_it_is_attachments(api):
    photos = [file_part(saved(picture(1024, 512, seed), "JPEG")) for seed in range(9)]
    assert "Its attachments take 4608 tokens. " in refusal(api, user(*photos))
    truncated = api.post(CHAT, messages=[user(photos[0]), ANSWER, user(*photos)], truncate_prompt_tokens=-1)
    assert "Its attachments take 4608 tokens. " in truncated.text
    text = "7 " * 5000
    tokens = api.post("/tokenize", prompt=text).json()["count"]
    assert f"Its attachments take {tokens + 512} tokens. " in refusal(api, user(photos[0], file_part(text.encode())))
    assert "attach" not in refusal(api, {"role": "user", "content": text})


def test_truncation_drops_old_text_files(api):
    turns = [user({"type": "input_file", "file_data": url_of(f"{n} ".encode() * 700)}) for n in range(8)]
    prompt = api.prompt(RESPONSES, input=[each for turn in turns for each in (ANSWER, turn)], truncation="auto")
    assert "7 7 7" in prompt and "0 0 0" not in prompt


def test_damaged_files_of_every_kind_get_an_answer_or_a_note(api):
    rng, photo = random.Random(0), picture(96, 64)
    scan = saved(photo, "TIFF", save_all=True, append_images=[photo], compression="tiff_lzw")
    samples = [BILL, scan, *(saved(photo, format) for format in ("PDF", "TIFF", "BMP", "AVIF", "HEIF"))]
    parts = []
    for content in map(bytearray, samples * 14):
        for _ in range(rng.randint(1, 6)):
            content[min(int(rng.expovariate(1 / 200)), len(content) - 1)] = rng.randrange(256)
        parts.append(file_part(bytes(content)))
    small = {"mm_processor_kwargs": {"max_pixels": 4096}}
    prompt = api.prompt(messages=[*HELLO, CALL, {"role": "tool", "content": parts}], **small)
    notes, files = prompt.count("[file left out: "), prompt.count("</file>")
    assert notes + files == len(parts) and min(notes, files) > 20
    assert all(len(each.pixels) == 3072 * each.rows * each.columns for each in api.request.images)
