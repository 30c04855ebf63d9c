"""Ranks, the logprobs of listed tokens, and processed logprobs, through the whole engine."""

import pytest
import torch
from checkpoints import TOKEN_COUNT, oracle
from engines import engine_for, finish, oracle_logprobs, prompt_of, request_for
from transformers import generation

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.runner.logprobs import FLOOR

PROMPT = prompt_of(12)


@pytest.fixture(scope="module")
def engine():
    return engine_for("hybrid", overlaps=True, speculation="mtp")


def test_every_token_has_its_rank_and_the_top_may_be_the_whole_vocabulary(engine):
    prompt = [*prompt_of(70), TOKEN_COUNT + 1]
    (reply,) = finish(engine, [request_for(prompt, 1, logprobs=1024, prompt_logprobs=0)])
    rows = oracle_logprobs("hybrid", prompt)
    expected = [1 + int((row[:TOKEN_COUNT] > row[token]).sum()) for row, token in zip(rows, prompt[1:])]
    assert [each.rank for each in reply.prompt_logprobs] == pytest.approx(expected, abs=1) and max(expected) > 100
    assert reply.logprobs[0].rank == 1 and sorted(reply.logprobs[0].top_tokens) == list(range(TOKEN_COUNT))


def test_listed_tokens_replace_the_top_ones_for_their_own_request_only(engine):
    lists = [[7], [], [TOKEN_COUNT + 1, 3, 500]]
    requests = [request_for(PROMPT, 5, logprobs=len(ids) or 2, logprob_token_ids=ids) for ids in lists]
    for ids, reply in zip(lists, finish(engine, requests)):
        rows = oracle_logprobs("hybrid", PROMPT + reply.tokens[:-1])[-5:]
        for row, found in zip(rows, reply.logprobs, strict=True):
            assert found.top_tokens == (ids or row[:TOKEN_COUNT].topk(2).indices.tolist())
            assert found.top_values == pytest.approx(row[found.top_tokens].tolist(), abs=1e-3)


@torch.no_grad()
def processed(sampling, tokens):
    """Returns transformers' logprobs for each of `tokens`, after the steps that vLLM applies, in vLLM's order."""
    rows = oracle("hybrid")(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -len(tokens) :, :TOKEN_COUNT].clone()
    for index, row in enumerate(rows):
        for token, bias in sampling.logit_bias.items():
            row[token] += bias
        so_far = torch.tensor([PROMPT + tokens[:index]])
        row[:] = generation.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(so_far, row[None])
        counts = torch.bincount(so_far[0, len(PROMPT) :], minlength=TOKEN_COUNT)
        row -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if sampling.temperature:
        warpers = [
            generation.TemperatureLogitsWarper(float(sampling.temperature)),
            generation.TopKLogitsWarper(sampling.top_k if sampling.top_k > 0 else TOKEN_COUNT),
            generation.TopPLogitsWarper(sampling.top_p),
            generation.MinPLogitsWarper(sampling.min_p),
        ]
        rows = generation.LogitsProcessorList(warpers)(None, rows)
    return rows.log_softmax(-1).clamp(min=FLOOR)


SETTINGS = [
    {"temperature": 0.5},
    {"temperature": 0, "top_k": 2, "presence_penalty": 1.0},
    {"top_k": 5, "logit_bias": {9: 8.0}},
    {"top_p": 0.6},
    {"top_k": 8, "top_p": 0.7, "temperature": 2},
    {"min_p": 0.2},
    # At this temperature many drafts are accepted, and the penalties must count them.
    {"temperature": 4, "frequency_penalty": 2.0, "presence_penalty": 0.5, "repetition_penalty": 1.5},
    {"top_k": -1, "top_p": 0.6},
]


@pytest.mark.parametrize("settings", [SETTINGS, SETTINGS[:1], SETTINGS[2:3], SETTINGS[5:6], SETTINGS[-1:]], ids=len)
def test_processed_logprobs_are_those_that_were_sampled_from(engine, settings):
    samplings, before = [Sampling(seed=1, **each) for each in settings], engine.stats().accepted_tokens
    fields = {"logprobs": TOKEN_COUNT, "prompt_logprobs": 0, "processed_logprobs": True}
    raw, *replies = finish(
        engine, [request_for(PROMPT, 16), *(request_for(PROMPT, 16, s, **fields) for s in samplings)]
    )
    rows = oracle_logprobs("hybrid", PROMPT + raw.tokens)
    assert raw.values == pytest.approx(rows[range(11, 27), raw.tokens].tolist(), abs=1e-3)
    for sampling, reply in zip(samplings, replies):
        for row, token, found in zip(processed(sampling, reply.tokens), reply.tokens, reply.logprobs):
            assert [found.value, *found.top_values] == pytest.approx(row[[token, *found.top_tokens]].tolist(), abs=2e-3)
        assert [each.value for each in reply.prompt_logprobs] == pytest.approx(rows[range(11), PROMPT[1:]], abs=1e-3)
    assert len(settings) == 1 or engine.stats().accepted_tokens > before


def test_a_mask_applies_to_processed_logprobs(engine):
    allowed = (0b110).to_bytes(80, "little")
    (reply,) = finish(engine, [request_for(PROMPT, 1, logprobs=3, allowed_mask=allowed, processed_logprobs=True)])
    expected = oracle_logprobs("hybrid", PROMPT)[-1, 1:3].log_softmax(0).sort(descending=True).values
    assert reply.logprobs[0].top_values == pytest.approx([*expected.tolist(), FLOOR], abs=1e-3)
