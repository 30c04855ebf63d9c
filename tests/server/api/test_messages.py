import json

import anthropic
import pytest
from scripted import CHAT, HELLO, MESSAGES, Api, looping_text, text_of, tool, xml_call

from pagemill.server.api.common import serving
from pagemill.server.errors import ApiError

TIDE = tool("tide", port={"type": "string"})
TOOLS = [{"name": "tide", "input_schema": TIDE["function"]["parameters"]}]
THINK = {"thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
both = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def api():
    return Api(text_of())


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def tool_round(content="06:12", *beside, **fields):
    reasoning, call = (
        {"type": "thinking", "thinking": "Hm."},
        {"type": "tool_use", "id": "c", "name": "tide", "input": {}},
    )
    result = {"type": "tool_result", "tool_use_id": "c", "content": content, **fields}
    return [{"role": "assistant", "content": [reasoning, call]}, user(result, *beside)]


def create(api, stream, **body):
    body = {"model": "m", "max_tokens": 999, "messages": HELLO} | body
    if not stream:
        return api.anthropic.messages.create(**body)
    with api.anthropic.messages.stream(**body) as events:
        return events.get_final_message()


def events_of(api, **body):
    blocks = api.post(MESSAGES, messages=HELLO, stream=True, **body).text.removesuffix("\n\n").split("\n\n")
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    return events


@both
@pytest.mark.parametrize("stride", [1, 999])
def test_a_reply_becomes_blocks(api, stream, stride):
    api.recite(f"Hm.\n</think>\n\nWait.\n\n{xml_call('tide', port='Oban')}\n{xml_call('tide')}", stride)
    message = create(api, stream, tools=TOOLS, **THINK)
    reasoning, answer, first, second = message.content
    assert (reasoning.thinking, answer.text, first.input, second.input) == ("Hm.", "Wait.", {"port": "Oban"}, {})
    assert reasoning.signature and first.id != second.id and message.stop_reason == "tool_use"
    usage = message.usage
    assert (usage.input_tokens + 1, usage.cache_read_input_tokens) == (len(api.request.prompt), 1)
    assert usage.output_tokens == len(api.link.script) > usage.output_tokens_details.thinking_tokens > 0


def test_events_come_in_order_and_the_first_knows_what_was_cached(api):
    api.recite("Hm.\n</think>\n\nHi", stride=99)
    events = events_of(api, **THINK)
    reasoning, answer = (["content_block_start", *["content_block_delta"] * n, "content_block_stop"] for n in (2, 1))
    assert [each["type"] for each in events] == ["message_start", *reasoning, *answer, "message_delta", "message_stop"]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] == 1


def test_a_waiting_stream_gets_pings_after_its_start(api, monkeypatch):
    monkeypatch.setattr(serving, "KEEP_ALIVE_SECONDS", 0.001)
    api.link.delay = 0.05
    types = [event["type"] for event in events_of(api)]
    assert types[:2] == ["message_start", "ping"] and types.count("message_start") == 1


@both
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, (["one, two"], "end_turn", None)),
        ({"stop_sequences": ["two", ", t", "zebra"]}, (["one"], "stop_sequence", ", t")),
        ({"stop_sequences": ["one"]}, ([], "stop_sequence", "one")),
        ({"stop_sequences": ["two, three"]}, (["one, two"], "end_turn", None)),
        ({"max_tokens": 0}, ([], "max_tokens", None)),
    ],
)
def test_the_reason_for_stopping(api, stream, body, expected):
    api.recite("one, two")
    message = create(api, stream, **body)
    assert ([block.text for block in message.content], message.stop_reason, message.stop_sequence) == expected


def test_a_call_that_is_cut_short_does_not_pass_for_a_whole_one(api):
    api.recite(xml_call("tide", port="1" * 99))
    message = create(api, False, tools=TOOLS, max_tokens=len(api.link.script) - 50)
    assert message.stop_reason == "max_tokens" and message.content[0].input == {}


