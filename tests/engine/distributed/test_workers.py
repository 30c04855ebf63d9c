"""Four ranks in four processes, over gloo. The tests share one engine, and the last of them kills it."""

import math
from itertools import count

import psutil
import pytest
import torch
from adapters import adapted_logprobs, adapter
from checkpoints import IM_END
from engines import assert_greedy, engine_for, evict_all, finish, oracle_logprobs, prompt_of, request_for
from seeing import assert_sees, picture, pictures_of, prompt_with, seeing_engine
from servers import eventually

from pagemill.engine.distributed.workers import RankLost, check_machine
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.options import Adapter
from pagemill.engine.structured_output import manager
from pagemill.engine.structured_output.grammar_state import GrammarState
from pagemill.scheduler.offloading import stores

SETTINGS = {"speculation": "mtp", "num_speculative_tokens": 2, "max_num_batched_tokens": 128, "deterministic": True}


def workers():
    commands = {each: each.as_dict(["cmdline"], [])["cmdline"] for each in psutil.Process().children()}
    return [each for each, command in commands.items() if "pagemill.engine.distributed.worker" in command]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    threads = torch.get_num_threads()
    tiers = {"kv_offloading_size": 0.1, "prefix_cache_dir": str(tmp_path_factory.mktemp("prefixes"))}
    adapters = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 32}
    engine = seeing_engine(True, tensor_parallel_size=4, **adapters, **tiers, **SETTINGS)
    yield engine
    engine.close()
    torch.set_num_threads(threads)
    assert not workers() and not torch.distributed.is_initialized()


def test_answers_scores_and_the_prefix_cache(engine):
    prompt = prompt_of(140)
    requests = [request_for(prompt, 3, hints=[128], prompt_logprobs=1), request_for(prompt_of(1), 3)]
    replies = finish(engine, requests)
    for request, reply in zip(requests, replies):
        assert_greedy("hybrid", request, reply)
    wanted = oracle_logprobs("hybrid", prompt)[range(139), prompt[1:]].tolist()
    assert [each.value for each in replies[0].prompt_logprobs] == pytest.approx(wanted, abs=1e-3)
    (again,) = finish(engine, [request_for(prompt, 3)])
    # The logprobs are bitwise equal, although the batch differs.
    assert again.cached_tokens == 128 and again.values == replies[0].values


def test_grammars_drafts_and_forks_give_one_ranks_tokens(engine, monkeypatch):
    monkeypatch.setattr(manager, "MIN_WAIT_SECONDS", 60)
    # At this temperature the noise decides each token, so drafts are accepted.
    hot = Sampling(temperature=30, seed=1, presence_penalty=1)
    requests = [request_for(prompt_of(5), 7, hot, grammar="start: /[a-z ]{500}/", stop_tokens=[IM_END], n=2)]
    requests.append(request_for(prompt_of(3), 7, hot))
    before, alone, masks, calls = engine.stats().accepted_tokens, engine_for("hybrid"), GrammarState.masks, count()
    # Some masks are late, and some are missing after a draft.
    monkeypatch.setattr(GrammarState, "masks", lambda grammar: masks(grammar)[: (9, 0, 1, 9, 9)[next(calls) % 5]])
    for reply, right in zip(finish(engine, requests), finish(alone, requests), strict=True):
        assert reply.tokens == right.tokens and reply.values == pytest.approx(right.values, abs=1e-3)
    assert engine.stats().accepted_tokens > before and engine.stats().late_masks
    alone.close()


def test_adapters_take_turns_in_a_slot(engine):
    prompt = prompt_of(9)
    for id, style in ((0, "all"), (1, "uneven"), (0, "all")):
        (reply,) = finish(engine, [request_for(prompt, 1, adapter=Adapter(id, str(adapter(style)[0])))])
        assert reply.values == pytest.approx(adapted_logprobs(style, prompt, reply.tokens), abs=1e-3)


def test_images(engine):
    prompt, images = prompt_with(prompt_of(3), picture(96, 64), prompt_of(2))
    (reply,) = finish(engine, [request_for(prompt, 3, images=images)])
    assert_sees(prompt, pictures_of(images), reply.tokens, reply.values)


def test_a_prefix_comes_back_from_the_tiers_only_if_every_rank_has_it(engine, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(stores, "EXPECTED_RATES", {"host": math.inf, "disk": math.inf})
    request = request_for(prompt_of(200, 7), 3, hints=[192])
    (fresh,) = finish(engine, [request])
    evict_all(engine)
    (loaded,) = finish(engine, [request])
    assert (loaded.cached_tokens, engine.stats().host_hits, loaded.values) == (192, 192, fresh.values)

    # Rank 0 forgets its host tier, so it asks for a load from disk, where its own files are then missing.
    engine.executor.offloader._own._tiers["host"].clear()
    evict_all(engine)
    for file in tmp_path_factory.getbasetemp().glob("prefixes*/*/*.0.kv"):
        file.unlink()
    (computed,) = finish(engine, [request])
    assert (computed.cached_tokens, computed.values) == (0, fresh.values)


def test_ranks_meet_on_loopback(engine):
    addresses = {each.laddr.ip for worker in workers() for each in worker.net_connections()}
    assert len(workers()) == 3 and addresses and addresses <= {"127.0.0.1", "::1"}


def test_what_the_machine_cannot_run_is_one_line(engine, monkeypatch):
    with pytest.raises(StartupError, match="Close the other LLM"):
        engine_for("hybrid", tensor_parallel_size=2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(StartupError, match="needs 2 GPUs, and torch sees 1"):
        check_machine(2, "cuda")


def test_a_rank_killed_in_mid_stream_ends_them_all(engine):
    _, victim, _ = everyone = workers()

    def kill(replies):
        if any(reply.tokens for reply in replies.values()) and victim.is_running():
            victim.kill()

    with pytest.raises(RankLost, match="Rank 2 was killed"):
        finish(engine, [request_for(prompt_of(3), 500)], kill)
    assert eventually(lambda: not any(each.is_running() for each in everyone))
    with pytest.raises(RankLost):
        engine.step()
