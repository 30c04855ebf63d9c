"""The whole start, and then requests, as they run on each kind of card."""

from dataclasses import replace
from itertools import product

import pytest
from block_cases import as_q4_k_m
from engines import finish, prompt_of, request_for
from rigs import SHAPES
from seeing import picture, prompt_with
from simulated_card import Card, simulated

from pagemill.engine.check.shapes import drafter_for, write_config
from pagemill.engine.checkpoint.config import parse_config
from pagemill.engine.engine import Engine
from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.runner.inputs import NewSequence
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import startup, warmup

FOUR_LAYERS = {"num_hidden_layers": 4}
FEW_ROWS = {"max_num_seqs": 32}


def our_kernels_win(call):
    is_wide = call.options.get("TOKENS") == 16 if call.name == "deltanet_replay" else call.options.get("Q_ROWS") == 64
    if is_wide:
        return 1e-7
    if call.name in ("linear", "addmm_"):
        return 1e-4
    if call.name in ("weight_only_gemm", "_scaled_mm", "deltanet_replay"):
        return 1e-6
    return 0.8e-5 if call.pdl else 1e-5


@pytest.mark.parametrize(
    ("name", "config", "changes"),
    [
        ("H100", SHAPES["4B"], {}),
        ("A10G", SHAPES["4B"] | FOUR_LAYERS, {"quantization": "int4", "enable_lora": True, **FEW_ROWS}),
        ("L4", SHAPES["4B seeing"] | FOUR_LAYERS, {"quantization": "fp8", "kv_cache_dtype": "fp8", **FEW_ROWS}),
        ("RTX 5090", SHAPES["35B-A3B"] | FOUR_LAYERS, {"quantization": "fp8", "enable_lora": True, **FEW_ROWS}),
    ],
    ids=["H100", "A10G, int4 and adapters", "L4, FP8 and images", "RTX 5090, experts and adapters"],
)
def test_a_start_and_requests(options_of, name, config, changes):
    with simulated(Card(name, seconds=our_kernels_win)) as card:
        engine = Engine(options_of(config, **changes))
        info, variants, replays = engine.info, set(card.variants), card.replays
        assert (info.device, info.kernels, info.fallbacks, info.warnings) == ("cuda", "triton", [], [])
        assert list(info.phases)[2:4] == ["autotuning", "self-test"] and any(" won, " in x for x in info.autotuning)

        penalised = Sampling(top_k=20, top_p=0.9, presence_penalty=1)
        requests = [request_for(prompt_of(length), 5, logprobs=None) for length in (1, 40, 700, 3000)]
        requests.append(request_for(prompt_of(9), 5, penalised))
        if "vision_config" in config:
            prompt, images = prompt_with(picture(96, 64), prompt_of(3))
            requests.append(request_for(prompt, 5, images=images))
        assert {(reply.finish, len(reply.tokens)) for reply in finish(engine, requests)} == {("length", 5)}
        if "enable_lora" in changes:
            step = warmup.dummy_step([1, 4], [70])
            step.admitted[0] = NewSequence(0, 0, warmup.GREEDY, adapter=1, extra_targets=True)
            warmup.run(engine.runner, step)
        assert card.replays > replays and card.variants == variants, "a request met a compilation"
        assert 0.7 * card.total_bytes < card.peak_bytes <= 0.9 * card.total_bytes


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [("H100", "dflash", {}), ("L4", "dflash2", {"quantization": "fp8", "kernels": "plain", "speculation": "dflash"})],
)
def test_a_start_with_a_block_drafter(options_of, tmp_path_factory, name, kind, changes):
    config = SHAPES["4B"] | FOUR_LAYERS
    drafter = drafter_for(parse_config(config), kind)
    drafter["layer_types"] = drafter["layer_types"][-2:]
    changes = changes | {"draft_model": write_config(tmp_path_factory.mktemp(kind), drafter)}
    with simulated(Card(name, seconds=our_kernels_win)) as card:
        engine = Engine(options_of(config, max_num_seqs=8, max_model_len=8192, **changes))
        variants, replays = set(card.variants), card.replays
        assert (engine.info.speculation, engine.info.fallbacks, engine.info.warnings) == ("dflash", [], [])
        requests = [request_for(prompt_of(length), 20, logprobs=None) for length in (5000, *range(1, 8))]
        assert {(reply.finish, len(reply.tokens)) for reply in finish(engine, requests)} == {("length", 20)}
        assert engine.stats().draft_tokens and card.replays > replays and card.variants == variants
        assert card.peak_bytes <= 0.9 * card.total_bytes
        if name == "H100":
            tuning = engine.runner.kernels.tuning
            assert (tuning.replay_from, tuning.wide_replay_until, tuning.wide_attention_until) == (1, 32, 256)
            assert {key.drafter for key in engine.runner.draft_graphs} == {"dflash", "mtp"}
            for drafter, count, skip_rare in product(engine.runner.drafters, (2, 8, 16), (False, True)):
                step = replace(warmup.dummy_step([count] * 2, []), drafter=drafter, skip_rare=skip_rare)
                warmup.run(engine.runner, step)
            assert card.variants == variants


