import pytest

from pagemill.engine.ipc import wire
from pagemill.engine.ipc.messages import Reasoning, Request, Sampling
from pagemill.engine.options import EngineOptions


@pytest.mark.parametrize("piece", [1, 3, 50, 10**6])
def test_messages_survive_however_the_bytes_are_cut(piece):
    sampling = Sampling(seed=2**64 - 1, logit_bias={7: -100.0})
    request = Request(1, list(range(300)), 5, sampling, reasoning=Reasoning(2, [3, 2]), cache_salt="é")
    sent = [wire.Start(EngineOptions("folder")), wire.Add([request]), wire.Abort([]), wire.Profile(None)]
    data, frames = b"".join(map(wire.frame, sent)), wire.Frames(wire.Command)
    assert [message for at in range(0, len(data), piece) for message in frames.feed(data[at : at + piece])] == sent


def test_what_the_prompts_of_a_call_share_is_sent_once():
    shared = {"sampling": Sampling(logit_bias={7: 1.0}), "stop_tokens": [2], "grammar": "g" * 10_000}
    shared |= {"allowed_mask": b"\1" * 1000, "bad_words": [[3, 4] * 500]}
    requests = [Request(index, [index], 5, **shared) for index in range(20)]
    data = wire.frame(wire.Add.of(requests))
    [added] = wire.Frames(wire.Command).feed(data)
    assert added.whole() == requests and len(data) < 20_000 and len({id(each.grammar) for each in added.whole()}) == 1
