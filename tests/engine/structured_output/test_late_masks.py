"""Neither drafts nor late masks change a constrained reply, and a late mask holds up no other row."""

import random
import re

import pytest
from checkpoints import IM_END, checkpoint
from engines import engine_for, finish, prompt_of, request_for
from grammar_states import workers

from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.ipc.messages import Reasoning, Sampling
from pagemill.engine.structured_output import manager
from pagemill.engine.structured_output.grammar_state import GrammarState
from pagemill.scheduler.sequence import Status

PATTERN = "([a-z ]{9}[0-9]){99}"
GRAMMAR = {"grammar": f"start: /{PATTERN}/", "stop_tokens": [IM_END]}
REASONING = Reasoning(595, [7, 595, 8], budget=9)
HOT = Sampling(temperature=30, seed=1)  # The noise decides each token, so even a random MTP head drafts right.
PENALISED = Sampling(temperature=0.9, top_k=30, top_p=0.9, presence_penalty=1.5, frequency_penalty=0.3, seed=5)
LOOPING = Sampling(
    temperature=1, seed=2, logit_bias={70: 30.0, 71: 30.0}
)  # The output repeats, which gives n-gram drafts.
REQUESTS = [
    request_for(prompt_of(58), 30, PENALISED, **GRAMMAR),
    request_for(prompt_of(5), 30, HOT, grammar="start: /[^0-9]{500}/", stop_tokens=[IM_END], n=2),
    request_for([70, 71] * 9, 30, LOOPING, reasoning=REASONING, **GRAMMAR),
    request_for([70, 71] * 8, 30, LOOPING, reasoning=REASONING),
    request_for(
        prompt_of(7), 30, Sampling(30, seed=3, logit_bias={IM_END: 900.0}), min_tokens=11, stop_tokens=[IM_END]
    ),
]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A mask is late only where a test makes it so."""
    monkeypatch.setattr(manager, "MIN_WAIT_SECONDS", 60)


@pytest.fixture(scope="module")
def plain():
    return engine_for("hybrid")


@pytest.fixture(scope="module")
def expected(plain):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager, "MIN_WAIT_SECONDS", 60)
        replies = finish(plain, REQUESTS)
    text = read_tokenizer(checkpoint("hybrid")).decode(replies[0].tokens)
    assert re.match("([a-z ]{9}[0-9]){2}", text) and not plain.stats().late_masks
    assert replies[4].tokens[9:12] == REASONING.closing and len(replies[5].tokens) == 12
    return replies


def assert_same(replies, expected):
    for reply, right in zip(replies, expected, strict=True):
        assert (reply.tokens, reply.finish) == (right.tokens, right.finish), reply.error
        assert reply.values == pytest.approx(right.values, abs=1e-3)


def make_masks_late(monkeypatch):
    """Makes some rows get no mask in their step, and others only the first few."""
    chance, masks = random.Random(0), GrammarState.masks
    monkeypatch.setattr(GrammarState, "masks", lambda state: masks(state)[: chance.choice([0, 0, 1, 2, 9, 9])])


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_constrained_text_is_the_same_with_drafts_and_with_late_masks(expected, monkeypatch, method, overlaps):
    engine = engine_for("hybrid", overlaps, speculation=method)
    for index in (1, 4) if method == "mtp" else (2, 3):
        before = engine.stats().accepted_tokens
        finish(engine, [REQUESTS[index]])
        assert engine.stats().accepted_tokens > before
    assert_same(finish(engine, REQUESTS), expected)
    make_masks_late(monkeypatch)
    assert_same(finish(engine, REQUESTS), expected)
    assert engine.stats().late_masks > 10


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_deterministic_reply_keeps_its_bits_when_it_is_late_and_loses_its_slot(monkeypatch, overlaps):
    engine = engine_for("hybrid", overlaps, speculation="mtp", deterministic=True)
    whole, chance, scheduler = finish(engine, REQUESTS), random.Random(1), engine.scheduler
    make_masks_late(monkeypatch)
    plan = scheduler.schedule

    def preempting():
        for sequence in [
            sequence
            for sequence in scheduler.running.decoding
            if sequence.status is Status.WAITING_FOR_BITMASK and chance.random() < 0.1
        ]:
            scheduler._preempt(sequence)
        return plan()

    monkeypatch.setattr(scheduler, "schedule", preempting)
    replies = finish(engine, REQUESTS)
    assert [(each.tokens, each.values) for each in replies] == [(each.tokens, each.values) for each in whole]
    assert engine.stats().preemptions > 2


def test_a_neighbour_takes_every_step_while_a_grammar_stands_still(plain, expected, monkeypatch):
    monkeypatch.setattr(manager, "MIN_WAIT_SECONDS", 0.002)
    constrained, neighbour, stopped, progress = REQUESTS[0], request_for(prompt_of(9), 40), [], []

    def each_step(replies):
        if not stopped and replies[constrained.id].tokens:
            stopped.extend(workers(plain.structured_output))
            for worker in stopped:
                worker.suspend()
        elif stopped and not replies[neighbour.id].finish:
            progress.append((len(replies[constrained.id].tokens), len(replies[neighbour.id].tokens)))
        else:
            for worker in stopped:
                worker.resume()

    late, _ = finish(plain, [constrained, neighbour], each_step)
    held, moved = zip(*progress)
    assert len(moved) > 20 and held[-1] <= 2 and moved == tuple(range(moved[0], 40))
    assert_same([late], expected[:1])