def test_blocks_sent_back_give_the_prompt_of_the_same_chat_and_are_counted(api):
    api.recite(f"Hm.\n</think>\n\nWait.\n\n{xml_call('tide', port='Oban')}")
    start = [{"role": "system", "content": "Rules"}, *HELLO]
    message = api.ok(CHAT, messages=start, tools=[TIDE])["choices"][0]["message"]
    chat = api.prompt(messages=[*start, message, {"role": "tool", "content": "06:12"}], tools=[TIDE])
    body = {"system": "Rules", "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}], **THINK}
    blocks = [{"type": "redacted_thinking", "data": "x"}, *api.ok(MESSAGES, messages=HELLO, **body)["content"]]
    body["messages"] = [*HELLO, {"role": "assistant", "content": blocks}, tool_round([text("06:12")])[1]]
    assert api.prompt(MESSAGES, **body) == chat
    assert api.anthropic.messages.count_tokens(model="m", **body).input_tokens == len(api.request.prompt)


@pytest.fixture(scope="module")
def looping():
    return Api(looping_text())


@pytest.mark.parametrize(
    ("step", "role"),
    [
        (tool_round("06:12", text("Mind.")), "user"),
        ([*tool_round(), {"role": "user", "content": "Mind."}], "user"),
        ([*tool_round(), {"role": "system", "content": [text("Mind.")]}], "system"),
    ],
    ids=["beside", "after", "system"],
)
def test_each_prompt_of_an_agents_loop_extends_the_last(looping, step, role):
    before = ""
    for turn in range(3):
        billing = f"x-anthropic-billing-header: cch={turn};"
        system = f"{billing}\nRules" if turn == 1 else [text(billing), text("Rules")]
        prompt = looping.prompt(MESSAGES, system=system, messages=[*HELLO, *step * turn], tools=TOOLS, **THINK)
        assert prompt.startswith(before) and "billing" not in prompt
        assert prompt.count("Hm.") == prompt.count(f"<|im_start|>{role}\nMind.<|im_end|>") == turn
        before = prompt


def test_a_deferred_tool_is_defined_where_it_is_found_and_can_be_called(api):
    found = {"name": "moon", "description": "Its phase.", "input_schema": {}, "defer_loading": True}
    before = api.prompt(MESSAGES, messages=HELLO, tools=TOOLS, **THINK)
    api.recite("</think>" + xml_call("moon"))
    messages = [*HELLO, *tool_round([{"type": "tool_reference", "tool_name": "moon"}]) * 2]
    body = {"messages": messages, "tools": [*TOOLS, found], "tool_choice": {"type": "tool", "name": "moon"}, **THINK}
    after = api.prompt(MESSAGES, **body)
    assert after.startswith(before) and after.count("Its phase.") == 1
    assert "Its phase." in api.prompt(MESSAGES, messages=HELLO, tools=[*TOOLS, found])


@pytest.mark.parametrize("inline", [False, True])
def test_a_system_message_adds_and_removes_tools_and_leaves_the_prefix_alone(looping, inline):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    moon = {"name": "moon", "description": "Its phase.", "input_schema": TOOLS[0]["input_schema"]}
    added = change("tool_addition", definition=moon) if inline else change("tool_addition", name="moon")
    tools = TOOLS if inline else [*TOOLS, moon | {"defer_loading": True}]
    before = looping.prompt(MESSAGES, messages=HELLO, tools=TOOLS, **THINK)
    looping.recite("</think>" + xml_call("moon", port="7"))
    body = {"messages": [*HELLO, *tool_round(), added, change("tool_removal", name="tide")], "tools": tools, **THINK}
    assert looping.ok(MESSAGES, **body)["content"][-1]["input"] == {"port": "7"}
    after = looping.prompt(MESSAGES, **body)
    assert after.startswith(before) and after.count("Its phase.") == 1 and "tide is no longer available" in after


SUMMARY = [{"type": "compaction", "content": "So far."}, {"type": "fallback"}]
HOSTED = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tides"}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"title": "Ebb", "encrypted_content": "zz"}]},
]


@pytest.mark.parametrize(
    ("messages", "seen"),
    [
        ([user(text("a"), text("b")), user(text("c"))], "user\na\n\nb\n\nc<"),
        ([user({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}})], "user\nT\n\nD<"),
        ([user({"type": "document", "source": {"type": "content", "content": [text("D")]}})], "user\nD<"),
        ([user({"type": "search_result", "title": "T", "source": "S", "content": [text("D")]})], "T\n\nS\n\nD<"),
        ([*HELLO, *tool_round("No such port.", is_error=True)], "\nError: No such port.\n"),
        ([*HELLO, *tool_round([text("a"), IMAGE])], "a[image left out"),
        ([*HELLO, *tool_round([IMAGE, text("a"), text("b")])], "text only]\na\n\nb"),
        ([*HELLO, *tool_round([{"type": "document", "source": {"type": "base64"}}])], "[document left out"),
        ([user(IMAGE), {"role": "assistant", "content": "A cat."}, *HELLO], "[image left out"),
        ([{"role": "assistant", "content": SUMMARY}, *HELLO], "assistant\nSo far.<"),
        ([*HELLO, {"role": "assistant", "content": HOSTED}, *HELLO], '<tool_response>\n[{"title": "Ebb"}]'),
    ],
)
def test_what_the_model_sees_of_each_block(api, messages, seen):
    assert seen in api.prompt(MESSAGES, messages=messages)


