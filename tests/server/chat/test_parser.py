import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scripted import HELLO, text_of, xml_call

from pagemill.server.chat.parsing.parser import ReplyParser
from pagemill.server.chat.parsing.scanner import Scanner, joined
from pagemill.server.chat.schemas.signatures import Tools, parameter_types
from pagemill.server.reply import Delta

STRING, NULL = {"type": "string"}, {"type": "null"}
PROPERTIES = {
    "path": STRING,
    "body": STRING,
    "count": {"type": "integer"},
    "ratio": {"type": ["number", "null"]},
    "force": {"type": "boolean"},
    "note": {"anyOf": [STRING, NULL]},
    "level": {"$ref": "#/$defs/Level"},
    "meta": {"anyOf": [{"$ref": "#/$defs/Meta"}, NULL]},
    "items": {"type": "array"},
    "loop": {"$ref": "#/properties/loop"},
}
DEFINITIONS = {"Level": {"enum": ["1", "2"]}, "Meta": {"type": "object"}}
SCHEMAS = {"put": {"properties": PROPERTIES, "$defs": DEFINITIONS}, "ping": {}}
SIGNATURES = parameter_types(SCHEMAS)
PING, PUT = xml_call("ping"), xml_call("put", path="a")
quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def pieces_of(parts, thinking="no", form="xml", complete=True, parallel=True, guided=False):
    parser = ReplyParser(thinking, form and Tools(form, SIGNATURES, parallel, guided))
    return joined([piece for part in parts for piece in parser.feed(part)] + parser.finish(complete))


def split(text, *arguments, **options):
    """Returns the reasoning, the answer and the tool calls, and checks that chunking does not change them."""
    whole = Delta(0, pieces=pieces_of([text], *arguments, **options))
    assert whole.pieces == pieces_of(text, *arguments, **options)
    return whole.text("reasoning"), whole.text(), [(name, json.loads(values)) for name, values in whole.calls()]


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "answer"),
    [
        ("open", "\nOne.\n\nTwo.\n</think>\n\n  Three.\n", "One.\n\nTwo.", "  Three.\n"),
        ("open", "Never closed", "Never closed", ""),
        ("open", "</think>a </think> b", "", "a </think> b"),
        ("resumed", "\nmore</think>\n\nYes", "\nmore", "Yes"),
        ("maybe", "<think>\nOne.\n</think>\n\nTwo.", "One.", "Two."),
        ("maybe", "\n<thin air", "", "\n<thin air"),
        ("no", "\n<think>a</think>", "", "\n<think>a</think>"),
    ],
)
@pytest.mark.parametrize("form", [None, "xml"])
def test_reasoning_is_split_from_the_answer(thinking, text, reasoning, answer, form):
    assert split(text, thinking, form) == (reasoning, answer, [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("body", "\t a\n", "\t a\n"),
        ("body", "", ""),
        ("body", "007", "007"),
        ("body", '"quoted"', '"quoted"'),
        ("body", "a\n</parameter>\nb </function> <tool_call>", "a\n</parameter>\nb </function> <tool_call>"),
        ("body", "a\n<parameter=other>\nb", "a\n<parameter=other>\nb"),
        ("body", "<p>a</p>\n</body>", "<p>a</p>\n</body>"),
        ("body", "<parameter>\na\n</parameter>", "<parameter>\na\n</parameter>"),
        ("body", "a\n</parameter>\n</parameters>", "a\n</parameter>\n</parameters>"),
        ("items", '["a\nb\tc\x1b", true]', ["a\nb\tc\x1b", True]),
        ("undeclared", '{"a": "\r\n"}', {"a": "\r\n"}),
        ("count", " 42 ", 42),
        ("count", "many", "many"),
        ("ratio", "1e-3", 0.001),
        ("ratio", "NaN", "NaN"),
        ("ratio", "1e999", "1e999"),
        ("force", "True", True),
        ("note", "None", None),
        ("note", "None of it", "None of it"),
        ("note", "12", "12"),
        ("level", "1", "1"),
        ("meta", "{'a': [True, None]}", {"a": [True, None]}),
        ("items", "[1, 2", "[1, 2"),
        ("loop", "[1]", [1]),
        ("undeclared", "5", 5),
    ],
)
def test_a_value_takes_its_type_from_the_schema(key, written, value):
    [(_, arguments)] = split(xml_call("put", **{key: written}))[2]
    assert json.dumps(arguments) == json.dumps({key: value})


