"""The fields that a client of vLLM sends."""

import numpy as np
import pytest
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE
from scripted import CHAT, COMPLETIONS, HELLO, RESPONSES, Api, text_of

from pagemill.engine.ipc.messages import Output
from pagemill.server.errors import ApiError
from pagemill.server.reply import Reply
from pagemill.server.submission import Submission

PLAIN = {"messages": HELLO, "enable_thinking": False}


@pytest.fixture
def api():
    return Api(text_of())


def allowed(request):
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(request.allowed_mask, np.uint8), bitorder="little")))


@pytest.mark.parametrize(
    ("name", "value"),
    [("json", {}), ("json", '{"type": "null"}'), ("regex", "a+"), ("choice", ["a"]), ("grammar", 'start: "a"')],
)
def test_a_guided_field_is_its_structured_output(api, name, value):
    api.ok(COMPLETIONS, prompt="a", structured_outputs={name: value})
    expected = api.request.grammar
    api.ok(COMPLETIONS, prompt="a", **{"guided_regex": None, f"guided_{name}": value})
    assert expected and api.request.grammar == expected


def test_single_tokens_share_one_mask_and_a_word_is_banned_after_a_space_too(api):
    encode = api.text.tokenizer.encode
    [digit], word = encode("7", 9), "zqx"
    api.ok(COMPLETIONS, prompt="a")
    assert (api.request.allowed_mask, api.request.bad_words) == (None, [])
    api.ok(RESPONSES, input="a", bad_words=["7", f" {word}", word])
    assert allowed(api.request) == set(range(TOKEN_COUNT)) - {digit}
    assert api.request.bad_words == [encode(text, 9) for text in (" 7", word, f" {word}")]
    api.ok(CHAT, messages=HELLO, bad_words=["7"], allowed_token_ids=[digit, 31, 32, VOCAB_SIZE - 1])
    assert allowed(api.request) == {31, 32}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex or guided_choice"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "a"}}, "guided_regex or structured_outputs"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format or guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids holds"),
        ({"allowed_token_ids": [VOCAB_SIZE - 1]}, "leaves no token"),
        ({"bad_words": [""]}, "bad_words[0]"),
        ({"bad_words": [f"{index:099}" for index in range(99)]}, "16,384 tokens"),
        ({"bad_words": ["1" * 99], "prompt": [[1]] * 4096}, "524,288"),
        ({"truncate_prompt_tokens": 0}, "keeps no token"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4096}, "beside max_tokens"),
        ({"truncate_prompt_tokens": 1, "truncation_side": "right"}, "truncation_side"),
        ({"prompt": ["a", "b", ""]}, "index 2"),
        ({"prompt": [[1], [1] * 5000]}, "index 1"),
        ({"prompt": ["a" * 200_000, "a"]}, "index 0"),
    ],
)
def test_a_refusal_names_its_cause(api, fields, words):
    reply = api.post(COMPLETIONS, **{"prompt": "a"} | fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"] and not api.link.requests


def test_a_failure_in_the_engine_names_its_prompt(api):
    api.ok(COMPLETIONS, prompt=["a", "b", "c"], n=2)
    reply = Reply(Submission(api.link.requests), api.text.tokenizer, 100, print)
    with pytest.raises(ApiError, match=r"Not finite.*index 1"):
        reply.take(Output(103, [], "error", error="Not finite.", fault="engine"))


def test_a_prompt_keeps_its_last_tokens(api):
    reply = api.ok(COMPLETIONS, prompt=["1" * 200_000 + "234", "56"], truncate_prompt_tokens=3, echo=True)
    assert [each["text"] for each in reply["choices"]] == ["234Hi", "56Hi"] and reply["usage"]["prompt_tokens"] == 5
    api.ok(COMPLETIONS, prompt=[1] * 5000, truncate_prompt_tokens=-1, max_tokens=96)
    assert (len(api.request.prompt), api.request.max_tokens) == (4000, 96)


def test_a_truncated_conversation_keeps_its_hints_on_their_tokens(api):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    api.ok(CHAT, messages=messages)
    whole, cut = api.request, api.request.hints[0] + 1
    api.ok(CHAT, messages=messages, truncate_prompt_tokens=len(whole.prompt) - cut)
    assert (api.request.prompt, api.request.hints) == (whole.prompt[cut:], [whole.hints[1] - cut])
    api.ok(CHAT, messages=[{"role": "user", "content": "1" * 5000}], truncate_prompt_tokens=-1)
    assert (len(api.request.prompt), api.request.max_tokens) == (4095, 1)


def test_reasoning_can_be_left_out(api):
    api.recite("Hmm.\n</think>\n\nHi")
    reply = api.ok(CHAT, messages=HELLO, include_reasoning=False)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert reply["choices"][0]["message"]["content"] == "Hi"
    streamed = api.events(CHAT, messages=HELLO, include_reasoning=False)
    assert "Hmm" not in str(reply) and not any("reasoning" in event["choices"][0]["delta"] for event in streamed)
    assert [item["type"] for item in api.ok(RESPONSES, input="a", include_reasoning=False)["output"]] == ["message"]


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": False}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"effort": "none"}, "reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none", "enable_thinking": True}, True),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_the_switches_for_thinking_and_their_order(api, fields, thinks):
    assert api.prompt(messages=HELLO, **fields).endswith("<think>\n") == thinks
    assert api.ok("/tokenize", messages=HELLO, **fields)["tokens"] == api.request.prompt


@pytest.mark.parametrize(("route", "body"), [(CHAT, PLAIN), (COMPLETIONS, {"prompt": "a"})])
def test_a_stop_reason_is_the_clients_string_or_token(api, route, body):
    api.recite("12345", stride=2)
    four = api.link.script[3]
    for fields, reason in [
        ({"stop": ["9", "23"]}, "23"),
        ({"stop_token_ids": [four]}, four),
        ({"stop_token_ids": [IM_END]}, None),
        ({"max_tokens": 2}, None),
    ]:
        assert api.ok(route, **body, **fields)["choices"][0]["stop_reason"] == reason
        assert api.events(route, **body, **fields)[-1]["choices"][0]["stop_reason"] == reason


def test_tokens_are_named_by_their_ids(api):
    fields, first = {"return_tokens_as_token_ids": True}, f"token_id:{api.link.script[0]}"
    logprobs = api.ok(COMPLETIONS, prompt="a", logprobs=1, **fields)["choices"][0]["logprobs"]
    assert logprobs["tokens"][0] == first and list(logprobs["top_logprobs"][0]) == ["token_id:70", first]
    entry = api.ok(CHAT, **PLAIN, logprobs=True, top_logprobs=1, **fields)["choices"][0]["logprobs"]["content"][0]
    assert (entry["token"], entry["top_logprobs"][0]["token"]) == (first, "token_id:70")


def test_chat_scores_its_prompt_as_completions_do(api):
    whole = api.ok(CHAT, **PLAIN, prompt_logprobs=1, n=2)["prompt_logprobs"]
    assert api.events(CHAT, **PLAIN, prompt_logprobs=1, n=2)[0]["prompt_logprobs"] == whole
    assert api.ok(COMPLETIONS, prompt=api.request.prompt, prompt_logprobs=1)["choices"][0]["prompt_logprobs"] == whole
    long = [{"role": "user", "content": "1" * 200}]
    assert "524,288" in api.post(CHAT, messages=long, prompt_logprobs=20, n=128, stream=True).text
