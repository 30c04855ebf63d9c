from itertools import pairwise

import pytest
from scripted import HELLO, RESPONSES, Api, looping_text, text_of, tool, xml_call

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
    for item in (each for each in response.output if hasattr(each, "content") or hasattr(each, "name")):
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
    reasoning, _, call, custom, nested = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == ("Hm.", "Wait.", "completed")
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


BUILT_IN = [{"type": "apply_patch"}, {"type": "shell"}, {"type": "local_shell"}]
BUILT_IN += [{"type": "tool_search", "execution": "client"}]


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_built_in_tools_are_offered_called_and_read_back(api, stream):
    calls = [
        xml_call("apply_patch", type="update_file", path="a.py", diff="@@\n-a\n+b"),
        xml_call("apply_patch", type="delete_file", path="b.py"),
        xml_call("shell", commands='["ls"]'),
        xml_call("local_shell", command='["ls", "-l"]'),
        xml_call("tool_search", query="tides"),
    ]
    api.recite("</think>" + "\n".join(calls))
    output = respond(api, stream, input="Hello", tools=BUILT_IN).output
    update, delete, shell, local, search = output
    assert (update.operation.diff, delete.operation.path, shell.action.commands) == ("@@\n-a\n+b", "b.py", ["ls"])
    assert (local.action.command, search.arguments, search.execution) == (["ls", "-l"], {"query": "tides"}, "client")
    assert "\n".join(calls) in api.prompt(RESPONSES, input=[*HELLO, *(item.model_dump() for item in output)])


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_fits_no_item_of_its_tool_goes_out_as_a_functions(api, stream):
    api.recite("</think>" + xml_call("apply_patch", path="a.py") + xml_call("shell", commands=f'["{"1" * 99}"]'))
    response = respond(api, stream, input="Hello", tools=BUILT_IN, max_output_tokens=len(api.link.script) - 50)
    told = [(item.type, item.name, item.status) for item in response.output]
    assert told == [("function_call", "apply_patch", "completed"), ("function_call", "shell", "incomplete")]


RAN = {"stdout": "out", "stderr": "err", "outcome": {"type": "exit", "exit_code": 2}}


@pytest.mark.parametrize(
    ("item", "seen"),
    [
        ({"type": "apply_patch_call_output", "status": "failed", "output": "No file"}, "Status: failed\nNo file"),
        ({"type": "shell_call_output", "output": [RAN]}, "Exit code: 2\nstdout:\nout\nstderr:\nerr"),
        ({"type": "shell_call_output", "output": [{"outcome": {"type": "timeout"}}]}, "Timed out."),
        ({"type": "local_shell_call_output", "output": "a.py"}, "<tool_response>\na.py"),
        ({"type": "computer_call_output", "output": {"type": "computer_screenshot"}}, "[image left out"),
        ({"type": "web_search_call", "action": {"query": "ebb"}}, "<function=web_search>\n<parameter=query>\nebb"),
        ({"type": "file_search_call", "queries": ["a"], "results": [{"text": "Ebb"}]}, '[{"text": "Ebb"}]'),
        ({"type": "mcp_call", "name": "tide", "arguments": "{}", "output": "06:12"}, "<tool_response>\n06:12"),
        ({"type": "mcp_list_tools", "tools": [{"name": "a b"}]}, "Hello"),
        ({"type": "additional_tools", "tools": [TOOLS[-1] | {"description": "All wet."}]}, "of sea: All wet."),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_what_the_model_sees_of_each_item(api, item, seen):
    assert seen in api.prompt(RESPONSES, input=[*HELLO, item])


@pytest.mark.parametrize("kind", ["tool_search_output", "additional_tools"])
def test_tools_that_come_later_can_be_called_and_leave_the_prefix_alone(kind):
    api = Api(looping_text())
    before = api.prompt(RESPONSES, input=HELLO, tools=BUILT_IN)
    search = [{"type": "tool_search_call", "arguments": {}}, {"type": kind, "tools": TOOLS[-1:]}]
    api.recite("</think>" + xml_call("sea.tide", port="7"))
    [call] = api.ok(RESPONSES, input=[*HELLO, *search], tools=BUILT_IN)["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("sea", "tide", '{"port": "7"}')
    after = api.text.tokenizer.decode(api.request.prompt)
    assert after.startswith(before) and after.count('"sea.tide"') == 1


def test_additional_tools_before_the_first_reply_join_the_list(api):
    items = [{"type": "additional_tools", "role": "developer", "tools": [FLAT]}, *HELLO]
    assert api.prompt(RESPONSES, input=items) == api.prompt(RESPONSES, input=HELLO, tools=[FLAT])


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "function", "name": "tide"}, "sea.tide"),
        ({"type": "function", "name": "tide", "namespace": "sea"}, "sea.tide"),
        (
            {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "sea"}, {"type": "web_search"}]},
            "sea.tide",
        ),
        ({"type": "apply_patch"}, "apply_patch"),
    ],
)
def test_a_tool_is_chosen_by_any_of_its_names(api, choice, allowed):
    api.ok(RESPONSES, input="Hello", tools=[TOOLS[-1], BUILT_IN[0]], tool_choice=choice)
    assert [name for name in ("sea.tide", "apply_patch") if name in api.request.grammar] == [allowed]


def test_store_is_accepted_and_the_reply_says_that_nothing_was_stored(api):
    assert api.ok(RESPONSES, input="Hello", store=True)["store"] is False


def test_truncation_drops_whole_old_rounds_keeps_the_task_and_seldom_moves_its_cut(api):
    def rounds(count):
        items = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "Done"}, *HELLO]
        for number in range(count):
            items += [{"type": "function_call", "name": "a"}, {"type": "function_call_output", "output": f"#{number}#"}]
        return {"input": items, "instructions": "Rules"}

    assert api.prompt(RESPONSES, **rounds(3), truncation="auto") == api.prompt(RESPONSES, **rounds(3))
    assert api.post(RESPONSES, **rounds(150)).json()["error"]["code"] == "context_length_exceeded"
    prompts = []
    for count in range(150, 156):
        prompts.append(prompt := api.prompt(RESPONSES, **rounds(count), truncation="auto"))
        assert 2048 < len(api.request.prompt) <= 4096 - 512 and f"#{count - 1}#" in prompt and "Old" not in prompt
        assert "Rules<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant" in prompt
    assert sum(later.startswith(earlier) for earlier, later in pairwise(prompts)) >= 4
    assert api.post(RESPONSES, input="1" * 5000, truncation="auto").json()["error"]["code"] == "context_length_exceeded"


def test_a_failure_ends_the_events(api):
    api.link.failure = ApiError(503, "Lost.")
    *_, error, failed = api.events(RESPONSES, input="Hello")
    assert (error["type"], error["message"], failed["type"]) == ("error", "Lost.", "response.failed")