@pytest.mark.parametrize("missing", ["</parameter>\n", "</function>\n", "\n</tool_call>", "<tool_call>\n"])
def test_a_missing_tag_loses_no_call(missing):
    text = (xml_call("put", path="a", count=2) + "\n" + PUT).replace(missing, "")
    assert split(text) == ("", "", [("put", {"path": "a", "count": 2}), ("put", {"path": "a"})])


def test_a_reply_that_ends_inside_a_value_is_closed_only_if_the_model_ended_it():
    text = "<tool_call>\n<function=put>\n<parameter=path>\na"
    assert split(text)[2] == [("put", {"path": "a"})]
    assert pieces_of([text], complete=False) == [("call", "put"), ("arguments", '{"path": "a')]


@pytest.mark.parametrize(
    "text",
    [
        "Write <tool_call> and then </tool_call>.",
        "A call starts with <tool_call>",
        "The tag <function=ping> names the tool.",
        "So: `<tool_call><function=ping></function></tool_call>`",
        f"So:\n```xml\n{PING}\n```\n",
        f"~~~\n```\n{PING}\n~~~",
        f"````md\n```xml\n{PING}\n```\n````",
        f"```\n``` no\n    ```\n{PING}\n`````",
        f"1. So:\n   - ```\n     {PING}\n     ```",
        f"So: `like {PING}`",
        f"So: ``a ` b {PING} ``",
        f"```{PING.replace(chr(10), '')}```",
        xml_call("...", a=1),
        "<function=absent>\n</function>",
    ],
)
def test_markup_that_is_only_mentioned_stays_text(text):
    assert split(text) == ("", text, [])
    assert split(text + "\n\n" + PING) == ("", text.rstrip(), [("ping", {})])


@pytest.mark.parametrize(
    "text", ["````\n```\n````\n", "```a``` b\n", "    ```\n", "~~a~~ ", "Run `ls`", "One ` only.\n", "`\n\nSo ", "\\` "]
)
def test_a_call_after_code_has_ended_is_a_call(text):
    assert split(text + PING) == ("", text.rstrip(), [("ping", {})])


@quick
@given(st.lists(st.sampled_from(["```", "````", "~~~", "~~~~ `", "   ```", "    ```", "```a", "``` `", "``", "a", ""])))
def test_fences_are_commonmarks(lines):
    text = "\n".join([*lines, PING])
    assert bool(split(text)[2]) == (MarkdownIt().parse(text)[-1].type != "fence")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("xml", xml_call("fs.open", path="a", line=2)),
        ("json", '<tool_call>\n{"name": "fs.open", "arguments": {"path": "a", "line": 2}}\n</tool_call>'),
        ("json", '<tool_call>\n{"arguments": {"path": "a", "line": 2}, "name": "fs.open"}\n</tool_call>'),
    ],
)
def test_a_call_to_a_tool_that_was_not_offered_is_kept_unless_a_grammar_applies(form, text):
    assert split(text, form=form) == ("", "", [("fs.open", {"path": "a", "line": 2})])
    assert split(text, form=form, guided=True) == ("", text, [])


@pytest.mark.parametrize("text", ["<function=ping>\n</function>", '{"a": "<tool_call><function=ping></function>"}'])
def test_under_a_grammar_markup_that_it_has_not_checked_is_text(text):
    assert split(text, guided=True) == ("", text, [])


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        f"Example:\n{PUT}\nThe end.",
        PUT,
        f"{PUT}\n{xml_call('put', count=1, body='b')}",
        f"```\n{PING}\n{PUT}\n```\nand\n{PUT}\n",
        "<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>",
    ],
)
def test_a_value_may_quote_whole_calls(body, guided):
    text = f"{xml_call('put', body=body, count=2)}\n{xml_call('put', body=body)}"
    assert split(text, guided=guided) == ("", "", [("put", {"body": body, "count": 2}), ("put", {"body": body})])


