import pytest
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE, checkpoint
from grammar_states import allowed, build, masks_of, new_guides

from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import Reasoning

END, CLOSING = 595, [7, 595, 8]
NO_STOP = {*range(TOKEN_COUNT)} - {IM_END}


@pytest.fixture(scope="module")
def guides():
    return new_guides()


@pytest.fixture(scope="module")
def letter():
    return read_tokenizer(checkpoint("hybrid")).token_to_id


def walk(guides, guide, tokens):
    """What is allowed before each token, and after the last. Drafts must be given the same masks."""
    ahead, masks = masks_of(guides, guide, tokens), [allowed(guides, guide)]
    for token in tokens:
        guide.advance([token])
        masks.append(allowed(guides, guide))
    assert ahead == masks
    return masks


def test_a_request_without_a_grammar_starts_no_process():
    guides = new_guides()
    assert build(guides) == [] and build(guides, min_tokens=1)[0].ready() and guides._grammars is None


def test_stop_tokens_are_banned_until_min_tokens(guides):
    [guide] = build(guides, min_tokens=2)
    assert walk(guides, guide, [1, 1]) == [NO_STOP, NO_STOP, None] and not guide.active


@pytest.mark.parametrize("budget", [0, 2])
def test_a_spent_budget_forces_the_closing(guides, budget):
    [guide] = build(guides, reasoning=Reasoning(END, CLOSING, budget))
    assert walk(guides, guide, [1] * budget + CLOSING) == [None] * budget + [{7}, {END}, {8}, None] and not guide.active


def test_a_thought_that_ends_in_time_is_left_alone(guides):
    [guide] = build(guides, reasoning=Reasoning(END, CLOSING, 2))
    assert walk(guides, guide, [1, END, 1]) == [None] * 4 and not guide.active


def test_a_grammar_starts_after_the_thought_and_ends_with_a_stop(guides, letter):
    [guide] = build(guides, grammar='start: "1" | "2"', reasoning=Reasoning(END, CLOSING))
    assert walk(guides, guide, [END, 8, letter("1")]) == [NO_STOP, {8}, {letter("1"), letter("2")}, {IM_END}]


def test_choices_walk_a_grammar_apart_and_min_tokens_yields_to_its_end(guides, letter):
    one, other = build(guides, grammar="start: /1{1,2}/", n=2, min_tokens=5)
    assert walk(guides, one, [letter("1")] * 2) == [{letter("1")}, {letter("1")}, {IM_END}]
    assert allowed(guides, other) == {letter("1")}


def test_masks_end_at_a_draft_that_the_grammar_forbids_or_that_stops(guides, letter):
    [guide] = build(guides, grammar="start: /1*/")
    for wrong in (letter("2"), IM_END):
        assert masks_of(guides, guide, [letter("1"), wrong, letter("1")]) == [{letter("1"), IM_END}] * 2


def test_rejected_drafts_leave_no_trace_in_a_later_mask(guides, letter):
    [guide] = build(guides, grammar='start: "a" X "1" | "b" X "2"\nX: /x+/')
    assert masks_of(guides, guide, [letter("a"), letter("x")])[2] == {letter("x"), letter("1")}
    guide.advance([letter("b"), letter("x")])
    assert allowed(guides, guide) == {letter("x"), letter("2")}


def test_drafts_do_not_harm_a_lexeme_with_a_stop(guides, letter):
    [guide] = build(guides, grammar='start: digits "4"\ndigits[stop="3"]: /[12]*/')
    before = allowed(guides, guide)
    guide.advance([letter("1")])
    assert masks_of(guides, guide, [letter("2")])[0] == before
    guide.advance([letter("2")])
    assert allowed(guides, guide) == before


def test_a_grammar_allows_no_special_or_padding_token(guides):
    [guide] = build(guides, grammar="start: /(?s:.+)/")
    assert not allowed(guides, guide) & {IM_END - 1, IM_END, *range(TOKEN_COUNT, VOCAB_SIZE)}
    [guide] = build(guides, grammar=f"start: <[{TOKEN_COUNT}]>")
    with pytest.raises(RequestError, match="no next token"):
        allowed(guides, guide)


def test_failures_are_the_grammars_fault(guides, letter):
    [unknown], [strayed] = build(guides, grammar="start: missing"), build(guides, grammar='start: "1"')
    allowed(guides, strayed)
    strayed.advance([letter("2")])
    for guide in (unknown, strayed):
        with pytest.raises(RequestError) as caught:
            allowed(guides, guide)
        assert caught.value.fault == "grammar"