@pytest.mark.parametrize(("name", "shape"), [("A10G", "4B"), ("H100", "35B-A3B")])
def test_a_start_with_gguf_blocks(options_of, name, shape):
    config = SHAPES[shape] | FOUR_LAYERS | {"vocab_size": 4096} | ({} if shape == "4B" else {"num_experts": 16})
    with simulated(Card(name, seconds=our_kernels_win)) as card, as_q4_k_m():
        engine = Engine(options_of(config, max_num_seqs=8, max_num_batched_tokens=1024))
        variants, replays = set(card.variants), card.replays
        assert (engine.info.fallbacks, engine.info.warnings) == ([], [])
        requests = [request_for(prompt_of(length), 5, logprobs=None) for length in (1, 40, 700)]
        assert {(reply.finish, len(reply.tokens)) for reply in finish(engine, requests)} == {("length", 5)}
        assert card.replays > replays and card.variants == variants
        assert "block_gemm" in {call.name for call in card.calls}


def test_a_second_start_neither_times_nor_tests(start):
    first, second = (start(Card("RTX 5090", seconds=our_kernels_win)) for _ in range(2))
    assert second.runner.kernels.tuning == first.runner.kernels.tuning and second.runner.kernels.tuning.gemms
    assert "self-test" in first.info.phases and "self-test" not in second.info.phases
    assert len(second.info.autotuning) == len(first.info.autotuning) > 0
    assert all(line.endswith("won at an earlier start") for line in second.info.autotuning)
    assert "self-test" in start(Card("RTX 5090"), deterministic=True).info.phases


def test_plain_kernels_have_no_table_no_autotuning_and_no_pdl(start):
    card = Card(seconds=our_kernels_win)
    executor = start(card, kernels="plain")
    runner, info = executor.runner, executor.info
    assert (info.kernels, info.fallbacks, runner.kernels.tuning.gemms) == ("plain", [], {})
    assert "autotuning" not in info.phases and "self-test" in info.phases
    assert any("drafts serially" in line and "--kernels plain" in line for line in info.autotuning)
    assert runner.forward_graphs and not any(call.pdl for call in card.calls)


def test_enforce_eager_captures_nothing_after_autotuning(start):
    card = Card()
    assert not start(card, kernels="plain", enforce_eager=True).info.fallbacks and not card.graphs


def test_a_mixed_step_with_drafts_for_over_1024_rows(options_of, monkeypatch):
    monkeypatch.setattr(warmup, "host_bound_tokens", lambda runner: 4096)
    config = SHAPES["4B"] | FOUR_LAYERS | {"vocab_size": 4096}
    options = options_of(config, max_num_seqs=1100, num_speculative_tokens=1, kernels="plain")
    with simulated(Card()) as card:
        runner, replays = startup.start(options).runner, card.replays
        warmup.run(runner, warmup.dummy_step([2] * 1030, [5]))
    assert card.replays == replays + 1  # The forward pass has a graph, and the drafter runs eagerly.


def test_the_profile_run_reaches_the_longest_context(start, monkeypatch):
    forward, starts = Runner.forward, []
    monkeypatch.setattr(Runner, "forward", lambda self, step: starts.extend(step.starts) or forward(self, step))
    assert start(Card(), kernels="plain").limits.max_length - 1 == max(starts)


def test_weights_that_do_not_fit_are_refused(options_of):
    with simulated(Card("L4")), pytest.raises(TooLittleMemory, match="--quantization int4"):
        startup.start(options_of(SHAPES["27B"]))