def test_a_value_may_quote_the_start_of_a_call():
    body = "<function=tide>\n<parameter=port>\nOban"
    text = f"{xml_call('put', body=body, count=2)}\n{PING}"
    assert split(text) == ("", "", [("put", {"body": body, "count": 2}), ("ping", {})])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("</function>", "</function>\n</function>\n</function_invocation>"),
        ("</function>", "</invoke>"),
        ("</function>\n</tool_call>", "</put>\n</tool_calls>"),
        ("</function>\n</tool_call>", "</tool_call>\n</function>"),
        ("</tool_call>", "</tool_call>\n</tool_call>\n</think>"),
        ("</parameter>", "</parameter>\n</parameter>"),
        ("</parameter>", "</param>"),
        ("a\n</parameter>", "a\n</path>"),
        ("a\n</parameter>", "a</parameter=path>"),
        ("a\n</parameter>", "a\n</function>"),
        ("a\n</parameter>", "a\n</parameter>\n</function>"),
    ],
)
def test_stray_and_wrong_closing_tags_are_ignored(right, wrong):
    text = xml_call("put", path="a", count=2).replace(right, wrong)
    assert split(f"{text}\n{text}") == ("", "", [("put", {"path": "a", "count": 2})] * 2)


@pytest.mark.parametrize("end", ["\n</think>\n\n", "</think>", "\n</function>\n</think>\n \n"])
def test_calls_that_end_reasoning_count_if_no_answer_follows(end):
    assert split(f"Go.\n\n{PUT}\n{PING}{end}", "open") == ("Go.", "", [("put", {"path": "a"}), ("ping", {})])
    assert split(f"Go.\n\n{PUT}{end}{PING}", "open")[2] == [("ping", {})]
    assert split(f"Go.\n```\n{PUT}{end}", "open")[2] == []
    for options in ({"complete": False}, {"guided": True}):
        reasoning, _, calls = split(f"Go.\n\n{PUT}{end}", "open", **options)
        assert reasoning.startswith(f"Go.\n\n{PUT}") and not calls


def test_calls_in_reasoning_count_only_at_its_very_end():
    assert split(f"Go.\n\n{PUT}\n{PING}\n", "open") == ("Go.", "", [("put", {"path": "a"}), ("ping", {})])
    assert split(f"Not {PUT} but\n{PING}", "open") == (f"Not {PUT} but", "", [("ping", {})])
    assert split(f"Say {PING}\n</think>\n\nNo.", "open") == (f"Say {PING}", "No.", [])
    assert split(f"Say {PING}", "open", complete=False) == (f"Say {PING}", "", [])


def test_text_around_calls_is_kept():
    assert split(f"One.\n\n{PING}\nTwo.") == ("", "One.\n\nTwo.", [("ping", {})])


def test_only_the_first_call_counts_unless_they_may_be_parallel():
    assert split(f"{PING}\n{PUT}", parallel=False) == ("", "", [("ping", {})])


@pytest.mark.parametrize(
    ("form", "start", "arguments"),
    [
        ("xml", "<tool_call>\n<function=put>\n<parameter=note>\nsome te", '{"note": "some te'),
        ("json", '<tool_call>\n{"name": "put", "arguments": {"note": "some te', '{"note": "some te'),
    ],
)
def test_arguments_stream_as_they_are_written(form, start, arguments):
    assert joined(ReplyParser("no", Tools(form, parameter_types(SCHEMAS))).feed(start)) == [
        ("call", "put"),
        ("arguments", arguments),
    ]


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "put", "arguments": {"path": "}\\"\\n"}}\n</tool_call>',
        '{"name": "put", "arguments": {"path": "}\\"\n"}}',
        '{"name": "put", "arguments": {"path": "}\\"\\n"\n</tool_call>',
        '{"arguments": {"path": "}\\"\n"}, "name": "put"}\n</tool_call></tool_call>',
        '{"name": "put", "arguments": {"path": "}\\"\\n"}}\n</function>\n</tool_call>',
        '{"arguments": {"path": "}\\"\\n"}, "name": "put"}\n</tool_call>',
        json.dumps({"name": "put", "arguments": json.dumps({"path": '}"\n'})}),
    ],
)
def test_the_json_form_as_models_write_it(call):
    assert split(f"Now.\n<tool_call>\n{call}", form="json") == ("", "Now.", [("put", {"path": '}"\n'})])


def test_the_json_form_keeps_a_lone_backslash():
    text = r'<tool_call>{"name": "put", "arguments": {"path": "\d\\d"}}'
    assert split(text, form="json")[2] == [("put", {"path": r"\d\d"})]


TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</function>", "</parameter>", "<function=put>"]
TAGS += ["<parameter=path>", "<parameter=count>", "<parameter=note>", "<tool_call>\n<function=put>\n<parameter=body>\n"]
TAGS += ['<tool_call>\n{"name": "put", "arguments": {', '<tool_call>{"name": "ping"}', PING, PUT]
TAGS += [
    "</path>",
    "</invoke>",
    "\n</parameter>\n",
    "<parameter>",
    "\n</think>\n\n",
    xml_call("absent", a=1),
    "~~~",
    "- ",
]
BITS = ["\n", "\n", "\n\n", " ", "\n" * 70, "a", "1", "None", "<", ">", "`", "```", '"', "\\", "{", "}", "[", "]", "é"]
soup = st.lists(st.sampled_from(TAGS + BITS), max_size=24).map("".join)


