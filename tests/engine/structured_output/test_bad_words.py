"""Allowed tokens and bad words, against their definition and through the engine."""

import random
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE
from engines import engine_for, finish, request_for
from grammar_states import build, masks_of, new_manager
from scripted import text_of

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import Reasoning, Sampling

FEW = [31, 32, 63]  # These lie on both sides of a 32-bit boundary, and on the sign bit.


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(-(-VOCAB_SIZE // 32) * 32), tokens), bitorder="little").tobytes()


def completing(words, tokens):
    return {word[-1] for word in words if tokens[-len(word) + 1 :] == word[:-1]}


def test_each_mask_leaves_out_just_the_tokens_that_would_complete_a_word():
    chance, manager = random.Random(0), new_manager()
    for _ in range(50):
        words = [chance.choices(FEW, k=chance.randint(2, 5)) for _ in range(chance.randint(1, 6))]
        [state], tokens = build(manager, bad_words=words), []
        for _ in range(6):
            drafts = chance.choices(FEW, k=3)
            banned = [set(range(TOKEN_COUNT)) - mask for mask in masks_of(manager, state, drafts)]
            assert banned == [completing(words, tokens + drafts[:count]) for count in range(4)]
            state.advance(kept := [*drafts[: chance.randrange(3)], chance.choice(FEW)])
            tokens += kept


def test_reasoning_still_closes_and_a_dead_end_stops_the_reply():
    manager = new_manager()
    [state] = build(
        manager, allowed_mask=mask_of([31]), bad_words=[[31, 31]], reasoning=Reasoning(595, [595], budget=1)
    )
    assert masks_of(manager, state, [31, 595, 31]) == [{31}, {595}, {31}, {IM_END}]


def test_bad_words_restrict_a_grammar_which_can_still_end():
    manager, (one, two, three) = new_manager(), text_of().tokenizer.encode("123", 9)
    fields = {"grammar": "start: /[0-9]{2}/", "allowed_mask": mask_of([one, two, 70])}
    [state] = build(manager, bad_words=[[one, one], [two, one], [two, two]], **fields)
    assert masks_of(manager, state, [one, two]) == [{one, two}, {two}, {IM_END}]
    assert masks_of(manager, state, [two, three]) == [{one, two}]
    state.advance([two])
    with pytest.raises(RequestError, match="bad_words"):
        masks_of(manager, state)


def test_the_text_is_the_same_with_drafts_choices_and_preemption(monkeypatch):
    words = [[31, 31, 32], [32, 63], [63, 63, 63]]
    request = request_for(FEW * 7, 40, Sampling(30, seed=1), n=2, allowed_mask=mask_of(FEW), bad_words=words)
    plain = engine_for("hybrid")
    expected = [reply.tokens for reply in finish(plain, [request])]
    for tokens in expected:
        assert len(tokens) == 40 and set(tokens) == set(FEW)
        assert not any(token in completing(words, tokens[:at]) for at, token in enumerate(tokens))
    assert "does not fit" in finish(plain, [replace(request, allowed_mask=b"\1")])[0].error

    engine, chance = engine_for("hybrid", overlaps=True, speculation="ngram"), random.Random(0)
    scheduler, plan = engine.scheduler, engine.scheduler.schedule

    def preempting():
        for sequence in [each for each in scheduler.running.decoding if chance.random() < 0.1]:
            scheduler._preempt(sequence)
        return plan()

    monkeypatch.setattr(scheduler, "schedule", preempting)
    assert [reply.tokens for reply in finish(engine, [request])] == expected
    assert engine.stats().preemptions and 0 < engine.stats().accepted_tokens < engine.stats().draft_tokens
