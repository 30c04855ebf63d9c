import numpy as np
import pytest
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE, checkpoint

from pagemill.engine.guide import Guides
from pagemill.engine.messages import Request, Thought
from pagemill.engine.vocabulary import read_tokenizer

END, CLOSING = 595, [7, 595, 8]


@pytest.fixture(scope="module")
def guides():
    return Guides(str(checkpoint("hybrid")), VOCAB_SIZE)


@pytest.fixture(scope="module")
def letter():
    return read_tokenizer(checkpoint("hybrid")).token_to_id


def build(guides, **fields):
    return guides.build(Request(0, [1], 99, stop_tokens=[IM_END], **fields))


def allowed(guide):
    mask = guide.mask()
    return None if mask is None else {token for token in range(VOCAB_SIZE) if mask[token // 32] >> token % 32 & 1}


def walk(guide, tokens):
    """What is allowed before each token, and after the last."""
    masks = [allowed(guide)]
    for token in tokens:
        guide.advance(token)
        masks.append(allowed(guide))
    return masks


def test_a_plain_request_needs_no_guide(guides):
    assert build(guides) is None


def test_stop_tokens_are_banned_until_min_tokens(guides):
    [guide] = build(guides, min_tokens=2).result(timeout=0)
    assert guide.mask().dtype == np.int32
    assert walk(guide, [1, 1]) == [{*range(VOCAB_SIZE)} - {IM_END}] * 2 + [None] and not guide.active


@pytest.mark.parametrize("budget", [0, 2])
def test_a_spent_budget_forces_the_closing(guides, budget):
    [guide] = build(guides, thought=Thought(END, CLOSING, budget)).result(timeout=0)
    assert walk(guide, [1] * budget + CLOSING) == [None] * budget + [{7}, {END}, {8}, None] and not guide.active


def test_a_thought_that_ends_in_time_is_left_alone(guides):
    [guide] = build(guides, thought=Thought(END, CLOSING, 2)).result()
    assert walk(guide, [1, END, 1]) == [None] * 4 and not guide.active


def test_a_grammar_starts_after_the_thought_and_ends_with_a_stop(guides, letter):
    [guide] = build(guides, grammar='start: "1" | "2"', thought=Thought(END, CLOSING)).result()
    thinking, *rest = walk(guide, [END, 8, letter("1")])
    assert thinking == {*range(VOCAB_SIZE)} - {IM_END}
    assert rest == [{8}, {letter("1"), letter("2")}, {IM_END}]


def test_choices_walk_a_grammar_apart_and_min_tokens_yields_to_its_end(guides, letter):
    one, other = build(guides, grammar="start: /1{1,2}/", n=2, min_tokens=5).result()
    assert walk(one, [letter("1")] * 2) == [{letter("1")}, {letter("1")}, {IM_END}]
    assert allowed(other) == {letter("1")}


def test_a_grammar_allows_no_special_or_padding_token(guides):
    [guide] = build(guides, grammar="start: /(?s:.+)/").result()
    assert not allowed(guide) & {IM_END - 1, IM_END, *range(TOKEN_COUNT, VOCAB_SIZE)}


def test_failures_are_value_errors(guides, letter):
    assert isinstance(build(guides, grammar="start: missing").exception(), ValueError)
    with pytest.raises(ValueError, match="grammar"):
        build(guides, grammar='start: "1"').result()[0].advance(letter("2"))
