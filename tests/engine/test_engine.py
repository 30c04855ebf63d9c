"""Cached, preempted, forked and aborted sequences, with steps committed at once and overlapped."""

import gzip
import json
import sys
from dataclasses import replace
from itertools import count

import pytest
import torch
from engines import assert_greedy, engine_for, finish, prompt_of, request_for

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.structured_output.grammar_state import GrammarState
from pagemill.scheduler.sequence import CacheState, QueueState, Sequence

BOTH_ORDERS = pytest.mark.parametrize("overlaps", [False, True])


def poisoned(engine):
    engine.runner.pool.words.fill_(torch.nan)
    return engine


def assert_nothing_held(engine):
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.kv_blocks, stats.state_blocks) == (0, 0, 0, 0)


def tight_engine(kind, overlaps, **changes):
    """Returns an engine whose pool lets three sequences start, but barely two finish."""
    info = engine_for(kind, **changes).info
    return poisoned(
        engine_for(kind, overlaps, kv_cache_memory_bytes=(3 * info.state_blocks + 8) * info.block_bytes, **changes)
    )


def crowd_out(engine, requests):
    """Runs short replies first, so that admission expects more of them and admits too many sequences."""
    finish(
        engine,
        [request_for([1 + index], 200, Sampling(0, logit_bias={2: 99.0}), stop_tokens=[2]) for index in range(60)],
    )
    replies = finish(engine, requests)
    assert engine.stats().preemptions > 0
    return replies


@BOTH_ORDERS
@pytest.mark.parametrize("kind, speculation", [("hybrid", "off"), ("hybrid", "mtp"), ("qwen3", "off")])
def test_a_cached_prefix_gives_the_logprobs_of_a_fresh_run(kind, speculation, overlaps):
    engine, shared = poisoned(engine_for(kind, overlaps, speculation=speculation)), prompt_of(150)
    finish(engine, [request_for(shared + prompt_of(30), 2, hints=[150])])
    requests = [request_for(prompt, 5) for prompt in (shared + prompt_of(70), shared[:129], shared[:128], shared[:70])]
    replies = finish(engine, requests)
    assert [reply.cached_tokens for reply in replies[:2]] == [128, 128]
    for request, reply in zip(requests, replies):
        assert_greedy(kind, request, reply)
    assert_nothing_held(engine)


@BOTH_ORDERS
@pytest.mark.parametrize("kind, speculation", [("hybrid", "off"), ("hybrid", "mtp"), ("llama", "ngram")])
def test_preempted_sequences_give_the_logprobs_of_a_fresh_run(kind, speculation, overlaps):
    engine = tight_engine(kind, overlaps, speculation=speculation)
    sampling = Sampling(0.7, seed=3, presence_penalty=1.0, repetition_penalty=1.2)
    requests = [request_for(prompt_of(50, seed), 170, sampling, prompt_logprobs=0) for seed in range(4)]
    for reply, fresh in zip(crowd_out(engine, requests), finish(engine_for(kind), requests)):
        assert (reply.tokens, len(reply.prompt_logprobs)) == (fresh.tokens, 49)
        assert reply.values == pytest.approx(fresh.values, abs=1e-3)
    assert_nothing_held(engine)


@pytest.mark.parametrize("kind, speculation", [("hybrid", "off"), ("hybrid", "mtp"), ("llama", "ngram")])
def test_with_a_host_tier_they_resume_with_the_same_bits_and_nothing_recomputed(kind, speculation):
    settings = {"speculation": speculation, "deterministic": True}
    engine = tight_engine(kind, True, kv_offloading_size=0.1, **settings)
    sampling = Sampling(0.7, seed=3, presence_penalty=1.0)
    requests = [request_for(prompt_of(50, seed), 170, sampling) for seed in range(4)]
    for reply, fresh in zip(crowd_out(engine, requests), finish(engine_for(kind, **settings), requests)):
        assert (reply.tokens, reply.values) == (fresh.tokens, fresh.values)
    assert engine.stats().recomputed_tokens == 0 < engine.stats().host_loaded_bytes
    assert_nothing_held(engine)


def test_fp8_kv_halves_a_tokens_bytes_and_keeps_the_answers_close():
    request = request_for(prompt_of(100), 6)
    plain, fp8 = (engine_for("hybrid", dtype="float16", speculation="mtp", kv_cache_dtype=kv) for kv in ("auto", "fp8"))
    assert 2 * fp8.runner.pool.layout.token_bytes == plain.runner.pool.layout.token_bytes
    (reply,) = finish(poisoned(fp8), [request])
    assert_greedy("hybrid", request, reply, tolerance=0.1)
    assert reply.values != finish(plain, [request])[0].values


@pytest.mark.parametrize(("overlaps", "state"), [(False, "auto"), (True, "auto"), (True, "float16")])
def test_deterministic_mode_gives_the_same_bits_alone_crowded_cached_drafted_and_preempted(overlaps, state):
    settings = {"deterministic": True, "dtype": "bfloat16", "max_num_batched_tokens": 128}
    settings["mamba_ssm_cache_dtype"] = state
    requests = [request_for(prompt_of(70 + seed), 150, Sampling(seed=seed), hints=[64]) for seed in range(4)]
    engine = engine_for("hybrid", **settings)
    alone = [finish(engine, [request])[0] for request in requests]
    cached = finish(engine, requests)
    assert all(reply.cached_tokens for reply in cached)
    crowded = crowd_out(tight_engine("hybrid", overlaps, speculation="mtp", **settings), requests)
    for replies in (cached, crowded):
        assert [(reply.tokens, reply.values) for reply in replies] == [(reply.tokens, reply.values) for reply in alone]


