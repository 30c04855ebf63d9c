"""Made-up grammars, walked at random: each gives masks or is refused, and drafts never change a mask.

The suite runs a few, always the same. For a long run with new ones, under a cap on memory and time:

    (ulimit -v 16000000; FUZZ_EXAMPLES=3000 timeout 900 pytest tests/engine/structured_output/test_fuzz.py)
"""

import contextlib
import json
import os
import random

import pytest
from checkpoints import TOKEN_COUNT
from grammar_states import allowed, host_command, masks_of, new_manager
from hypothesis import HealthCheck, event, example, given, settings
from hypothesis import strategies as st
from scripted import HELLO, INFO, text_of, tool

from pagemill.engine.errors import RequestError
from pagemill.engine.structured_output.grammars import client
from pagemill.server.api.chat_completions.body import ChatBody
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import parse
from pagemill.server.submission import chat_submission

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))


def grown(leaves, *forms):
    """Expressions in which each form's {} stand for smaller ones."""

    def larger(inner):
        return st.builds(lambda form, *parts: form.format(*parts), st.sampled_from(forms), inner, inner)

    return st.recursive(st.sampled_from(leaves), larger, max_leaves=6)


def rules(form, bodies):
    return st.tuples(bodies, bodies, bodies).map(lambda parts: form.format(*parts))


REPEATS = ("({})*", "({})+", "({})?", "({}){{2,3}}", "({}){{0,9999}}", "({}){{99}}", "{} {}", "({}|{})")
regexes = grown(["a", "1", "[a-z ]", ".", r"\w", "[^a]", "é", "(?i:k)", r"\p{L}", "", r"[^\s\S]"], "{}{}", *REPEATS)
LARK = ['"a"', '"the"', '""', "x", "y", "T", "/[a-z ]/", "/.*/", '%json {"type": "integer"}', "<[5-9]>", "<[639]>"]
OPTIONS = ["", "", "[lazy]", '[stop="a"]', '[suffix="a"]', "[max_tokens=2]", "[capture]"]
larks = st.builds(
    "{}\ny{}: T\nT: /{}/{}".format,
    rules("start: {} | {}\nx: {}", grown(LARK, *REPEATS)),
    st.sampled_from(OPTIONS),
    regexes,
    st.sampled_from(["", "", " & /.{2,}/", " & ~/.*a.*/", "\n%ignore / +/"]),
)
gbnfs = rules("root ::= {}\nx ::= {}\ny ::= {}", grown(['"a"', "[0-9]", "[^a]", "x", "y", ".", '"\\u00e9"'], *REPEATS))
SCALARS = [{"type": "string", "maxLength": 3}, {"type": "number", "multipleOf": 0.5}, {"$ref": "#"}, {"enum": [1, "a"]}]
schemas = st.recursive(
    st.sampled_from(SCALARS) | regexes.map(lambda pattern: {"type": "string", "pattern": pattern}),
    lambda inner: st.one_of(
        st.builds(lambda a, b: {"type": "object", "properties": {"a": a, "b": b}, "required": ["b"]}, inner, inner),
        st.builds(lambda a, n: {"type": "array", "items": a, "minItems": n}, inner, st.sampled_from([1, 99, 10**9])),
        st.builds(lambda key, *parts: {key: parts}, st.sampled_from(["anyOf", "allOf"]), inner, inner),
    ),
    max_leaves=5,
)
texts = larks | gbnfs
damaged = st.builds(
    lambda text, at, junk: text[:at] + junk + text[at + 1 :], texts, st.integers(0, 60), st.text(max_size=2)
)
structures = st.one_of(
    st.fixed_dictionaries({field: values})
    for field, values in [
        ("regex", regexes),
        ("grammar", larks),
        ("grammar", gbnfs),
        ("grammar", damaged),
        ("json", schemas),
        ("choice", st.lists(st.text(max_size=4), min_size=1, max_size=4)),
    ]
)
bodies = st.fixed_dictionaries({"structured_outputs": structures}) | st.builds(
    lambda schema, strict: {"tools": [tool("f", ["a"], strict, a=schema)], "tool_choice": "required"},
    schemas,
    st.booleans(),
)


@pytest.fixture(scope="module")
def manager():
    limits = {"COMPILE_SECONDS": 0.5, "TOTAL_BYTES": 2**29, "MAX_EXCESS_SECONDS": 0.2, "MASK_THREADS": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "COMMAND", host_command(**limits))
        manager = new_manager()
        host = manager.grammars().process.child
        yield manager
    assert host.poll() is None


def stroll(manager, state, chance):
    """Up to three random tokens, and the masks before, between and after them."""
    tokens, masks = [], [allowed(manager, state)]
    while len(tokens) < 3 and (options := sorted(masks[-1] - {*text_of().end_tokens})):
        tokens.append(chance.choice(options))
        state.advance(tokens[-1:])
        masks.append(allowed(manager, state))
    return tokens, masks


def walk(manager, plain, drafting, astray, chance):
    """`drafting` takes the tokens of `plain`. It is shown them as drafts, and then those of `astray`."""
    wrong, _ = stroll(manager, astray, chance)
    for _ in range(4):
        tokens, masks = stroll(manager, plain, chance)
        ahead = masks_of(manager, drafting, [*tokens, chance.randrange(TOKEN_COUNT)])
        assert ahead[: len(masks)] == masks[: len(ahead)]
        masks_of(manager, drafting, wrong)
        drafting.advance(tokens)


@settings(
    max_examples=EXAMPLES or 40,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
@given(bodies, st.randoms(use_true_random=True))
@example({"structured_outputs": {"grammar": 'start: "a" | y*\ny[max_tokens=2]: /é*/'}}, random.Random(0))
def test_any_grammar_gives_masks_or_a_refusal(manager, body, chance):
    try:
        body = parse(ChatBody, json.loads(json.dumps({"messages": HELLO, "reasoning_effort": "none", "n": 3, **body})))
        plain, drafting, astray = manager.build(chat_submission(body, text_of(), INFO).requests[0])
        with contextlib.closing(plain), contextlib.closing(drafting), contextlib.closing(astray):
            walk(manager, plain, drafting, astray, chance)
        event("walked")
    except ApiError as error:
        assert error.status == 400
    except RequestError as error:
        assert error.fault == "grammar"
        event(str(error)[:20])
