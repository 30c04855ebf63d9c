"""Bodies become grammars, and the engine's grammar states accept or refuse texts."""

import contextlib
import json
import random

import pytest
from checkpoints import IM_END, VOCAB_SIZE
from grammar_states import allowed, new_manager
from scripted import CHAT, HELLO, INFO, Api, text_of, tool, xml_call

from pagemill.engine.errors import RequestError
from pagemill.server.api.chat_completions.body import ChatBody
from pagemill.server.fields.base import parse
from pagemill.server.submission import chat_submission

NIGHTS = {"type": "integer", "minimum": 1, "maximum": 9}
BOOK = tool(
    "book",
    ["cabin", "nights", "code"],
    strict=True,
    cabin={"$ref": "#/$defs/Cabin"},
    nights={"$ref": "#/$defs/Nights"},
    code={"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3},
    meal={"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    bags={"type": "array", "items": {"$ref": "#/$defs/Nights"}, "maxItems": 2},
)
BOOK["function"]["parameters"] |= {
    "$defs": {"Cabin": {"enum": ["a", "ab"]}, "Nights": NIGHTS},
    "additionalProperties": False,
}
NOTE = tool("note", ["text"], text={"type": "string"}, tags={"type": "array", "uniqueItems": True})
LEGS = {"type": "object", "properties": {"legs": NIGHTS}, "required": ["legs"], "additionalProperties": False}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": LEGS}}
ONLY_NOTE = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "note"}}]}}
HI = xml_call("note", text="hi\n<b>")


@pytest.fixture(scope="module")
def manager():
    return new_manager()


def state_of(manager, kind="hybrid", **body):
    body = parse(ChatBody, {"messages": HELLO, "reasoning_effort": "none", **body})
    [state] = manager.build(chat_submission(body, text_of(kind), INFO).requests[0])
    manager.wait([state], 60)
    return state


def options_of(manager, state):
    return sorted(allowed(manager, state) or range(VOCAB_SIZE))


def accepts(manager, body, reply):
    with contextlib.closing(state_of(manager, **body)) as state, contextlib.suppress(RequestError):
        state.advance(text_of().tokenizer.encode(reply, 999))
        return IM_END in options_of(manager, state)
    return False


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ({"response_format": SCHEMA}, ['{"legs": 8}'], ['{"legs":  8}', '{"legs": 8} ', '{"legs": 0}', "{"]),
        ({"response_format": {"type": "json_object"}}, ['{"a": [1, "<think>"]}'], ["[]", '{\n"a": 1}']),
        ({"structured_outputs": {"json": json.dumps(LEGS)}}, ['{"legs": 8}'], ["{}"]),
        ({"structured_outputs": {"regex": r"\d+/[a-z]"}}, ["12/a"], ["12/"]),
        ({"structured_outputs": {"choice": ["a", 'a "b"\n', "e\u0301é"]}}, ["a", 'a "b"\n'], ["a ", ""]),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]+'}}, ["x12"], ["x"]),
        ({"structured_outputs": {"grammar": 'start: "x" /[0-9]+/'}}, ["x12"], ["x"]),
        ({"tools": [BOOK, NOTE], "tool_choice": "required"}, [HI, f"{HI}\n{HI}"], ["Hi", xml_call("note"), ""]),
        ({"tools": [NOTE], "tool_choice": "required", "parallel_tool_calls": False}, [HI], [f"{HI}\n{HI}"]),
        ({"tools": [BOOK, NOTE], "tool_choice": {"function": {"name": "book"}}}, [], [HI]),
        ({"tools": [BOOK, NOTE]}, ["Hi", f"So:\n\n{HI}", f"{HI}\n{HI}"], [xml_call("book", cabin="c")]),
        (
            {"tools": [BOOK, NOTE], "tool_choice": ONLY_NOTE},
            ["Hi", HI],
            [xml_call("book", cabin="a", nights=1, code="A")],
        ),
        ({"tools": [NOTE], "response_format": SCHEMA}, [HI, '{"legs": 8}'], ["Hi"]),
        (
            {"response_format": SCHEMA, "reasoning_effort": "high"},
            ['Hm\n</think>\n\n{"legs": 8}'],
            ["Hm", "Hm\n</think>\n\nEight"],
        ),
    ],
)
def test_a_grammar_takes_what_was_asked_for_and_nothing_else(manager, body, good, bad):
    assert [reply for reply in good + bad if accepts(manager, body, reply)] == good


@pytest.mark.parametrize("kind", ["hybrid", "qwen2"])
@pytest.mark.parametrize("seed", range(5))
def test_any_reply_under_a_strict_tool_parses_to_valid_arguments(manager, kind, seed):
    body = {"tools": [BOOK], "tool_choice": "required", "reasoning_effort": "none"}
    state, chance, api = state_of(manager, kind, **body), random.Random(seed), Api(text_of(kind))
    tokens = api.link.script = []
    while not tokens or tokens[-1] not in api.text.end_tokens:
        tokens.append(chance.choice(options_of(manager, state)))
        state.advance(tokens[-1:])
    [choice] = api.ok(CHAT, messages=HELLO, **body)["choices"]
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
    for call in choice["message"]["tool_calls"]:
        values = json.loads(call["function"]["arguments"])
        assert values["cabin"] in ("a", "ab") and values["code"].isupper() and len(values["code"]) <= 3
        assert {values["nights"], *values.get("bags", [])} <= {*range(1, 10)}
        assert isinstance(values.get("meal"), bool | None)


def test_forced_text_keeps_its_bytes_although_the_tokenizer_would_normalise_them(manager):
    state, tokens = state_of(manager, structured_outputs={"choice": ["e\u0301 the end"]}), []
    while IM_END not in (options := options_of(manager, state)):
        tokens.append(options[0])
        state.advance(options[:1])
    assert text_of().tokenizer.decode(tokens) == "e\u0301 the end"
