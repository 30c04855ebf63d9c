"""A grammar accepts what its schema allows. jsonschema is the oracle, and grammars are walked a byte at a time."""

import json
import os
import random
import re
from decimal import Decimal
from enum import Enum
from itertools import permutations
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer, TokenizerWrapper
from pydantic import BaseModel, Field, SecretStr

from pagemill.engine.structured_output.grammars.worker import compile_grammar
from pagemill.server.chat.parsing.parser import ReplyParser
from pagemill.server.chat.parsing.scanner import joined
from pagemill.server.chat.request import ChatRequest, Function
from pagemill.server.chat.schemas.grammar import answer_grammar, calls_grammar, serialised
from pagemill.server.chat.schemas.signatures import Tools, parameter_types
from pagemill.server.errors import ApiError
from pagemill.server.fields.sampling import Generation
from pagemill.server.reply import Delta

FORMS = ["xml", "json"]
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
# These texts help a random walk to end its values, and to write text that the parser could misread.
WORDS = ["\n</parameter>\n", "</function>", ">\n", '"', "}", "]"]
WORDS += ["<function=a>\n<parameter=", "None", "true", "12", "[1]", "{}"]


class Vocabulary:
    tokens = (*(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS), b"<end>")
    eos_token_id, bos_token_id, special_token_ids = len(tokens) - 1, None, (len(tokens) - 1,)

    def __call__(self, text):
        return list(text.encode())


VOCABULARY = LLTokenizer(TokenizerWrapper(Vocabulary()))


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def optional(**properties):
    return closed(**properties) | {"required": []}


def matching(pattern):
    return STRING | {"pattern": pattern}


class Guided:
    """The grammar of a required call to the tool `f` in one format, or of a JSON answer."""

    def __init__(self, schema, form, strict=True):
        self.form, self.tools = form, Tools(form, parameter_types({"f": schema}), False, True)
        if form == "answer":
            grammar = serialised(answer_grammar(Generation(structured_outputs={"json": schema})))
        else:
            chat = ChatRequest([], [Function("f", schema, strict, {})], tool_choice="required")
            grammar = calls_grammar(chat, self.tools, None)
        self.start, _ = compile_grammar(VOCABULARY, grammar)

    def written(self, pairs):
        members = ", ".join(json.dumps({key: value}, ensure_ascii=False)[1:-1] for key, value in pairs)
        if self.form == "answer":
            return f"{{{members}}}"
        if self.form == "json":
            return f'<tool_call>\n{{"name": "f", "arguments": {{{members}}}}}\n</tool_call>'
        bare = [(key, json.dumps(value) if isinstance(value, dict | list) else value) for key, value in pairs]
        members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare)
        return f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"

    def read(self, text):
        if self.form == "answer":
            return json.loads(text)
        parser = ReplyParser("no", self.tools)
        [(_, arguments)] = Delta(0, pieces=joined(parser.feed(text) + parser.finish(True))).calls()
        return json.loads(arguments)

    def allows(self, pairs):
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(list(self.written(pairs).encode())) and matcher.is_accepting()

    def keeps(self, arguments):
        return self.allows(arguments.items()) and self.read(self.written(arguments.items())) == arguments

    def walk(self, chance):
        """Returns what the client gets from a random reply, or None if the reply grows too long."""
        matcher, text = self.start.deep_copy(), b""
        for _ in range(120):
            text += (forced := matcher.compute_ff_bytes())
            matcher.consume_tokens(list(forced))
            if matcher.is_accepting():
                return self.read(text.decode())
            options = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), text
            options = [
                token for token in options if token not in (ord("e"), ord("E"))
            ] or options  # 1e999 would overflow a float.
            words = [token for token in options if token > 255 or token in b"\na"]
            token = chance.choice(words if words and chance.random() < 0.6 else options)
            matcher.consume_token(token)
            text += Vocabulary.tokens[token]
        return None