@quick
@given(
    soup,
    st.lists(st.integers(0, 300)),
    st.sampled_from(["no", "open", "resumed", "maybe"]),
    st.sampled_from(["xml", "json"]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_how_a_reply_is_cut_never_matters(text, cuts, thinking, form, complete, parallel, guided):
    options = (thinking, form, complete, parallel, guided)
    edges = [0, *sorted(cuts), None]
    whole = pieces_of([text], *options)
    assert pieces_of([text[start:end] for start, end in pairwise(edges)], *options) == whole
    assert pieces_of(text, *options) == whole
    "".join(piece for _, piece in whole).encode()
    if complete and form == "xml":
        assert all(isinstance(json.loads(values), dict) for _, values in Delta(0, pieces=whole).calls())


# A value is any text, and may hold tags unless they spell the exact end of a value.
strings = st.text() | st.lists(st.sampled_from([tag + "." for tag in TAGS[:7]] + BITS)).map("".join)
numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(st.none() | st.booleans() | numbers | strings, lambda inner: st.lists(inner, max_size=3))
arguments = st.fixed_dictionaries(
    {},
    optional={
        "path": strings,
        "body": strings,
        "count": st.integers(),
        "ratio": st.none() | numbers,
        "force": st.booleans(),
        "note": st.none() | strings.filter(lambda text: text.strip() not in ("None", "null")),
        "meta": st.none() | st.dictionaries(st.text(max_size=3), values, max_size=3),
        "items": st.lists(values, max_size=3),
    },
)


@settings(quick, max_examples=60)
@given(st.lists(arguments, min_size=1, max_size=2), st.sampled_from(["hybrid", "qwen2"]))
def test_arguments_that_the_template_renders_parse_back(calls, kind):
    template = text_of(kind).template
    listed = [{"function": {"name": "put", "arguments": each}} for each in calls]
    rendered = template.render([*HELLO, {"role": "assistant", "content": "", "tool_calls": listed}], {})
    reply = rendered[rendered.index("<tool_call>") :].removesuffix("<|im_end|>\n")
    assert json.dumps(split(reply, form=template.call_form([], {"tools": None}))) == json.dumps(
        ["", "", [["put", each] for each in calls]]
    )


def test_a_long_call_that_must_be_read_whole_is_not_searched_for_each_token(monkeypatch):
    searched, until = [], Scanner.until
    monkeypatch.setattr(Scanner, "until", lambda self, markup: searched.append(len(self.text)) or until(self, markup))
    arguments = {"body": "a>" * 1500}
    call = json.dumps({"arguments": arguments, "name": "put"})
    assert split(f"<tool_call>{call}</tool_call>", form="json") == ("", "", [("put", arguments)])
    assert sum(length > 1100 for length in searched) < 5


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("", PING, "No.</think>"),
        ("", "<tool_call><function=put><parameter=body>", "</think>No."),
        ("</think>", xml_call("put", body="<function=a><parameter=b>"), ""),
        ("</think>`", "<tool_call><function=ping>", ""),
        (f"</think>{PING}", "</a> ", ""),
    ],
)
def test_the_work_is_linear_in_the_length_of_a_reply(monkeypatch, start, repeated, end):
    read, until = [], Scanner.until

    def counted(self, markup):
        before = len(self.text)
        text, match = until(self, markup)
        read.append(match.end() if match else before)
        return text, match

    def work(count):
        read.clear()
        pieces_of(re.findall("(?s).{1,8}", start + repeated * count + end), "open")
        return sum(read)

    monkeypatch.setattr(Scanner, "until", counted)
    assert work(80) < 2.2 * work(40)


def test_a_long_value_that_looks_like_a_number_until_its_end_is_a_string():
    assert split(xml_call("put", loop="1" * 2000 + "x"))[2] == [("put", {"loop": "1" * 2000 + "x"})]


def test_fences_are_counted_across_markup_that_was_ignored():
    quoted = f"   ``` {PING} and {PING}\n{PING}\n```"
    assert split(f"{quoted}\n{PUT}") == ("", quoted, [("put", {"path": "a"})])
