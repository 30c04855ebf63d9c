"""Drives an engine in this process, and judges its answers against transformers."""

import itertools
from dataclasses import dataclass, field

import torch
from checkpoints import TOKEN_COUNT, checkpoint, oracle

from pagemill.engine.engine import Engine
from pagemill.engine.ipc.messages import Request, Sampling
from pagemill.engine.options import EngineOptions

GREEDY = Sampling(temperature=0)
IDS = itertools.count(0, 1000)


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: str | None = None
    error: str | None = None
    cached_tokens: int = 0

    @property
    def values(self):
        return [logprob.value for logprob in self.logprobs]


def options_for(kind, **changes):
    defaults = {"device": "cpu", "dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 2**27}
    return EngineOptions(str(checkpoint(kind)), TOKEN_COUNT, **{**defaults, "speculation": "off", **changes})


def engine_for(kind, overlaps=False, **changes):
    engine = Engine(options_for(kind, **changes))
    engine.overlaps = overlaps
    return engine


def evict_all(engine):
    """Empties an idle engine's pool as other prompts would, and overwrites rank 0's blocks."""
    cache = engine.scheduler._kv_cache.cache
    cache.release(cache.allocate(cache.available))
    engine.runner.pool.words.fill_(torch.nan)


def prompt_of(length, seed=0):
    return torch.randint(
        TOKEN_COUNT - 20, (length,), generator=torch.Generator().manual_seed(31 * length + seed)
    ).tolist()


def request_for(prompt, max_tokens, sampling=GREEDY, **fields):
    return Request(next(IDS), prompt, max_tokens, sampling, **{"logprobs": 2, **fields})


def finish(engine, requests, each_step=lambda replies: None):
    """One reply for each choice of each request, in order."""
    replies = {request.id + choice: Reply() for request in requests for choice in range(request.n)}
    for request in requests:
        engine.add(request)
    for _ in range(20_000):
        if not engine.busy:
            return list(replies.values())
        for output in engine.step():
            reply = replies[output.id]
            assert reply.finish is None, "an output followed the end"
            reply.tokens += output.tokens
            reply.logprobs += output.logprobs or []
            reply.prompt_logprobs += output.prompt_logprobs or []
            reply.finish, reply.error, reply.cached_tokens = output.finish, output.error, output.cached_tokens
        each_step(replies)
    raise AssertionError("the engine did not finish")


@torch.no_grad()
def oracle_logprobs(kind, tokens):
    """Row i predicts token i + 1."""
    return oracle(kind)(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_greedy(kind, request, reply, tolerance=1e-3):
    assert (len(reply.tokens), reply.finish) == (request.max_tokens, "length"), reply.error
    rows = oracle_logprobs(kind, request.prompt + reply.tokens[:-1])[-len(reply.tokens) :]
    chosen = rows[range(len(rows)), reply.tokens]
    torch.testing.assert_close(chosen, rows[:, :TOKEN_COUNT].max(-1).values, atol=tolerance, rtol=0)
    torch.testing.assert_close(torch.tensor(reply.values), chosen, atol=tolerance, rtol=0)