def assert_walks_fit(guided, schema, walks):
    chance = random.Random(0)
    results = [result for _ in range(walks) if (result := guided.walk(chance)) is not None]
    for result in results:
        jsonschema.Draft202012Validator(schema).validate(result)
    return len(results)


def field(schema, good, bad, **definitions):
    return closed(a=schema) | {"$defs": definitions}, [{"a": each} for each in good], [{"a": each} for each in bad]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def names(schema, good, bad, **definitions):
    good, bad = ([{name: 1} for name in each] for each in (good, bad))
    mapping = {"type": "object", "propertyNames": schema, "additionalProperties": INTEGER}
    return field(mapping, good, [*bad, dict.fromkeys(good[0], "x")], **definitions)


EXAMPLE = "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>"
ACTIONS = [
    closed(at=STRING, do={"const": "open"}),
    closed(at={"enum": ["end"]}, to=INTEGER),
    closed(at=INTEGER, by=NULL),
]
CASES = {
    "root anyOf": (
        {"type": "object", "anyOf": ACTIONS},
        [{"at": "end", "do": "open"}, {"at": "end", "to": 1}, {"at": 12, "by": None}],
        [{}, {"at": "x", "to": 1}, {"at": 12, "do": "open"}, {"at": "end", "do": "open", "to": 1}],
    ),
    "one of two is required": (
        optional(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "maxProperties": 1},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "root allOf": (
        {"allOf": [ref("A"), {"properties": {"a": {"maxLength": 2}, "b": NULL}}], "$defs": {"A": closed(a=STRING)}},
        [{"a": "12"}],
        [{}, {"a": "abc"}, {"a": "a", "b": None}],
    ),
    "other names": (
        optional(a=INTEGER) | {"additionalProperties": STRING | {"maxLength": 2}},
        [{"a": 1, "ab": "12", "c": ""}],
        [{"a": "x"}, {"a": 1, "b": "abc"}],
    ),
    "names by pattern": (
        closed(x1=INTEGER) | {"patternProperties": {r"^x\d$": INTEGER | {"maximum": 3}}},
        [{"x1": 3, "x2": 1}],
        [{"x1": 4}, {"x1": 1, "y": 1}],
    ),
    "at least one": (optional(a=INTEGER, b=INTEGER) | {"minProperties": 1}, [{"b": 1}], [{}]),
    "named like keywords": field(
        closed(**{"$schema": {"const": "x"}, "$id": INTEGER, "$ref": NULL, "format": {"const": {"pattern": "(?="}}}),
        [{"$schema": "x", "$id": 1, "$ref": None, "format": {"pattern": "(?="}}],
        [{}],
    ),
    "either pattern": field({"anyOf": [matching("^[0-9]{3}$"), matching("^[a-c]{2}$")]}, ["123", "ab"], ["12", "abc"]),
    "both patterns": field({"allOf": [matching("^a"), matching("z$")], "maxLength": 3}, ["a\nz"], ["a", "z", "abcz"]),
    "bounds beside a ref": field(ref("S") | {"maxLength": 3}, ["abc"], ["a", "abcd"], S=STRING | {"minLength": 2}),
    "range beside a ref": field(ref("N") | {"maximum": 3}, [3], [0, 4], N=INTEGER | {"minimum": 1}),
    "values within bounds": field({"enum": ["a", "bb", 1, True], "maxLength": 1}, ["a", 1, True], ["bb", 2, False]),
    "two lists": field({"allOf": [{"enum": ["a", "b", None]}, {"enum": ["b", "c"]}]}, ["b"], ["a", "c", None]),
    "a string or a number": field({"type": ["string", "integer"], "minimum": 20}, ["1st", 20], [12, 20.5]),
    "a string or a list": field({"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["[a]", ["a"]], [[1]]),
    "a long string": field(STRING | {"minLength": 20}, ["<p>\n</p>" * 3], ["a"]),
    "a string of some length": field(STRING | {"minLength": 1}, ["a", EXAMPLE[:20]], [""]),
    "a quoted call": field(STRING, [f"So:\n{EXAMPLE}\n{EXAMPLE}\nEnd.", EXAMPLE], []),
    "a tree": field(ref("T"), [{"t": {"t": None}}], [{"t": {}}], T=closed(t={"anyOf": [ref("T"), NULL]})),
    "an anchor": field({"$ref": "#n"}, [1], ["a", 1.5], N=INTEGER | {"$anchor": "n"}),
    "an escaped ref": field({"$ref": "#/$defs/L%5Bint%5D"}, [1], ["a"], **{"L[int]": INTEGER}),
    "unknown format": field(STRING | {"format": "file-path", "maxLength": 3}, ["a/b"], ["abcd"]),
    "keywords that ask nothing": field({"type": "array", "uniqueItems": False, "items": {"not": {}}}, [[]], [[1]]),
    "any names": names(STRING, ["a b"], []),
    "listed names": names(ref("E"), ["x", "y"], ["z"], E={"enum": ["x", "y"]}),
    "names that match": names(matching("^[a-c]+$"), ["abc"], ["d"]),
    "short names": names({"maxLength": 2}, ["ab"], ["abc"]),
    "names in a format": names({"format": "ipv4"}, ["127.0.0.1"], ["a"]),
    "int64": field(INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [0, 9 * 10**18, -9 * 10**18], [2**63]),
    "uint64": field(INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [9 * 10**18], [-1, 2**64]),
    "a bound between floats": field(INTEGER | {"maximum": 10**18 - 1, "minimum": 0}, [10**17], [10**18]),
    "a large minimum": field(INTEGER | {"exclusiveMinimum": 10**18}, [2 * 10**18], [10**18]),
    "float32": field({"type": "number", "minimum": -3.4028235e38, "maximum": 3.4028235e38}, [-1.5, 10**18], [4e38]),
    "float64": field({"type": "number", "minimum": 5e-324, "maximum": 1.7976931348623157e308}, [0.001], [0]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_a_strict_tool_takes_what_its_schema_does(case, form):
    schema, good, bad = CASES[case]
    guided = Guided(schema, form)
    assert [
        each
        for each in good + bad
        if jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(each)
    ] == good
    assert [each for each in good if not guided.keeps(each)] == []
    assert [each for each in bad if guided.allows(each.items())] == []
    assert assert_walks_fit(guided, schema, 6)


@pytest.mark.parametrize("case", [case for case, (schema, _, _) in CASES.items() if "$defs" in schema])
def test_a_json_answer_takes_what_its_schema_does(case):
    schema, good, bad = CASES[case]
    guided = Guided(schema, "answer")
    assert [each for each in good + bad if guided.allows(each.items())] == good


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("strict", [False, True])
def test_parameters_come_in_any_order_and_once(form, strict):
    guided = Guided(closed(a=STRING, b=INTEGER, c={"type": "array"}) | {"required": ["b"]}, form, strict)
    for count in range(4):
        for pairs in permutations({"a": "x", "b": 1, "c": []}.items(), count):
            assert guided.keeps(dict(pairs)) == (("b", 1) in pairs)
    assert not guided.allows([("b", 1), ("a", "x"), ("b", 1)])


@pytest.mark.parametrize("form", FORMS)
def test_a_tool_may_have_more_parameters_than_a_rule_has_bits(form):
    values = {f"p{index}": index for index in range(70)}
    schema = closed(**dict.fromkeys(values, INTEGER))
    guided = Guided(schema, form)
    assert guided.keeps(values) and not guided.allows(list(values.items())[:-1])
    guided = Guided(schema | {"required": ["p69"]}, form)
    assert guided.keeps(dict(reversed(values.items()))) and not guided.allows([("p1", 1)])


UNENFORCEABLE = [
    ("pattern", matching(r"^(?!\.)[a-z.]+$"), "a"),
    ("pattern", {"type": "array", "items": matching(r"(?<=a)b")}, ["ab"]),
    ("pattern", matching(r"\b(a)\1"), "aa"),
    ("patternProperties", closed() | {"patternProperties": {"(?=a)": INTEGER}}, {"a": 1}),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1]),
    ("contains", {"type": "array", "contains": INTEGER}, [1]),
    ("not", STRING | {"not": {"const": "b"}}, "a"),
    ("if", {"type": "object", "if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}),
    ("propertyNames", {"type": "object", "propertyNames": {"pattern": "a", "maxLength": 2}}, {"a": 1}),
    ("minimum", INTEGER | {"minimum": 10**30}, 10**30),
    ("const", {"const": 2**53 + 1}, 2**53 + 1),
    ("type", {"type": "str"}, "a"),
    ("required", {"type": "object", "required": True}, {}),
    ("$ref", {"$ref": "other.json"}, 1),
    # These schemas pass the server's checks, and llguidance refuses them.
    ("multipleOf", {"type": "number", "multipleOf": 1e-12}, 1),
    ("minProperties", optional(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2}, {"a": 1, "b": 1}),
    ("patternPropert", {"type": "object", "patternProperties": {"^a": INTEGER, "b$": INTEGER}}, {"ab": 1}),
]


@pytest.mark.parametrize(("keyword", "schema", "value"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_named_or_else_ignored(keyword, schema, value):
    schema = closed(a=schema, b=INTEGER | {"maximum": 3})
    for form in [*FORMS, "answer"]:
        with pytest.raises((ApiError, ValueError), match=re.escape(keyword).replace("minP", "(min|max)P")):
            Guided(schema, form)
    for form in FORMS:
        guided = Guided(schema, form, strict=False)
        assert guided.keeps({"a": value, "b": 3}) and not guided.allows([("a", value), ("b", 4)])


def test_a_bare_string_cannot_be_closed_short_of_its_length():
    schema = closed(a={"type": ["string", "integer", "array"], "minLength": 1000, "maxLength": 100_000})
    guided = Guided(schema, "xml")
    assert guided.keeps({"a": "a" * 1000}) and not guided.allows([("a", "a\n</parameter>\n" + "a" * 1000)])
    with pytest.raises(ApiError, match="minLength"):
        Guided(closed(a=STRING | {"minLength": 1001}), "xml")


def test_a_keyword_is_ignored_alone():
    guided = Guided(closed(a={"type": "array", "items": matching("(?=a)"), "maxItems": 1}), "xml", strict=False)
    assert guided.keeps({"a": ["a"]}) and not guided.allows([("a", ["a", "a"])])


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("dependentRequired", optional(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}}),
        ("required", optional(a=INTEGER) | {"required": ["absent"]}),
        ("const", {"const": {"a": 1}}),
        ("maxProperties", {"type": "object", "maxProperties": 1}),
        ("anyOf", {"allOf": [{"anyOf": [{}, {"required": ["a"]}]} for _ in range(9)]}),
    ],
)
def test_an_unenforceable_keyword_is_ignored_alone_at_the_root_of_a_tool(keyword, schema):
    schema = json.loads(json.dumps(schema))
    with pytest.raises(ApiError, match=f"strict tool f, .*{keyword}"):
        Guided(schema, "xml")
    assert Guided(schema, "xml", strict=False).keeps({"a": 1})


def test_a_schema_that_is_small_but_takes_long_to_expand_is_refused():
    words = {"enum": [str(number) for number in range(2000)]}
    schema = closed(a=ref("W") | {"anyOf": [{"maxLength": length} for length in range(2000)]}) | {"$defs": {"W": words}}
    with pytest.raises(ApiError, match="steps to turn into a grammar"):
        Guided(schema, "xml")


class Colour(Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Order(BaseModel):
    path: Path
    secret: SecretStr
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    paint: dict[Colour, int]
    owners: dict[UUID, str]
    pair: tuple[int, str]
    note: str | None = Field(max_length=5)


class Priced(Order):
    price: Decimal
    tags: set[str]


@pytest.mark.parametrize("form", FORMS)
def test_what_pydantic_writes(form):
    order = {"path": "/a", "secret": "1", "pet": {"kind": "dog", "friends": [{"kind": "dog"}]}, "paint": {"red": 1}}
    order |= {"owners": {str(UUID(int=1)): "a"}, "pair": [1, "a"], "note": None}
    guided = Guided(Order.model_json_schema(), form)
    assert guided.keeps(order) and not guided.allows((order | {"paint": {"blue": 1}}).items())
    assert Guided(Priced.model_json_schema(), form, strict=False).keeps(order | {"price": 1.5, "tags": ["a"]})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2024-04-31"),
        ("time", "23:59:01.5+01:00", "24:00:00Z"),
        ("date-time", "2024-12-31T08:00:00Z", "2024-12-31"),
        ("duration", "P1DT2H30M", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-1.example", "-a.example"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uuid", str(UUID(int=255)), "ff"),
        ("uri", "https://example.org/a?b=%20#c", "example.org/a b"),
    ],
)
def test_a_known_format_holds_in_bare_text_as_in_json(name, good, bad):
    for form in FORMS:
        guided = Guided(closed(a=STRING | {"format": name}), form)
        assert guided.keeps({"a": good}) and not guided.allows([("a", bad)])


@pytest.mark.parametrize(
    "pattern",
    [
        r"^a|b$",
        r"^$|^a$",
        r"(^a|b)c",
        r"^(a$|b)",
        r"(?i)^A\Z",
        r"a\$",
        r"^[\w-]{,2}$",
        r"^[[&&]",
        r"^[^]a]$",
        r"^{a}\<",
        r"a/\d+?",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_matches_where_a_search_would(pattern):
    texts = ["", "a", "ab", "ba", "ac", "xac", "xbc", "x\nb", "a$x", "é", "&", "[", "{a}<", "-a/1"]
    expected = [text for text in texts if re.search(pattern, text, re.ASCII)]
    for form in FORMS:
        guided = Guided(closed(a=matching(pattern)), form)
        assert [text for text in texts if guided.allows([("a", text)])] == expected


LEAVES = [STRING, INTEGER, NULL, {}, {"type": "boolean"}, {"maxLength": 4}, {"minLength": 2}, {"minimum": 20}, ref("S")]
LEAVES += [
    {"enum": ["12", "None", "a", 12, None]},
    {"const": True},
    matching("^[0-9]{2}$"),
    {"type": ["string", "null"]},
]


def combined(inner):
    return st.builds(lambda key, *parts: {key: list(parts)}, st.sampled_from(["anyOf", "allOf"]), inner, inner)


def objects(inner):
    keywords = {"required": st.sets(st.sampled_from("ab")).map(sorted), "additionalProperties": st.booleans() | inner}
    return st.fixed_dictionaries({"properties": st.dictionaries(st.sampled_from("ab"), inner)}, optional=keywords)


values = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: combined(inner) | objects(inner) | inner.map(lambda each: {"type": "array", "items": each}),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
@given(objects(values) | combined(objects(values)), st.sampled_from(FORMS))
def test_whatever_a_strict_grammar_allows_is_read_as_valid_arguments(schema, form):
    schema = schema | {"$defs": {"S": STRING | {"maxLength": 6}}}
    Guided(schema, form, strict=False)
    try:
        guided = Guided(schema, form)
    except (ApiError, ValueError) as error:
        assert re.search("no arguments can fit|Unsatisfiable", str(error))
    else:
        assert_walks_fit(guided, schema, 4)
