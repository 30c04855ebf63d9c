"""Fuzzes the routes and the parsers with generated bodies and replies. Each gets an answer or a clear refusal.

The suite runs a few, always the same. For a long run with new ones, under a cap on memory and time:

    (ulimit -v 16000000; FUZZ_EXAMPLES=3000 timeout 900 pytest tests/server/test_fuzz.py)
"""

import functools
import json
import os
import random

import pytest
from checkpoints import VOCAB_SIZE, checkpoint
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Api, text_of, xml_call
from servers import serve

from pagemill.server.chat.parsing.parser import ReplyParser
from pagemill.server.chat.schemas.signatures import Tools, parameter_types
from pagemill.server.cluster.affinity import conversation_key
from pagemill.server.text.stops import StopStrings

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=EXAMPLES or 25,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)

VALID = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HELLO},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [1]},
}
MARKUP = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=a>", "</function>", "<parameter=a>"),
    *("<parameter=b>", "</parameter>", '{"name": "a", "arguments": ', '{"arguments": ', '"name": "a"', "```", "`"),
    *("<tool_call>\n<function=a>\n<parameter=a>\n", "\n</parameter>\n", "<tool_response>", "</tool_response>"),
    *("1e999", "NaN", "None", "true", "'\\ud800'", '"\\ud83d"', "9" * 5000, "[" * 2000, "{1: 2}", "(1,)", "1j", "{1}"),
    *'{}[]",:\\\n -1aé\0',
]
WORDS = [
    *("", "a", "b", "m", "text", "function", "custom", "namespace", "message", "reasoning", "refusal", "thinking"),
    *("function_call", "function_call_output", "custom_tool_call", "input_image", "messages", "tools", "range"),
    *("tool_use", "tool_result", "tool_reference", "document", "shell", "shell_call", "tool_search_output"),
    *("\ud800", "<|im_end|>", "<|im_end|", '{"a": [1]}', "[1]", "null", "(", "a*", "a{9999}", "\\", "/", "^$", "\x7f"),
    *('start: "a"', "start: start", 'root ::= "a"+', "start: %json {}", "start: <[99999]>", "start: @a", "%import a"),
]
texts = st.sampled_from(WORDS) | st.lists(st.sampled_from(MARKUP), max_size=4).map("".join) | st.text(max_size=5)
edges = st.sampled_from([-1, VOCAB_SIZE, 4096, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, 1e-320, 1e308])
names = st.sampled_from("ab")
junk = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | edges | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def rarely(odd, usual):
    return st.integers(0, 19).flatmap(lambda roll: odd if roll == 19 else usual)


def some_of(fields, required=()):
    """Draws only a few fields, since otherwise nearly every object would have one that is refused."""
    chosen = st.lists(st.sampled_from(sorted(fields)), max_size=4)
    return chosen.flatmap(lambda more: st.fixed_dictionaries({name: fields[name] for name in [*required, *more]}))


def keywords(inner):
    types = st.sampled_from(["string", "integer", "number", "boolean", "null", "object", "array"])
    references = ["#", "#/$defs/a", "#/properties/a", "#/anyOf/0", "#/anyOf/9", "#/type/0", "#/~", "absent.json"]
    fields = {
        "type": types | st.lists(types, max_size=3),
        "$ref": st.sampled_from(references),
        "required": st.lists(names, max_size=2),
        "enum": st.lists(junk, max_size=3),
        **dict.fromkeys(("properties", "$defs"), st.dictionaries(names, inner, min_size=1)),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), st.lists(inner, max_size=2)),
        **dict.fromkeys(("items", "additionalProperties"), inner),
        **dict.fromkeys(("minLength", "maxLength", "minimum", "multipleOf", "minItems"), st.integers(0, 3) | edges),
        **dict.fromkeys(("pattern", "format", "$id"), texts),
        **dict.fromkeys(("const", "nullable", "x-guidance"), junk),
    }
    return some_of({name: rarely(junk, values) for name, values in fields.items()})


schemas = st.recursive(keywords(st.just({})), keywords, max_leaves=4)
tool_schemas = st.builds(lambda rest, a: rest | {"properties": {"a": a}}, schemas, schemas)


def values_of(described):
    """Draws values for a field, most of which its OpenAPI schema allows."""
    kind = described.get("type")
    if "anyOf" in described:
        usual = st.one_of([values_of(each) for each in described["anyOf"] if each.get("type") != "null"])
    elif "enum" in described or "const" in described:
        usual = st.sampled_from(described.get("enum") or [described["const"]])
    elif fields := described.get("properties"):
        usual = some_of({name: values_of(each) for name, each in fields.items()}, described.get("required", ()))
    elif kind == "object":
        biases = isinstance(described.get("additionalProperties"), dict)
        usual = st.dictionaries(st.integers(0, 3) | edges, st.integers(0, 3)) if biases else schemas | tool_schemas
    elif kind == "array":
        usual = st.lists(values_of(described["items"]), min_size=described.get("minItems", 0), max_size=3)
    elif kind in ("integer", "number"):
        usual = rarely(edges, st.integers(1, 2)) | st.just(0)
    else:
        usual = {"boolean": st.booleans(), "string": names if "pattern" in described else texts}.get(kind, junk)
    return rarely(junk, usual)


