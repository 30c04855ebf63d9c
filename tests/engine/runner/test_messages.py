"""A runner takes plain data: a second one that is sent the same bytes gives the same results."""

import io
import pickle

from engines import engine_for, finish, options_for, prompt_of, request_for

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.start import startup

SETTINGS = {"speculation": "mtp", "max_num_seqs": 3, "max_num_batched_tokens": 48}


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith(("numpy", "pagemill.engine.runner.inputs", "pagemill.engine.ipc.messages")), module
        return super().find_class(module, name)


def results(samples):
    tokens = samples.tokens()
    return tokens, {row: samples.logprobs(row, len(tokens[row])) for row in samples.scores}, samples.prompt_logprobs()


def test_recorded_steps_replay_on_a_second_runner():
    engine, sent, wanted = engine_for("hybrid", overlaps=True, **SETTINGS), [], []
    forward, sample = engine.runner.forward, engine.runner.sample
    engine.runner.forward = lambda step: sent.append(pickle.dumps(step)) or forward(step)

    def recording(launched, masks):
        sent.append(pickle.dumps(masks))
        wanted.append(sample(launched, masks))
        return wanted[-1]

    engine.runner.sample = recording
    hot = Sampling(temperature=30, seed=None, presence_penalty=1, logit_bias={3: 2.0})
    requests = [
        request_for(prompt_of(70), 6, hot, n=2),
        request_for(prompt_of(70) + prompt_of(5), 5, min_tokens=3, stop_tokens=[1]),
        request_for(prompt_of(9), 2, prompt_logprobs=2),
    ]
    finish(engine, requests)

    messages = [PlainData(io.BytesIO(each)).load() for each in sent]
    steps, masks = messages[::2], messages[1::2]
    assert any(masks) and all(any(getattr(step, part) for step in steps) for part in ("scoring", "copies", "saves"))
    second = startup.start(options_for("hybrid", **SETTINGS)).runner
    found = [results(second.sample(second.forward(step), each)) for step, each in zip(steps, masks)]
    assert found == [results(samples) for samples in wanted]
