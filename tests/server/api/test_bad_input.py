import functools
import json
import threading

import pytest
from scripted import CHAT, COMPLETIONS, HELLO, RESPONSES, Api, text_of, tool

from pagemill.server.text.tokenizer import Tokenizer

DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(70), {})
VALID = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "a"}, RESPONSES: {"input": "a"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.fixture(scope="module")
def api():
    return Api(text_of())


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [2, -4]]}, "prompt[1][1]"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": [640]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 64, "n": 128}, "prompt"),
        (COMPLETIONS, {"prompt": [1] * 4000, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, {"logit_bias": {"640": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias.1"),
        (COMPLETIONS, {"stop_token_ids": [640]}, "stop_token_ids"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
        (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
        (COMPLETIONS, {"suffix": "b"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"text": 1}]}]}, "messages[0].content[0].text"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs"),
        (CHAT, {"tools": [tool("a>b")]}, "tools[0].function.name"),
        (CHAT, {"tools": [tool("a", x=DEEP)]}, "tools[0].function.parameters"),
        (CHAT, {"tools": [tool("a")], "tool_choice": {"function": {"name": "b"}}}, "tool_choice"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "messages[0]"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": DEEP}}, "response_format.json_schema"),
        (RESPONSES, {"tools": [{"type": "web_search", "echoed": DEEP}]}, "tools[0]"),
        (RESPONSES, {"max_tokens": 0}, "max_tokens"),
        (CHAT, schema(DEEP), "response_format.json_schema.schema"),
        (CHAT, schema({}) | {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"structured_outputs": {}}, "structured_outputs"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [640]}, "tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_gets_a_400_that_names_it_and_never_reaches_the_engine(api, route, body, param):
    api.link.requests = []
    reply = api.post(route, **VALID.get(route, {}) | body | {"stream": True})
    assert (reply.status_code, reply.json()["error"]["param"], api.link.requests) == (400, param, [])


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_gets_a_400(api, body):
    assert api.http.post(COMPLETIONS, content=body).status_code == 400


def test_a_body_of_countless_objects_is_refused_before_it_is_parsed(api):
    assert "opening brackets" in api.post(COMPLETIONS, prompt="a", unknown=[{}] * 2**18).text
    for mark, name, count in ((":", "colons", 2**21), (",", "commas", 2**23)):
        assert name in api.post(COMPLETIONS, prompt="a", unknown=mark * count).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_however_it_was_saved(api, encoding):
    body = '{"prompt": "é\\ud83d", "stop": null, "unknown": 1}\r\n'.encode(encoding)
    assert api.http.post(COMPLETIONS, content=body, headers={"content-type": "text/plain"}).status_code == 200
    assert api.text.tokenizer.decode(api.request.prompt) == "é\ufffd"


@pytest.mark.parametrize("prompt", [[1] * 4096, "1" * 4096, "1" * 10**6], ids=len)
def test_an_overlong_prompt_is_refused_in_the_words_that_frameworks_look_for(api, prompt):
    error = api.post(COMPLETIONS, prompt=prompt).json()["error"]
    assert error["message"].startswith("This model's maximum context length is 4096")
    assert error["code"] == "context_length_exceeded"


def test_tools_are_refused_for_a_model_that_would_not_see_them():
    assert Api(text_of("llama")).post(CHAT, messages=HELLO, tools=[tool("a")]).json()["error"]["param"] == "tools"


def test_others_are_served_while_a_prompt_is_tokenised(monkeypatch):
    api, started, released = Api(text_of()), threading.Event(), threading.Event()
    monkeypatch.setattr(Tokenizer, "_encode", lambda *_: [started.set() or int(released.wait(60))])
    with api.http:  # Both requests share one event loop.
        slow = threading.Thread(target=api.ok, args=[COMPLETIONS], kwargs={"prompt": "a"})
        slow.start()
        assert started.wait(60) and api.events(COMPLETIONS, prompt=[5]) and slow.is_alive()
        released.set()
        slow.join()


def test_the_openapi_document_describes_every_body(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    for route, body in VALID.items():
        described = paths[route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert described["required"] == list(body) and "$ref" not in json.dumps(described)