@pytest.fixture(scope="module")
def api():
    api = Api(text_of())
    paths = api.http.get("/openapi.json").json()["paths"]
    api.bodies = {}
    for route in VALID:
        fields = paths[route]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        api.bodies[route] = some_of({name: values_of(each) for name, each in fields.items()})
    with api.http:
        yield api


@pytest.fixture(scope="module")
def server():
    """Serves a real engine, since only that compiles grammars. Its short context keeps replies short."""
    cap = json.dumps({"max_new_tokens": 6})
    with serve(checkpoint("hybrid"), "--max-model-len", 1536, "--override-generation-config", cap) as server:
        yield server
        assert server.metric("pagemill:engine_restarts_total") == 0 and "Traceback" not in server.log.read_text()


def assert_answered(api, route, content):
    reply = api.http.post(route, content=content)
    assert conversation_key(content)
    if reply.status_code != 200:
        assert reply.status_code in (400, 404) and reply.json()["error"]["message"]
    elif "event-stream" in reply.headers["content-type"]:
        *events, done = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
        assert done == ('{"type":"message_stop"}' if route == MESSAGES else "[DONE]")
        assert all(map(json.loads, events)) and '"type":"server_error"' not in reply.text
    else:
        assert reply.json()


replies = st.lists(st.sampled_from([each for each in MARKUP if len(each) < 100]), max_size=12).map("".join)


@pytest.mark.parametrize("route", VALID)
@fuzz
@given(data=st.data(), stream=st.booleans(), reply=replies)
def test_any_fields(api, route, data, stream, reply):
    api.recite(reply, stride=3)
    assert_answered(api, route, json.dumps(VALID[route] | {"stream": stream} | data.draw(api.bodies[route])).encode())


SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 9, "pattern": "a"}}, "required": ["a"]}
FUNCTION = {"name": "a", "description": "b", "parameters": SCHEMA, "strict": True}
PARTS = [{"type": "text", "text": "a"}]
SAMPLING = {"temperature": 1, "top_k": 1, "top_p": 1, "seed": 1, "min_tokens": 1, "stop": ["b"], "priority": 1}
SAMPLING |= {"logit_bias": {"1": 1}, "stop_token_ids": [1], "cache_salt": "a", "stream_options": {}, "max_tokens": 99}
CONVERSATION = {
    "messages": [
        {"role": "system", "content": PARTS, "name": "a"},
        {"role": "assistant", "reasoning": "a", "tool_calls": [{"function": {"name": "a", "arguments": {"a": 1}}}]},
        {"role": "tool", "tool_call_id": "a", "content": "a"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": False},
}
ITEMS = [
    {"role": "user", "content": PARTS},
    {"type": "reasoning", "summary": PARTS},
    {"type": "function_call", "name": "a", "namespace": "b", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": PARTS},
    {"type": "shell_call", "action": {"commands": ["a"]}},
    {"type": "shell_call_output", "output": [{"stdout": "a", "outcome": {"exit_code": 1}}]},
    {"type": "tool_search_output", "tools": [{"type": "function", "name": "c"}]},
    {"type": "mcp_call", "name": "a", "error": "a"},
]
RESULT = [{"type": "tool_reference", "tool_name": "a"}, {"type": "document", "source": {"type": "text", "data": "a"}}]
TURNS = [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "input": {"a": 1}}]},
    {"role": "assistant", "content": [{"type": "web_search_tool_result", "content": [{"title": "a"}]}]},
    {"role": "user", "content": [{"type": "tool_result", "content": RESULT, "is_error": True}, *PARTS]},
    {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "c"}}}]},
]
FULL = {
    CHAT: SAMPLING | CONVERSATION | {"tool_choice": {"function": {"name": "a"}}, "thinking_token_budget": 9},
    COMPLETIONS: SAMPLING
    | {"prompt": ["a", [1, 2]], "n": 2, "echo": True, "logprobs": 1, "prompt_logprobs": 1}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    RESPONSES: {
        "input": ITEMS,
        "instructions": "a",
        "max_output_tokens": 99,
        "tools": [
            {"type": "custom", "name": "a", "format": {"definition": "a"}},
            {"type": "namespace", "name": "b", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "web_search"},
            {"type": "shell", "environment": {"type": "local", "skills": [{"name": "a"}]}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "a"}]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
        "reasoning": {"effort": "none"},
        "metadata": {},
        "truncation": "auto",
    },
    MESSAGES: {
        "messages": TURNS,
        "system": PARTS,
        "max_tokens": 99,
        "stop_sequences": ["b"],
        "tools": [{"name": "a", "input_schema": SCHEMA, "input_examples": [{}], "defer_loading": True}],
        "tool_choice": {"type": "tool", "name": "a"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "output_config": {"effort": "high", "format": {"schema": {}}},
    },
    "/tokenize": CONVERSATION | {"return_token_strs": True},
    "/detokenize": {"tokens": [1]},
}
ODD = [None, True, 0, -1, 2**64, 10**400, 1e308, "", "\ud800", "\0", "a" * 5000, [], [None], [[]], {}, {"": {}}]
ODD += [functools.reduce(lambda inner, _: {"a": inner}, range(depth), {}) for depth in (60, 300, 600)]


def variants(value):
    """Replaces one value anywhere in the body with an odd one, or adds an odd one under an unknown key."""
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {"unknown": odd} for odd in ODD)
        yield from (value | {key: each} for key in value for each in variants(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], each, *value[at + 1 :]] for at in range(len(value)) for each in variants(value[at]))


