"""How calls and their results go into a prompt, and in which form the model's calls are read."""

import json
import re
from dataclasses import replace

import pytest
from scripted import CHAT, HELLO, MESSAGES, RESPONSES, Api, text_of, tool, xml_call

from pagemill.server.text.template import ChatTemplate


@pytest.fixture(scope="module")
def api():
    return Api(text_of())


def tool_round(route, calls, results):
    """Each result is a call's id and a text."""
    if route == MESSAGES:
        uses = [{"type": "tool_use", "id": each, "name": "tide"} for each in calls]
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": text} for each, text in results]
        return [{"role": "assistant", "content": uses}, {"role": "user", "content": blocks}]
    if route == RESPONSES:
        outputs = [{"type": "function_call_output", "call_id": each, "output": text} for each, text in results]
        return [{"type": "function_call", "call_id": each, "name": "tide"} for each in calls] + outputs
    made = {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "tide"}} for each in calls]}
    return [made, *({"role": "tool", "tool_call_id": each, "content": text} for each, text in results)]


def results_in(api, route, history):
    prompt = api.prompt(route, **{"input" if route == RESPONSES else "messages": [*HELLO, *history]})
    return re.findall(r"<tool_response>\n(.*)\n", prompt)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("calls", "results", "seen"),
    [
        ("ABC", ["C3", "A1", "B2"], ["1", "2", "3"]),
        ("ABA", ["B2", "A1", "A3"], ["1", "2", "3"]),
        ("AB", ["X2", "Y1"], ["2", "1"]),
        ("AB", ["B2", "X1", "Y3"], ["1", "2", "3"]),
        ("ABC", ["B2"], ["[no result]", "2"]),
    ],
    ids=["shuffled", "repeated id", "unknown ids", "some unknown", "missing"],
)
def test_results_are_in_the_order_of_their_calls(api, route, calls, results, seen):
    assert results_in(api, route, tool_round(route, calls, results)) == seen


def test_each_round_is_ordered_by_its_own_calls(api):
    history = tool_round(CHAT, "AB", ["B2", "A1"]) + tool_round(CHAT, "BA", ["A4", "B3"])
    assert results_in(api, CHAT, history) == ["1", "2", "3", "4"]


def test_a_message_between_results_moves_with_its_result_and_a_later_one_stays_last(api):
    call, second, first = tool_round(CHAT, "AB", ["B2", "A1"])
    about, query = {"role": "user", "content": "About 2"}, {"role": "user", "content": "Next"}
    expected = api.prompt(messages=[*HELLO, call, first, second, about, query])
    assert api.prompt(messages=[*HELLO, call, second, about, first, query]) == expected


JSON_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
XML_CALL = xml_call("tide", port="Oban")
EITHER = "{% if as_json or 'in JSON' in messages[0].content %}" + JSON_CALL + "{% else %}" + XML_CALL + "{% endif %}"
TURNS = "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}PAST{% endif %}<|im_end|>{% endfor %}"
SWITCHED = {
    "in the instructions": "{{ tools | tojson }}" + EITHER + TURNS,
    "in past calls only": "{{ tools | tojson }}" + TURNS.replace("PAST", EITHER),
    "named, and shown in past calls": "{{ tools | tojson }} Use <tool_call>." + TURNS.replace("PAST", EITHER),
}


@pytest.mark.parametrize("source", SWITCHED.values(), ids=SWITCHED)
@pytest.mark.parametrize(
    ("defaults", "given", "system", "reply"),
    [
        ({}, {}, "", XML_CALL),
        ({}, {"as_json": True}, "", JSON_CALL),
        ({"as_json": True}, {}, "", JSON_CALL),
        ({"as_json": True}, {"as_json": False}, "", XML_CALL),
        ({}, {}, "Call in JSON.", JSON_CALL),
        ({}, {"as_json": True}, XML_CALL, JSON_CALL),
    ],
    ids=["default", "request", "operator", "request over operator", "system prompt", "quoted"],
)
def test_calls_are_read_in_the_form_that_was_rendered(source, defaults, given, system, reply):
    api = Api(replace(text_of(), template=ChatTemplate(source, {}), template_defaults=defaults))
    api.recite(reply)
    tools = [tool("tide", port={"type": "string", "description": system})]
    body = {"messages": [{"role": "system", "content": system}, *HELLO], "tools": tools, "chat_template_kwargs": given}
    for choice in ("auto", "required"):
        [call] = api.ok(CHAT, **body, tool_choice=choice)["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"port": "Oban"}
    assert ("<function=tide>" in api.request.grammar) == (reply == XML_CALL)


def test_a_cut_call_has_only_the_parameters_that_were_finished(api):
    values = {"path": "log.txt", "body": "The tide was high"}
    api.recite(xml_call("save", **values))
    tools = [{"name": "save", "input_schema": {"properties": {name: {"type": "string"} for name in values}}}]
    seen = []
    for count in range(1, len(api.link.script)):
        blocks = api.ok(MESSAGES, messages=HELLO, tools=tools, max_tokens=count)["content"]
        seen += [block["input"] for block in blocks if block["type"] == "tool_use" and block["input"] not in seen]
    assert seen == [{}, {"path": "log.txt"}, values]
