import pytest
from engines import assert_greedy, engine_for, finish, prompt_of, request_for

from pagemill.engine.models.decoder import Decoder


@pytest.mark.parametrize("kind", ["hybrid", "llama"])
def test_steps_of_one_token_are_replayed_for_any_sequence(kind, monkeypatch):
    engine, calls, call = engine_for(kind, kernels="cpu", speculation="off"), [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *arguments: calls.append(None) or call(*arguments))
    # The second reply crosses into another block.
    for length in (5, 60):
        request = request_for(prompt_of(length, seed=length), 10)
        [reply] = finish(engine, [request])
        assert_greedy(kind, request, reply)
    assert len(calls) == 2, "only the prompts go through Python"
