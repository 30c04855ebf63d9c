"""Images from a request's JSON to the model, on each route and in `LLM`."""

from dataclasses import replace

import pytest
from documents import file_part, pdf
from seeing import BEFORE, PAD, assert_sees, data_url, picture, saved, sighted
from servers import eventually, serve

from pagemill.server import LLM
from pagemill.server.settings import Settings

CHAT = "/v1/chat/completions"
A, B = picture(160, 96, 1), picture(70, 200, 2)
BROKEN = data_url(saved(A)[:300])
ASKED = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def server():
    flags = ["--limit-mm-per-prompt", '{"image": 3, "video": 0}', "--max-model-len", 600]
    with serve(sighted(), *flags, "--mm-processor-kwargs", '{"max_pixels": 262144}') as server:
        yield server


def part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def say(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts],
    }


def assert_answers(server, messages, pictures):
    reply = server.ok(CHAT, messages=messages, return_token_ids=True, **ASKED)
    choice = reply["choices"][0]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert_sees(reply["prompt_token_ids"], pictures, choice["token_ids"], logprobs)


def prompt_of(server, *messages, **fields):
    tokens = server.ok(CHAT, messages=messages, return_token_ids=True, max_tokens=1, **fields)["prompt_token_ids"]
    return server.ok("/detokenize", tokens=tokens)["prompt"]


def test_images_over_turns_and_from_a_tool_and_after_the_engine_is_replaced(server):
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}
    messages = [say("user", "One", part(A), "<|image_pad|>", part(B)), call, say("tool", part(A))]
    assert_answers(server, messages[:1], [A, B])
    assert_answers(server, messages, [A, B, A])
    server.engine().kill()
    assert eventually(lambda: "new engine is ready" in server.log.read_text(), 200)
    assert_answers(server, messages, [A, B, A])