@pytest.mark.parametrize("route", FULL)
def test_any_one_odd_value_in_a_full_body(api, route):
    api.recite(xml_call("a", a="b"), stride=9)
    api.ok(route, **FULL[route])
    bodies = [body for body in variants(FULL[route]) if isinstance(body, dict)]
    for index, body in enumerate(bodies if EXAMPLES else random.Random(0).choices(bodies, k=40)):
        assert_answered(api, route, json.dumps(body | {"stream": index % 2 == 1}).encode())


@fuzz
@given(schema=tool_schemas, strict=st.booleans(), required=st.booleans(), flat=st.booleans(), reply=replies)
def test_any_tool_and_any_call_of_it(api, schema, strict, required, flat, reply):
    api.recite("</think><tool_call>\n<function=a>\n<parameter=a>\n" + reply, stride=3)
    function = {"name": "a", "parameters": schema, "strict": strict}
    route, tool = (RESPONSES, function) if flat else (CHAT, {"function": function})
    body = {"tools": [tool | {"type": "function"}], "tool_choice": "required" if required else "auto"}
    assert_answered(api, route, json.dumps(VALID[route] | body).encode())


@fuzz
@given(route=st.sampled_from([CHAT, COMPLETIONS]), data=st.data())
def test_any_fields_on_a_real_engine(api, server, route, data):
    body = VALID[route] | data.draw(api.bodies[route]) | {"max_tokens": 4, "max_completion_tokens": 4}
    assert_answered(server, route, json.dumps(body).encode())


@fuzz
@given(schema=tool_schemas, strict=st.booleans())
def test_any_enforced_tool(server, schema, strict):
    tools = [{"function": {"name": "a", "parameters": schema, "strict": strict}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": "required", "reasoning_effort": "none"}
    assert_answered(server, CHAT, json.dumps(body).encode())


@fuzz
@given(kind=st.sampled_from(["regex", "grammar", "choice", "json"]), parts=st.lists(texts, max_size=3), schema=schemas)
def test_any_grammar(server, kind, parts, schema):
    given = {"choice": parts, "json": schema}.get(kind, "".join(parts))
    assert_answered(server, COMPLETIONS, json.dumps({"prompt": "a", "structured_outputs": {kind: given}}).encode())


@fuzz
@given(
    route=st.sampled_from(sorted(VALID)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    edits=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 3), st.binary(max_size=4)), max_size=3),
)
def test_any_damage_to_a_body(api, route, encoding, edits):
    content = bytearray(json.dumps(VALID[route]).encode(encoding))
    for at, removed, added in edits:
        content[at : at + removed] = added
    assert_answered(api, route, bytes(content))


@pytest.mark.parametrize("form", ["xml", "json"])
@fuzz
@given(
    schema=tool_schemas,
    thinking=st.sampled_from(["no", "open", "maybe"]),
    opened=st.booleans(),
    parts=st.lists(st.sampled_from(MARKUP), max_size=20),
    complete=st.booleans(),
)
def test_any_reply_is_read_as_text_that_can_be_sent(form, schema, thinking, opened, parts, complete):
    parser = ReplyParser(thinking, Tools(form, parameter_types({"a": schema})))
    opening = "<tool_call>\n" + ("<function=a>\n<parameter=a>\n" if form == "xml" else '{"name": "a", "arguments": ')
    pieces = [piece for part in [opening * opened, *parts] for piece in parser.feed(part)] + parser.finish(complete)
    assert all(text.encode() for _, text in pieces)
    assert [text for kind, text in pieces if kind == "call"] == ["a"] * parser.answer.calls


@fuzz
@given(stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1), parts=st.lists(st.text("abc", max_size=3)))
def test_any_stop_strings_cut_a_text_in_pieces_as_they_cut_it_whole(stops, parts):
    cut, whole = StopStrings(stops), StopStrings(stops)
    assert "".join(map(cut.push, parts)) + cut.flush() == whole.push("".join(parts)) + whole.flush()
