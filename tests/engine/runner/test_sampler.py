"""Each request's own settings, through the whole engine."""

import pytest
import torch
from checkpoints import TOKEN_COUNT, oracle
from engines import engine_for, finish, oracle_logprobs, prompt_of, request_for
from transformers import generation

from pagemill.engine.ipc.messages import Sampling

PROMPT = prompt_of(12)


@pytest.fixture(scope="module")
def engine():
    return engine_for("hybrid", overlaps=True, speculation="mtp", max_num_batched_tokens=90)


def filtered(logprobs, sampling):
    warpers = [
        generation.TemperatureLogitsWarper(sampling.temperature),
        generation.TopKLogitsWarper(sampling.top_k or TOKEN_COUNT),
        generation.TopPLogitsWarper(sampling.top_p),
        generation.MinPLogitsWarper(sampling.min_p),
    ]
    return generation.LogitsProcessorList(warpers)(None, logprobs[None, :TOKEN_COUNT])[0].softmax(0)


@pytest.mark.parametrize(
    "settings", [{"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.2}, {"top_k": 8, "top_p": 0.7}], ids=str
)
def test_samples_follow_the_filtered_distribution(engine, settings):
    sampling, draws = Sampling(temperature=0.8, seed=11, **settings), 250
    replies = finish(engine, [request_for(PROMPT, 1, sampling, n=draws, logprobs=None)])
    shares = torch.bincount(torch.tensor([reply.tokens[0] for reply in replies]), minlength=TOKEN_COUNT) / draws
    expected = filtered(oracle_logprobs("hybrid", PROMPT)[-1], sampling)
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / draws).sqrt()).all()


def test_tokens_that_were_drafted_follow_the_distribution_too(engine):
    """Their mean logprob matches the distribution's. Drafts that were accepted unchecked would lower it."""
    before = engine.stats().accepted_tokens
    replies = finish(engine, [request_for(PROMPT, 30, Sampling(temperature=4.0, seed=12), n=12, logprobs=None)])
    assert engine.stats().accepted_tokens - before > 60
    rows = torch.cat([oracle_logprobs("hybrid", PROMPT + reply.tokens[:-1])[-30:] for reply in replies])
    logprobs = (rows[:, :TOKEN_COUNT] / 4).log_softmax(1)
    mean, square = ((logprobs.exp() * logprobs**power).sum(1) for power in (1, 2))
    drawn = logprobs[range(len(rows)), [token for reply in replies for token in reply.tokens]]
    error = (square - mean**2).sum().sqrt()
    assert (drawn - mean).sum().abs() < 3.5 * error < (mean - logprobs.mean(1)).sum() / 2


def test_a_seed_repeats_in_any_batch_and_no_seed_does_not(engine):
    def texts(*samplings):
        return [reply.tokens for reply in finish(engine, [request_for(PROMPT, 10, each) for each in samplings])]

    (alone,) = texts(Sampling(seed=2**64 - 1))
    other, crowded, unseeded, again = texts(Sampling(seed=0), Sampling(seed=2**64 - 1), Sampling(), Sampling())
    assert alone == crowded != other and unseeded != again


@pytest.mark.parametrize("presence, frequency, repetition", [(2, 0, 1), (0, 0.7, 1), (0, 0, 1.8), (-2, -0.5, 0.7)])
def test_penalties_count_the_right_tokens(engine, presence, frequency, repetition):
    sampling = Sampling(0, presence_penalty=presence, frequency_penalty=frequency, repetition_penalty=repetition)
    prompt = prompt_of(200)
    (reply,) = finish(engine, [request_for(prompt, 40, sampling)])
    with torch.no_grad():
        rows = oracle("hybrid")(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, -40:]
    for index, logits in enumerate(rows):
        counts = torch.bincount(torch.tensor(reply.tokens[:index], dtype=torch.long), minlength=len(logits))
        so_far = torch.tensor([prompt + reply.tokens[:index]])
        penalised = generation.RepetitionPenaltyLogitsProcessor(float(repetition))(so_far, logits[None].clone())[0]
        assert reply.tokens[index] == (penalised - frequency * counts - presence * (counts > 0))[:TOKEN_COUNT].argmax()
        assert reply.values[index] == pytest.approx(logits.log_softmax(0)[reply.tokens[index]].item(), abs=1e-3)


def test_a_bias_moves_the_choice_but_not_its_logprob_and_padding_rows_are_never_sampled(engine):
    (reply,) = finish(engine, [request_for(PROMPT, 1, Sampling(0, logit_bias={3: 90.0, TOKEN_COUNT + 1: 100.0}))])
    expected = oracle_logprobs("hybrid", PROMPT)[-1]
    assert reply.tokens == [3] and reply.values == pytest.approx([expected[3].item()], abs=1e-3)
    assert reply.logprobs[0].top_tokens == expected[:TOKEN_COUNT].topk(2).indices.tolist()


@pytest.mark.parametrize(
    "sampling", [Sampling(1e-40), Sampling(top_p=0), Sampling(top_k=1), Sampling(min_p=1)], ids=str
)
def test_extreme_settings_pick_the_best_token(engine, sampling):
    (reply,) = finish(engine, [request_for(PROMPT, 1, sampling)])
    assert reply.tokens == reply.logprobs[0].top_tokens[:1]


def test_min_tokens_holds_a_stop_token_back(engine):
    eager = Sampling(0, logit_bias={9: 100.0})
    (reply,) = finish(engine, [request_for(PROMPT, 20, eager, stop_tokens=[9], min_tokens=5)])
    assert (reply.tokens.index(9), len(reply.tokens), reply.finish) == (5, 6, "stop")


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_cover_the_prompt_across_chunks_and_when_it_is_cached(engine, max_tokens):
    prompt = prompt_of(230)
    expected = oracle_logprobs("hybrid", prompt)[range(229), prompt[1:]].tolist()
    for _ in range(2):
        (reply,) = finish(engine, [request_for(prompt, max_tokens, prompt_logprobs=1, hints=[192])])
        assert [logprob.value for logprob in reply.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
        assert (len(reply.tokens), reply.finish) == (max_tokens, "length")