@BOTH_ORDERS
def test_choices_share_their_prompt_and_are_each_right(overlaps):
    engine = poisoned(engine_for("hybrid", overlaps, speculation="mtp", max_num_seqs=3))
    request = request_for(prompt_of(100), 4, n=5)
    for reply in finish(engine, [request]):
        assert_greedy("hybrid", request, reply)
    assert engine.stats().computed_tokens < 150
    assert_nothing_held(engine)


@BOTH_ORDERS
def test_no_output_follows_an_abort_and_the_neighbour_is_right(overlaps):
    engine = poisoned(engine_for("hybrid", overlaps))
    left, stayed = request_for(prompt_of(20), 500), request_for(prompt_of(21), 12)

    def leave(replies):
        if len(replies[left.id].tokens) == 3:
            engine.abort([left.id])

    replies = finish(engine, [left, stayed], leave)
    assert (len(replies[0].tokens), replies[0].finish) == (3, None)
    assert_greedy("hybrid", stayed, replies[1])
    engine.add(left)
    engine.abort([left.id, 10**9])
    assert finish(engine, []) == []
    assert_nothing_held(engine)


@BOTH_ORDERS
def test_nan_logits_fail_that_request_alone_and_leave_the_cache(overlaps):
    engine = engine_for("hybrid", overlaps)
    struck, spared = request_for(prompt_of(140), 30, hints=[128]), request_for(prompt_of(9), 40)

    def strike(replies):
        if len(replies[struck.id].tokens) == 2 and not replies[struck.id].finish:
            slot = engine._sequences[struck.id].scheduled.slot
            engine.runner.pool.words[int(engine.runner.tables.slots.kv_blocks[slot, 0])] = torch.nan

    failed, right = finish(engine, [struck, spared], strike)
    assert failed.finish == "error" and "finite" in failed.error
    assert_greedy("hybrid", spared, right)
    assert_greedy("hybrid", struck, finish(engine, [struck])[0])


@pytest.mark.parametrize(
    "change, words",
    [
        ({"prompt": []}, "0 tokens"),
        ({"prompt": [1] * 1024}, "1024 tokens"),
        ({"prompt": [640]}, "vocabulary"),
        ({"sampling": Sampling(logit_bias={-1: 1.0})}, "vocabulary"),
        ({"logprobs": 1025}, "logprobs"),
        ({"grammar": "{"}, ""),
    ],
)
def test_a_request_that_cannot_run_ends_with_an_error(change, words):
    good = request_for([4], 2)
    bad, right = finish(engine_for("llama"), [replace(request_for([4], 2), **change), good])
    assert bad.finish == "error" and words in bad.error
    assert_greedy("llama", good, right)


@BOTH_ORDERS
@pytest.mark.parametrize("chunked", [True, False])
def test_a_reply_ends_at_the_longest_context(overlaps, chunked):
    engine = engine_for("hybrid", overlaps, max_model_len=64, speculation="mtp", enable_chunked_prefill=chunked)
    request = request_for(prompt_of(50), 14)
    assert_greedy("hybrid", request, finish(engine, [replace(request, max_tokens=9999)])[0])


def test_only_the_scheduler_writes_to_a_sequence(monkeypatch):
    writers, classes = set(), set()

    def recording_setattr(self, name, value):
        writers.add(sys._getframe(1).f_globals["__name__"].rpartition(".")[0])
        classes.add(type(self))
        object.__setattr__(self, name, value)

    for kind in (Sequence, CacheState, QueueState):
        monkeypatch.setattr(kind, "__setattr__", recording_setattr)
    # No bitmask is there in its own step, so every constrained row is sampled late.
    calls, masks = count(), GrammarState.masks
    monkeypatch.setattr(GrammarState, "masks", lambda state: masks(state) if next(calls) % 2 else [])
    engine = engine_for("hybrid", overlaps=True, speculation="ngram")
    left = request_for(prompt_of(9), 500, n=2, prompt_logprobs=0)
    constrained = request_for(prompt_of(8), 9, min_tokens=9, stop_tokens=[2])

    def leave(replies):
        if replies[left.id].tokens:
            engine.abort([left.id, left.id + 1])

    finish(engine, [left, constrained], leave)
    assert engine.stats().late_masks
    assert writers == {"pagemill.scheduler"} and classes == {Sequence, CacheState, QueueState}


def test_a_profile_is_written_as_a_trace(tmp_path):
    engine = engine_for("llama", kernels="torch")
    with pytest.raises(RuntimeError, match="start_profile"):
        engine.stop_profile(tmp_path)
    engine.start_profile()
    finish(engine, [request_for([1], 1)])
    events = json.loads(gzip.decompress(engine.stop_profile(tmp_path / "new").read_bytes()))["traceEvents"]
    assert any(event.get("name") == "aten::linear" for event in events)


def test_the_engines_seed_repeats_a_series_of_samples():
    def series(seed):
        requests = [request_for([5, 6], 8, Sampling(temperature=30)) for _ in range(2)]
        return [reply.tokens for reply in finish(engine_for("llama", seed=seed), requests)]

    first, second = series(0)
    assert first != second and series(0) == [first, second] != series(1)
