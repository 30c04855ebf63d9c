import pytest
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE, checkpoint
from grammar_states import allowed, build, masks_of, new_manager

from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import Reasoning

END, CLOSING = 595, [7, 595, 8]
NO_STOP = {*range(TOKEN_COUNT)} - {IM_END}


@pytest.fixture(scope="module")
def manager():
    return new_manager()


@pytest.fixture(scope="module")
def letter():
    return read_tokenizer(checkpoint("hybrid")).token_to_id


def walk(manager, state, tokens):
    """Returns the allowed tokens before each token and after the last. Drafts must be given the same masks."""
    ahead, masks = masks_of(manager, state, tokens), [allowed(manager, state)]
    for token in tokens:
        state.advance([token])
        masks.append(allowed(manager, state))
    assert ahead == masks
    return masks


def test_a_request_without_a_grammar_starts_no_process():
    manager = new_manager()
    assert build(manager) == [] and build(manager, min_tokens=1)[0].ready() and manager._grammars is None


def test_stop_tokens_are_banned_until_min_tokens(manager):
    [state] = build(manager, min_tokens=2)
    assert walk(manager, state, [1, 1]) == [NO_STOP, NO_STOP, None] and not state.active


@pytest.mark.parametrize("budget", [0, 2])
def test_a_spent_budget_forces_the_closing(manager, budget):
    [state] = build(manager, reasoning=Reasoning(END, CLOSING, budget))
    assert (
        walk(manager, state, [1] * budget + CLOSING) == [None] * budget + [{7}, {END}, {8}, None] and not state.active
    )


def test_reasoning_that_ends_in_time_is_left_alone(manager):
    [state] = build(manager, reasoning=Reasoning(END, CLOSING, 2))
    assert walk(manager, state, [1, END, 1]) == [None] * 4 and not state.active


def test_a_grammar_starts_after_the_reasoning_and_ends_with_a_stop(manager, letter):
    [state] = build(manager, grammar='start: "1" | "2"', reasoning=Reasoning(END, CLOSING))
    assert walk(manager, state, [END, 8, letter("1")]) == [NO_STOP, {8}, {letter("1"), letter("2")}, {IM_END}]


def test_choices_walk_a_grammar_apart_and_min_tokens_yields_to_its_end(manager, letter):
    one, other = build(manager, grammar="start: /1{1,2}/", n=2, min_tokens=5)
    assert walk(manager, one, [letter("1")] * 2) == [{letter("1")}, {letter("1")}, {IM_END}]
    assert allowed(manager, other) == {letter("1")}


def test_masks_end_at_a_draft_that_the_grammar_forbids_or_that_stops(manager, letter):
    [state] = build(manager, grammar="start: /1*/")
    for wrong in (letter("2"), IM_END):
        assert masks_of(manager, state, [letter("1"), wrong, letter("1")]) == [{letter("1"), IM_END}] * 2


def test_rejected_drafts_leave_no_trace_in_a_later_mask(manager, letter):
    [state] = build(manager, grammar='start: "a" X "1" | "b" X "2"\nX: /x+/')
    assert masks_of(manager, state, [letter("a"), letter("x")])[2] == {letter("x"), letter("1")}
    state.advance([letter("b"), letter("x")])
    assert allowed(manager, state) == {letter("x"), letter("2")}


def test_drafts_do_not_harm_a_lexeme_with_a_stop(manager, letter):
    [state] = build(manager, grammar='start: digits "4"\ndigits[stop="3"]: /[12]*/')
    before = allowed(manager, state)
    state.advance([letter("1")])
    assert masks_of(manager, state, [letter("2")])[0] == before
    state.advance([letter("2")])
    assert allowed(manager, state) == before


def test_a_grammar_allows_no_special_or_padding_token(manager):
    [state] = build(manager, grammar="start: /(?s:.+)/")
    assert not allowed(manager, state) & {IM_END - 1, IM_END, *range(TOKEN_COUNT, VOCAB_SIZE)}
    [state] = build(manager, grammar=f"start: <[{TOKEN_COUNT}]>")
    with pytest.raises(RequestError, match="no next token"):
        allowed(manager, state)


def test_failures_are_the_grammars_fault(manager, letter):
    [unknown], [strayed] = build(manager, grammar="start: missing"), build(manager, grammar='start: "1"')
    allowed(manager, strayed)
    strayed.advance([letter("2")])
    for state in (unknown, strayed):
        with pytest.raises(RequestError) as caught:
            allowed(manager, state)
        assert caught.value.fault == "grammar"
