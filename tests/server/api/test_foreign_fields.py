"""The fields of other servers are honoured or refused, and an unknown one is logged."""

import pytest
from scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Api, text_of, tool

from pagemill.server.api.anthropic.body import MessagesBody
from pagemill.server.api.chat_completions.body import ChatBody
from pagemill.server.api.responses.body import ResponsesBody
from pagemill.server.fields import foreign
from pagemill.server.fields.base import parse

BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": HELLO},
    MESSAGES: {"messages": HELLO},
}
CONVERSATIONS = (CHAT, RESPONSES, MESSAGES)
SCHEMA = {"type": "integer"}
WRAPPED = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
ON = {"enable_thinking": True}


@pytest.fixture(scope="module")
def api():
    return Api(text_of())


def submitted(api, route, fields):
    api.ok(route, **BODIES[route] | fields)
    return api.request


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"json_schema": SCHEMA}, WRAPPED),
        ({"json_schema": '{"type": "integer"}'}, WRAPPED),
        ({"json_schema": WRAPPED["response_format"]["json_schema"]}, WRAPPED),
        ({"json_schema": SCHEMA, "format": SCHEMA} | WRAPPED, WRAPPED),
        ({"format": SCHEMA}, WRAPPED),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, WRAPPED),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, WRAPPED),
        ({"regex": "a+"}, {"guided_regex": "a+"}),
        ({"regex": "a+", "guided_regex": "a+"}, {"guided_regex": "a+"}),
        ({"grammar": 'root ::= "a"'}, {"guided_grammar": 'root ::= "a"'}),
        ({"n_predict": 3, "repeat_penalty": 1.5, "repeat_last_n": -1}, {"max_tokens": 3, "repetition_penalty": 1.5}),
        ({"max_completion_tokens": 3, "max_output_tokens": 3}, {"max_tokens": 3}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"extra_body": {"top_k": 3, "seed": None, "regex": "a+"}}, {"top_k": 3, "guided_regex": "a+"}),
        ({"extra_body": {"options": {"num_predict": 3, "num_ctx": 9}}}, {"max_tokens": 3}),
    ],
    ids=lambda fields: ",".join(fields),
)
def test_a_field_with_an_equivalent_is_honoured_on_every_route(api, theirs, ours):
    for route in BODIES:
        assert submitted(api, route, theirs) == submitted(api, route, ours) != submitted(api, route, {})


def test_empty_and_neutral_values_are_absent(api):
    empty = {"grammar": "", "json_schema": {}, "images": [], "lora_path": None, "system": "", "extra_body": {}}
    neutral = {"n_predict": -1, "repeat_penalty": 1.0, "repeat_last_n": 64, "mirostat": 0, "typical_p": 1}
    for route in BODIES:
        assert submitted(api, route, empty | neutral | {"thinking": {}}) == submitted(api, route, {})


