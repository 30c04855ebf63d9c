import pytest
from scripted import HELLO, RESPONSES, Api, text_of, tool, xml_call

from pagemill.server.errors import ApiError

TIDE = tool("tide", port={"type": "string"})
FLAT = {"type": "function", **TIDE["function"]}
TOOLS = [FLAT, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
TOOLS += [{"type": "namespace", "name": "sea", "description": "", "tools": [FLAT]}]


@pytest.fixture
def api():
    return Api(text_of())


def respond(api, stream, **body):
    if not stream:
        return api.sdk.responses.create(model="m", **body)
    events = list(api.sdk.responses.create(model="m", stream=True, **body))
    response = events[-1].response
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        whole = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(deltas) == whole
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_becomes_items(api, stream, caplog):
    calls = [xml_call("tide", port="Oban"), xml_call("patch", input='+ "a"\n'), xml_call("sea.tide")]
    api.recite("Hm.\n</think>\n\nWait.\n\n" + "\n".join(calls))
    with caplog.at_level("INFO", "pagemill"):
        response = respond(api, stream, input="Hello", tools=TOOLS)
    thought, _, call, custom, nested = response.output
    assert (thought.content[0].text, response.output_text, response.status) == ("Hm.", "Wait.", "completed")
    assert (call.name, call.arguments, custom.name, custom.input) == ("tide", '{"port": "Oban"}', "patch", '+ "a"\n')
    assert (nested.namespace, nested.name) == ("sea", "tide")
    assert response.usage.output_tokens == len(api.link.script) and "web_search" in caplog.text


def test_items_sent_back_give_the_prompt_of_the_same_chat(api):
    api.recite(f"Hm.\n</think>\n\nWait.\n\n{xml_call('tide', port='Oban')}")
    body = {"instructions": "Rules", "tools": [FLAT]}
    items = api.ok(RESPONSES, input="Hello", **body)["output"]
    result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "06:12"}
    start = [{"role": "system", "content": "Rules"}, *HELLO]
    message = api.ok("/v1/chat/completions", messages=start, tools=[TIDE])["choices"][0]["message"]
    chat = api.prompt(messages=[*start, message, {"role": "tool", "content": "06:12"}], tools=[TIDE])
    assert api.prompt(RESPONSES, input=[*HELLO, *items, result], **body) == chat


@pytest.mark.parametrize("stream", [False, True])
def test_a_cap_leaves_the_response_incomplete(api, stream):
    response = respond(api, stream, input="Hello", max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_formats_and_tool_choices_become_grammars(api):
    api.ok(RESPONSES, input="Hello", text={"format": {"type": "json_schema", "name": "s", "schema": {"const": 77}}})
    assert "77" in api.request.grammar
    api.ok(RESPONSES, input="Hello", tools=TOOLS, tool_choice={"type": "custom", "name": "patch"})
    assert "patch" in api.request.grammar and "tide" not in api.request.grammar


def test_a_failure_ends_the_events(api):
    api.link.failure = ApiError(503, "Lost.")
    *_, error, failed = api.events(RESPONSES, input="Hello")
    assert (error["type"], error["message"], failed["type"]) == ("error", "Lost.", "response.failed")
