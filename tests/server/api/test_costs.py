"""The work and memory that a body can cause are limited before its request reaches the engine."""

import json
import tracemalloc
from types import SimpleNamespace

import pytest
from scripted import CHAT, COMPLETIONS, HELLO, INFO, Api, text_of

from pagemill.server.api.common import serving, sizes
from pagemill.server.api.tokenization import routes
from pagemill.server.chat.prompts.conversation import one_system_prompt
from pagemill.server.chat.schemas.signatures import parameter_types
from pagemill.server.text.tokenizer import Tokenizer

CHAIN = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(400)}
FAN = {"$defs": CHAIN, "properties": {f"p{i}": {"$ref": "#/$defs/a0"} for i in range(400)}}
TOP = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
SCORED = {"prompt": [1] * 600, "echo": True, "logprobs": 20}


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(INFO, "max_model_len", 2**18)
    return Api(text_of())


REFUSED = {
    "repeated logprobs": (COMPLETIONS, SCORED | {"n": 120}, "524,288 with n above 1"),
    "both formats count": (COMPLETIONS, SCORED | {"prompt": [1] * 60_000, "prompt_logprobs": 20}, "2,097,152"),
    "echoed text": (COMPLETIONS, {"prompt": "<|endoftext|>" * 41_000, "echo": True, "n": 128}, "67,108,864 bytes"),
    "echoed ids": (COMPLETIONS, {"prompt": [1] * 66_000, "return_token_ids": True, "n": 128}, "67,108,864 bytes"),
    "ids in each first event": (
        CHAT,
        {"messages": [{"role": "user", "content": "1" * 66_000}], "return_token_ids": True, "n": 128, "stream": True},
        "67,108,864 bytes",
    ),
    "held logprobs": (CHAT, TOP | {"n": 128, "max_completion_tokens": 2000}, "4,194,304 logprobs"),
    "held by min_tokens": (CHAT, TOP | {"n": 128, "min_tokens": 2000}, "4,194,304 logprobs"),
    "held tokens": (COMPLETIONS, {"prompt": [[1]] * 32, "n": 128, "max_tokens": 4097}, "16,777,216 tokens"),
    "copied lists": (COMPLETIONS, {"prompt": [[1]] * 4096, "stop_token_ids": [1] * 129}, "524,288"),
    "references": (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "a", "parameters": FAN}}]}, "131,072"),
    "characters": ("/tokenize", {"prompt": " " * 11_000_000}, "8,388,608 characters"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_limit(api, name):
    route, body, words = REFUSED[name]
    reply = api.post(route, **body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"] and not api.link.requests


def test_only_a_default_cap_is_lowered_and_only_if_the_reply_is_held(api):
    def cap(**body):
        assert api.post(CHAT, **TOP, **body).status_code == 200
        return api.request.max_tokens

    assert [cap(n=4), cap(n=128), cap(n=128, stream=True)] == [32768, 2**22 // 21 // 128, 32768]
    assert cap(n=128, max_tokens=1560) == 1560 and cap(n=128, max_tokens=9999, stream=True) == 9999


def test_a_harness_may_score_a_batch_of_long_prompts(api):
    reply = api.ok(COMPLETIONS, prompt=[[1] * 2048] * 8, echo=True, logprobs=10, max_tokens=1)
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [2049] * 8


def test_a_reply_of_many_choices_takes_little_more_memory_than_its_text(api):
    tracemalloc.start()
    size = len(api.post(COMPLETIONS, prompt=[1] * 200, prompt_logprobs=2, n=40).content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * size


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_echo_is_serialised_off_the_event_loop_and_a_plain_reply_on_it(api, monkeypatch, stream):
    sizes, in_thread = [], serving.in_thread
    monkeypatch.setattr(serving, "in_thread", lambda size, work: sizes.append(size) or in_thread(size, work))
    for echo in (False, True):
        assert api.post(COMPLETIONS, prompt=[1] * 10_000, echo=echo, stream=stream).status_code == 200
        assert len(sizes) == echo


def test_tokenize_and_detokenize_keep_to_their_limits(api, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_TOKENIZED", 10)
    monkeypatch.setattr(routes, "MAX_ECHOED_BYTES", 10)
    [one] = api.text.tokenizer.encode("1", 1)
    assert [api.post("/tokenize", prompt="1" * count).status_code for count in (10, 11)] == [200, 400]
    assert [api.post("/detokenize", tokens=[one] * count).status_code for count in (10, 11)] == [200, 400]


def test_a_panic_of_the_tokenizer_is_a_400(api, monkeypatch):
    def panic(*_, **__):
        raise type("PanicException", (BaseException,), {})("retry-limit-in-match over")

    monkeypatch.setattr(api.text.tokenizer, "_backend", SimpleNamespace(encode_batch_fast=panic))
    reply = api.post("/tokenize", prompt="a")
    assert reply.status_code == 400 and "retry-limit" in reply.json()["error"]["message"]


def test_a_text_of_too_many_tokens_is_never_tokenised_whole(api, monkeypatch):
    lengths = []
    monkeypatch.setattr(Tokenizer, "_encode", lambda _, text, __: lengths.append(len(text)) or [1] * len(text))
    assert api.post("/tokenize", prompt="1" * 6_000_000).status_code == 400
    assert max(lengths) == 2**17 and sum(lengths) < 1_300_000


def test_system_messages_are_joined_once():
    """Joining the messages one by one would hold two copies of the text during the last join."""
    messages = [{"role": "system", "content": f"{index:50000}"} for index in range(100)]
    tracemalloc.start()
    [merged] = one_system_prompt(messages)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert merged["content"] == "\n\n".join(each["content"] for each in messages)
    assert peak < 1.5 * len(merged["content"])


def test_brackets_count_in_json_inside_a_string_too(api):
    body = json.dumps({"prompt": "a", "structured_outputs": {"json": "SCHEMA"}})
    reply = api.http.post(COMPLETIONS, content=body.replace("SCHEMA", "[" + r"\u007b}," * 2**18 + "1]"))
    assert reply.status_code == 400 and "opening brackets" in reply.text


def test_a_reference_may_lead_through_a_list():
    steps = {"first": "0", "second": "1", "padded": "01", "beyond": "2"}
    schema = {"properties": {name: {"$ref": f"#/list/{step}"} for name, step in steps.items()}}
    found = parameter_types({"a": schema | {"list": [{"type": "null"}, {"type": "integer"}]}})["a"]
    assert [len(types) for types in found.values()] == [1, 1, 6, 6] and found["second"] == {"number"}
