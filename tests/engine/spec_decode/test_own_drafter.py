"""A drafter that the engine has never heard of needs only its line in `DRAFTERS`, and its `DraftSource`."""

import pytest
import torch
from checkpoints import oracle
from engines import assert_greedy, engine_for, finish, prompt_of, request_for

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.spec_decode import DraftConfig
from pagemill.engine.spec_decode.drafter import DRAFTERS
from pagemill.scheduler.plan import DraftSource


class Echo:
    """Drafts the row's last token again."""

    target_layers, blocks, whole_block = (1, 0), (), True

    def __init__(self, builder, spec):
        self.observed = []

    def gemms(self, limits):
        return []

    def with_group(self, group):
        return self

    def observe(self, step, hidden, layers):
        self.observed.append(layers)

    def draft(self, model, step, this):
        batch, rows = step.batch, this.rows
        for first, size in zip(batch.offset[:rows].tolist(), batch.count[:rows].tolist()):
            batch.token[first + 1 : first + size] = batch.token[first]
        return batch.token


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setitem(DRAFTERS, "echo", Echo)
    drafts = DraftConfig((DraftSource("echo", 3, whole_block=True),))
    monkeypatch.setattr("pagemill.engine.model.choose_drafts", lambda *args: drafts)
    return engine_for("hybrid", speculation="echo")


def test_its_drafts_are_checked_and_never_change_the_text(engine):
    request = request_for(prompt_of(20), 12)
    assert_greedy("hybrid", request, finish(engine, [request])[0])
    assert engine.stats().draft_tokens > 0


def test_its_right_drafts_are_accepted(engine):
    request = request_for(prompt_of(5), 13, Sampling(temperature=0, logit_bias={7: 100}))
    assert finish(engine, [request])[0].tokens == [7] * 13 and engine.stats().accepted_tokens == 9


def test_it_sees_the_hidden_states_that_it_asks_for(engine):
    prompt, observed = prompt_of(9), engine.runner.drafters["echo"].observed
    observed.clear()
    finish(engine, [request_for(prompt, 1)])
    with torch.no_grad():
        wanted = oracle("hybrid")(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    for found, layer in zip(observed[0], Echo.target_layers, strict=True):
        torch.testing.assert_close(found, wanted[layer][0], atol=1e-4, rtol=0)