def test_a_last_assistant_message_is_continued_unless_it_is_empty(api):
    assert api.prompt(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": "It is"}]).endswith("\n\nIt is")
    empty = {"role": "assistant", "content": []}
    assert api.prompt(MESSAGES, messages=[*HELLO, empty]) == api.prompt(MESSAGES, messages=HELLO)


def test_reasoning_is_asked_for_and_may_have_a_budget(api):
    assert api.prompt(MESSAGES, messages=HELLO, output_config={"effort": "high"}).endswith("</think>\n\n")
    assert api.prompt(MESSAGES, messages=HELLO, output_config={"effort": "high"}, **THINK).endswith("<think>\n")
    api.ok(MESSAGES, messages=HELLO, thinking={"type": "enabled", "budget_tokens": 1024})
    assert api.request.reasoning.budget == 1024
    api.ok(MESSAGES, messages=[*HELLO, {"role": "system", "output_config": {"effort": "minimal"}}], **THINK)
    assert api.request.reasoning.budget == 256


def test_formats_and_tool_choices_become_grammars(api):
    api.ok(MESSAGES, messages=HELLO, output_config={"format": {"type": "json_schema", "schema": {"const": 77}}})
    assert "77" in api.request.grammar
    tools = [*TOOLS, {"name": "moon", "input_schema": {}}]
    for choice, allowed in [({"type": "any"}, 2), ({"type": "tool", "name": "moon"}, 1), ({"type": "auto"}, 0)]:
        api.ok(MESSAGES, messages=HELLO, tools=tools, tool_choice=choice)
        assert sum(name in (api.request.grammar or "") for name in ("tide", "moon")) == allowed
    api.recite(xml_call("tide") + xml_call("moon"))
    assert len(create(api, False, tools=tools, tool_choice={"disable_parallel_tool_use": True}).content) == 1


@pytest.mark.parametrize("route", [MESSAGES, f"{MESSAGES}/count_tokens"])
@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"model": "other"}, 404, "other"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "assistant", "content": []}]}, 400, "no content"),
        ({"messages": [{"role": "user"}]}, 400, "needs content"),
        ({"messages": [user({"type": "smell"})]}, 400, "smell"),
        ({"messages": [user(IMAGE)]}, 400, "image"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "input_schema"),
        ({"tools": [{"input_schema": {}}]}, 400, "tools[0]"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers"),
        ({"stop_sequences": ["a"] * 65}, 400, "stop_sequences"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_its_cause(api, route, body, status, named):
    reply = api.post(route, **{"messages": HELLO} | body)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert reply.status_code == status and named in error.message


def test_an_overlong_prompt_can_be_counted_and_is_refused_in_the_words_that_start_a_compaction(api):
    messages = [{"role": "user", "content": "1" * 5000}]
    count = api.ok(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"]
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 4095 maximum"):
        create(api, True, messages=messages)
    assert "prompt is too long" in api.post(MESSAGES, messages=[user(text("1" * 10**6))]).text


def test_a_failure_ends_the_events(api):
    api.link.failure = ApiError(503, "Lost.")
    assert events_of(api)[-1] == {"type": "error", "error": {"type": "overloaded_error", "message": "Lost."}}
    assert api.http.get(MESSAGES).json()["type"] == "error"


def test_between_tools_is_thinking_turned_off(api):
    asked = {"messages": [*HELLO, *tool_round()], "output_config": {"effort": "high"}}
    assert api.prompt(MESSAGES, **asked, thinking={"type": "between_tools"}) == api.prompt(MESSAGES, **asked)


@pytest.mark.parametrize(("status", "lead"), [("failed", "Error: "), ("running", "Still running: "), ("completed", "")])
def test_the_model_sees_a_results_status(api, status, lead):
    assert f"\n{lead}06:12" in api.prompt(MESSAGES, messages=[*HELLO, *tool_round(status=status)])


@both
@pytest.mark.parametrize(("spare", "reason"), [(0, "max_tokens"), (1, "model_context_window_exceeded")])
def test_a_full_context_has_its_own_stop_reason(api, stream, spare, reason):
    messages = [user(text("1" * 4000))]
    room = 4096 - api.ok(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"]
    assert create(api, stream, messages=messages, max_tokens=room + spare).stop_reason == "end_turn"
    api.recite("1" * 200)
    assert create(api, stream, messages=messages, max_tokens=room + spare).stop_reason == reason