@pytest.mark.parametrize(
    ("route", "fields", "param", "ours"),
    [
        (CHAT, {"lora_path": "tuned"}, "lora_path", "model"),
        (CHAT, {"token_ids_logprob": [0]}, "token_ids_logprob", "top_logprobs"),
        (CHAT, {"extra_body": {"mirostat": 2}}, "mirostat", "temperature"),
        (CHAT, {"extra_body": {"best_of": 2}}, "best_of", "Leave it out"),
        (CHAT, {"extra_body": {"extra_body": {"top_k": 1}}}, "extra_body", "top of the body"),
        (CHAT, {"extra_body": {"stream": True}}, "extra_body.stream", "top of the body"),
        (CHAT, {"extra_body": "top_k=1"}, "extra_body", "object"),
        (CHAT, {"extra_body": {"top_k": 1}, "top_k": 2}, "extra_body", "top_k"),
        (CHAT, {"n_predict": 3, "max_tokens": 4}, "n_predict", "max_tokens"),
        (CHAT, {"n_predict": "many"}, "max_tokens", "max_tokens"),
        (CHAT, {"regex": "a", "grammar": "b"}, "grammar", "structured_outputs"),
        (CHAT, {"regex": "a"} | WRAPPED, "structured_outputs", "response_format"),
        (CHAT, {"format": "yaml"}, "structured_outputs", "structured_outputs"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n", "repetition_penalty"),
        (CHAT, {"messages": [HELLO[0] | {"images": "AAAA"}]}, "messages[0]", "list"),
        (COMPLETIONS, {"system": "Be brief."}, "system", "prompt"),
        (COMPLETIONS, {"images": ["AAAA"]}, "images", "content"),
        (COMPLETIONS, {"tools": [tool("a")]}, "tools", "conversations"),
        (RESPONSES, {"input": [HELLO[0] | {"images": ["AAAA"]}]}, "input[0].images", "content"),
        (RESPONSES, {"messages": HELLO}, "messages", "input"),
        (MESSAGES, {"messages": [HELLO[0] | {"tool_calls": [{}]}]}, None, "messages[0].tool_calls"),
        (MESSAGES, {"logprobs": True}, None, "/v1/completions"),
    ],
)
def test_a_field_without_an_equivalent_gets_a_400_that_names_our_field(api, route, fields, param, ours):
    reply = api.post(route, **BODIES[route] | fields)
    error = reply.json()["error"]
    assert reply.status_code == 400 and ours in error["message"] and param in (None, error.get("param"))


@pytest.mark.parametrize("route", CONVERSATIONS)
@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"think": False}, {"think": True}),
        ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
        ({"thinking": False}, {"thinking": True}),
        ({"reasoning": {"enabled": False}}, {"reasoning": {"enabled": True}}),
        ({"enable_thinking": False}, ON),
    ],
    ids=str,
)
def test_every_switch_for_reasoning_works_on_every_route(api, route, off, on):
    assert not api.prompt(route, **BODIES[route], **off, reasoning_effort="high").endswith("<think>\n")
    assert api.ok("/tokenize", messages=HELLO, **off)["tokens"] == api.request.prompt
    assert api.prompt(route, **BODIES[route], **on).endswith("<think>\n")


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_every_budget_for_reasoning_works_on_every_route(api, route):
    for fields in (
        {"thinking_token_budget": 256},
        {"thinking_budget": 256},
        {"thinking": {"type": "enabled", "budget_tokens": 256}},
        {"reasoning": {"max_tokens": 256}},
        {"think": "minimal"},
        {"output_config": {"effort": "minimal"}},
    ):
        assert submitted(api, route, ON | fields).reasoning.budget == 256
    assert "'Hi'" in str(api.ok(route, **BODIES[route], **ON))
    assert "'Hi'" not in str(api.ok(route, **BODIES[route], **ON, reasoning={"exclude": True}))


@pytest.mark.parametrize("route", CONVERSATIONS)
@pytest.mark.parametrize("name", ["system", "instructions"])
def test_a_top_level_system_prompt_is_the_first_message(api, route, name):
    expected = api.prompt(messages=[{"role": "system", "content": "Be brief."}, *HELLO], **ON)
    assert api.prompt(route, **BODIES[route], **ON, **{name: "Be brief."}) == expected
    assert api.ok("/tokenize", messages=HELLO, mirostat=2, **{name: "Be brief."})["tokens"] == api.request.prompt


def test_a_messages_images_precede_its_text():
    def request(**fields):
        return parse(ChatBody, {"messages": [HELLO[0] | fields]}).chat_request()

    urls = ["data:;base64,AAAA", "data:image/png;base64,BBBB", "data:;base64,CCCC"]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    expected = request(content=[*parts, {"type": "text", "text": "Hello"}]).messages
    assert request(images=["AAAA", urls[1], parts[2]]).messages == expected


@pytest.mark.parametrize("name", ["prefix", "partial"])
def test_a_last_message_may_ask_to_be_continued(api, name):
    messages = [*HELLO, {"role": "assistant", "thinking": "Hm.", "content": "Dear", name: True}]
    assert api.prompt(messages=messages).endswith("Hm.\n</think>\n\nDear")


@pytest.mark.parametrize(("kind", "route"), [(ResponsesBody, RESPONSES), (MessagesBody, MESSAGES)])
def test_the_size_of_images_can_be_set_on_every_route(kind, route):
    body = parse(kind, BODIES[route] | {"mm_processor_kwargs": {"max_pixels": 4096}})
    assert body.chat_request().pixel_bounds == {"max_pixels": 4096}


def test_an_unknown_name_is_logged_once_within_a_bound(api, caplog, monkeypatch):
    def logged():
        lines = [record.getMessage() for record in caplog.records if "unknown fields" in record.msg]
        return [name for line in lines for name in line.partition(": ")[2].split(", ")]

    monkeypatch.setattr(foreign, "_unknown_names", foreign._UnknownNames())
    for _ in range(2):
        submitted(api, CHAT, {"temprature": 1, "user": "a", "a private\nprompt": 1, "extra_body": {"top_q": 1}})
    assert logged() == ["*", "temprature", "top_q"]
    many = {f"field{index}": 1 for index in range(999)}
    submitted(api, COMPLETIONS, many)
    assert len(logged()) == 3 + foreign.MAX_LOGGED_AT_ONCE
    for _ in range(20):
        submitted(api, COMPLETIONS, many)
    assert len(logged()) == foreign.MAX_LOGGED_NAMES