def test_every_route_counts_the_same_image(server):
    url = data_url(A)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    item = {"type": "input_image", "image_url": url}
    shot = {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot", "image_url": url}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
    for route, body in (
        ("/v1/messages", {"messages": [say("user", block)], "max_tokens": 1}),
        (
            "/v1/messages",
            {"messages": [say("user", "Look"), say("assistant", "Yes"), say("user", result)], "max_tokens": 1},
        ),
        ("/v1/responses", {"input": [{"role": "user", "content": [item]}], "max_output_tokens": 1}),
        ("/v1/responses", {"input": [{"role": "user", "content": "Look"}, shot], "max_output_tokens": 1}),
    ):
        before = server.metric("pagemill:encoded_images_total")
        server.ok(route, cache_salt=str(before), **body)
        assert server.metric("pagemill:encoded_images_total") == before + 1
    counted = server.ok("/tokenize", messages=[say("user", part(A))])["tokens"]
    assert counted.count(PAD) == 15
    assert server.ok("/v1/messages/count_tokens", messages=[say("user", block)], thinking={"type": "adaptive"}) == {
        "input_tokens": len(counted)
    }


def test_a_scans_pages_reach_the_model_and_a_later_turn_does_not_encode_them_again(server):
    scan = say("user", file_part(saved(A, "TIFF", save_all=True, append_images=[B.copy()])))
    assert_answers(server, [scan], [A, B])
    document = say("user", file_part(pdf("One", "Two")))
    before = server.metric("pagemill:encoded_images_total")
    prompt_of(server, document)
    prompt_of(server, document, say("assistant", "Yes"), say("user", "And?"))
    assert server.metric("pagemill:encoded_images_total") == before + 2


@pytest.mark.parametrize(
    "parts, words",
    [
        ([part(A), part(BROKEN)], "image 2 cannot be used, since its file is damaged"),
        ([part(A)] * 4, "image 4 cannot be used, since a request may have 3 images at most"),
        ([{"type": "image_url", "image_url": 5}], "no URL"),
        ([part("file:///a.png")], "--allowed-local-media-path"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "video"),
        ([{"type": "input_audio", "input_audio": {"data": ""}}], "audio"),
    ],
)
def test_what_cannot_be_used_is_refused_from_a_user_and_a_note_from_a_tool(server, parts, words):
    reply = server.post(CHAT, messages=[say("user", *parts)])
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert (
        prompt_of(server, say("user", "Look"), say("assistant", "Yes"), say("tool", *parts)).count(" left out: ") == 1
    )


def test_the_oldest_images_are_dropped(server):
    prompt = prompt_of(server, say("user", "1", part(B), "2", part(B)), say("user", part(A), part(A)))
    assert prompt.count("[image left out") == 1 and "1[image left out" in prompt and "2<|vision_start|>" in prompt
    labelled = prompt_of(server, say("user", part(A), part(B)), chat_template_kwargs={"add_vision_id": True})
    assert "<|vision_end|>Picture 2: <|vision_start|>" in labelled


def test_images_count_against_the_context_and_are_never_cut_in_two(server):
    large = [part(picture(700, 700, seed)) for seed in range(3)]
    assert prompt_of(server, say("user", large[0])).count("<|image_pad|>") == 256
    error = server.post(CHAT, messages=[say("user", *large)]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    turns = [say("user", each) for each in large]
    assert prompt_of(server, *turns, truncate_prompt_tokens=400).count("<|image_pad|>") == 256
    items = [{"role": "user", "content": [each]} for each in large]
    assert (
        server.ok("/v1/responses", input=items, truncation="auto", max_output_tokens=1)["usage"]["input_tokens"] > 256
    )


def test_a_request_may_lower_the_cap_on_an_images_tokens_and_not_raise_it(server):
    message = say("user", part(picture(700, 700)))
    prompts = [prompt_of(server, message, mm_processor_kwargs={"max_pixels": most}) for most in (2**14, 2**24)]
    assert [prompt.count("<|image_pad|>") for prompt in prompts] == [16, 256]
    assert server.post(CHAT, messages=[message], mm_processor_kwargs={"max_pixels": "many"}).status_code == 400


def test_llm_takes_pillow_images_and_allowed_files(tmp_path):
    B.save(tmp_path / "b.png")
    message = say("user", {"type": "image_pil", "image_pil": A}, part((tmp_path / "b.png").as_uri()))
    options = {"dtype": "float32", "kv_cache_memory_bytes": "32MiB"}
    with LLM(sighted(), allowed_local_media_path=tmp_path, **options) as llm:
        [result] = llm.chat([message], use_tqdm=False, **ASKED)
        assert llm._engine.info.max_pixels == 2**19
        llm._engine.info = replace(llm._engine.info, max_pixels=2**14)  # A GPU with little memory does this.
        [small] = llm.chat([say("user", part(picture(700, 700)))], use_tqdm=False, **ASKED)
        [read] = llm.chat([say("user", file_part(pdf("One", "Two")))], use_tqdm=False, **ASKED)
    assert read.prompt_token_ids.count(BEFORE) == 2
    assert small.prompt_token_ids.count(PAD) == 16
    assert_sees(result.prompt_token_ids, [A, B], result.token_ids, result.logprobs)
    with LLM(sighted(), language_model_only=True, **options) as llm, pytest.raises(ValueError, match="text only"):
        llm.chat([message])


def test_vllms_json_flags():
    size = {"size": {"shortest_edge": 1024, "longest_edge": 4096}, "fps": 2}
    options = Settings(mm_processor_kwargs=size, limit_mm_per_prompt={"image": {"count": 0}}).engine_options(".")
    assert (options.min_pixels, options.max_pixels, options.language_model_only) == (1024, 4096, True)
    assert Settings(allowed_local_media_path="").allowed_local_media_path is None
    for wrong in (
        {"mm_processor_kwargs": {"max_pixel": 4096}},
        {"mm_processor_kwargs": {"max_pixels": 4096, "min_pixels": 8192}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"allowed_media_domains": "https://example.com"},
    ):
        with pytest.raises(ValueError, match="should"):
            Settings(**wrong)
