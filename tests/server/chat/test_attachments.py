"""Which attachments get an error, which become a note, and what truncation does with a run of screenshots."""

from itertools import pairwise

import pytest
from scripted import CHAT, HELLO, MESSAGES, RESPONSES, Api, text_of
from seeing import data_url, picture, saved, seeing_api

GOOD = data_url(picture(64, 64))
AUDIO = {"type": "input_audio", "input_audio": {"data": ""}}
ANSWER = {"role": "assistant", "content": "Yes"}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "Done"}


@pytest.fixture(scope="module")
def api():
    return seeing_api()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def say(role, *parts):
    return {"role": role, "content": list(parts)}


def refusal(api, route=CHAT, **body):
    reply = api.post(route, **body)
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


UNUSABLE = {
    "no image": image("data:image/png;base64,AAAA"),
    "cut short": image(data_url(saved(picture(160, 96))[:300])),
    "forbidden": image("file:///a.png"),
    "audio": AUDIO,
    "embeddings": {"type": "image_embeds", "image_url": GOOD},
}


@pytest.mark.parametrize("part", UNUSABLE.values(), ids=UNUSABLE)
@pytest.mark.parametrize("after", [[], HELLO, [ANSWER, *HELLO], [CALL, RESULT]])
@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_an_unusable_attachment_gets_an_error_that_names_its_message(api, role, after, part):
    assert "In messages[2], " in refusal(api, messages=[*HELLO, ANSWER, say(role, part), *after])


@pytest.mark.parametrize("part", UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_attachment_from_a_tool_becomes_a_note(api, part):
    for shown in ([say("tool", part)], [RESULT, say("user", part)], [RESULT, say("user", part), ANSWER, *HELLO]):
        assert api.prompt(messages=[*HELLO, CALL, *shown]).count(" left out: ") == 1
    assert "messages[4]" in refusal(api, messages=[*HELLO, CALL, RESULT, *HELLO, say("user", part)])


def test_responses_and_messages_name_the_message_as_the_client_counts(api):
    broken = say("user", {"type": "input_image", "image_url": "data:,"})
    called = [{"type": "function_call", "name": "a"}, {"type": "function_call_output", "output": "b"}]
    assert "In input[4], image 1" in refusal(
        api, RESPONSES, instructions="Rules", input=[*HELLO, *called, ANSWER, broken, *HELLO]
    )
    assert "[image left out" in api.prompt(RESPONSES, input=[*HELLO, *called, broken])

    scan = {"type": "document", "source": {"type": "base64"}}
    turns = [*HELLO, ANSWER, say("user", scan)]
    assert "In messages[2], document 1" in refusal(api, MESSAGES, system="Rules", messages=[*turns, ANSWER, *HELLO])
    assert "In messages[2:4], " in refusal(api, MESSAGES, messages=[*turns, *HELLO])
    assert refusal(api, MESSAGES, system=[scan], messages=HELLO).startswith("system: ")
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Done"}
    assert "[document left out" in api.prompt(MESSAGES, messages=[*HELLO, ANSWER, say("user", result, scan)])


@pytest.mark.parametrize("part", [image(GOOD), AUDIO])
def test_a_text_only_model_gets_a_note_only_for_turns_that_were_answered(part):
    api, shown = Api(text_of()), say("user", part)
    assert " left out: " in api.prompt(messages=[shown, ANSWER, *HELLO])
    for messages in ([shown], [shown, *HELLO], [shown, CALL, RESULT], [say("system", part), *HELLO, ANSWER, *HELLO]):
        assert "In messages[0], " in refusal(api, messages=messages)
    assert "In messages[0], " in refusal(api, messages=[shown, ANSWER], continue_final_message=True)


@pytest.mark.parametrize("in_result", [False, True])
def test_an_image_is_not_scaled_down_if_the_client_forbids_it(api, in_result):
    def body(width, height, choice):
        source = {"type": "url", "url": data_url(picture(width, height))}
        block = {"type": "image", "source": source, "transformations": {"oversized_image": choice}}
        block = {"type": "tool_result", "content": [block]} if in_result else block
        return {"messages": [*HELLO, ANSWER, say("user", block)]}

    message = refusal(api, MESSAGES, **body(1200, 600, "error"))
    assert "1200x600" in message and "1024x512" in message
    for fields in (body(1200, 600, "downsize"), body(1024, 512, "error"), body(20, 20, "error")):
        api.ok(MESSAGES, **fields)
        assert len(api.request.images) == 1


@pytest.mark.parametrize(
    ("sizes", "most_images", "from_user"),
    [([(352, 256)], 500, False), ([(352, 256), (256, 192)], 500, True), ([(352, 256)], 16, False)],
    ids=["tool", "user", "limit"],
)
def test_a_screenshot_agent_mostly_keeps_its_prefix_in_a_full_context(sizes, most_images, from_user):
    api, items, prompts = seeing_api(most_images), [*HELLO], []
    urls = [data_url(picture(*size).point(lambda value: 0)) for size in sizes]
    for turn in range(86):
        shot = [{"type": "input_image", "image_url": urls[turn % len(urls)]}]
        if from_user:
            items += [{"role": "assistant", "content": f"Step {turn}"}, say("user", *shot)]
        else:
            items += [
                {"type": "function_call", "name": f"step{turn}"},
                {"type": "function_call_output", "output": shot},
            ]
        if turn >= 70:
            prompts.append(api.prompt(RESPONSES, input=items, truncation="auto"))
            assert len(api.request.prompt) > 2048 and 12 <= len(api.request.images) <= most_images
    kept = [later.startswith(earlier.removesuffix("<think>\n")) for earlier, later in pairwise(prompts)]
    assert sum(kept) >= 9, kept


def test_truncation_drops_a_turn_together_with_its_large_image(api):
    shot = say("user", {"type": "input_image", "image_url": data_url(picture(1024, 512).point(lambda value: 0))})
    prompt = api.prompt(RESPONSES, input=[shot, ANSWER] * 7 + [shot], truncation="auto", max_output_tokens=1)
    assert "left out" not in prompt and len(api.request.images) == 7
