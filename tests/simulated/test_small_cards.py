"""Whole models on consumer cards, with `pagemill plan` beside each start, and weights in host memory."""

import platform
import re
import shlex
from dataclasses import replace

import pytest
from engines import finish, prompt_of, request_for
from rigs import SHAPES
from seeing import picture, prompt_with
from simulated_card import Card, simulated

from pagemill.benchmarks.planner.capacity import capacity_of
from pagemill.benchmarks.planner.family import CONFIGS
from pagemill.benchmarks.planner.hardware import key_of, named_gpu
from pagemill.engine.check.shapes import drafter_for, write_config
from pagemill.engine.checkpoint.config import parse_config, read_config
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.engine import Engine
from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.start import startup, warmup
from pagemill.engine.tuning import tune
from pagemill.engine.weights import loader
from pagemill.server import plan
from pagemill.server.flags import read_settings

GIB = 2**30
FOUR_LAYERS = SHAPES["35B-A3B seeing"] | {"num_hidden_layers": 4, "vocab_size": 4096, "max_position_embeddings": 2048}
# This is enough for the embedding, the tower, the MTP head's experts and those of three layers.
THREE_LAYERS = {"quantization": "int4", "cpu_offload_gb": 1.5, "kernels": "plain", "max_num_seqs": 8}
THREE_LAYERS |= {"max_num_batched_tokens": 256}
LAYER_BYTES = 256 * 3 * 2048 * 512 * 9 // 16


@pytest.fixture
def serve(options_of, monkeypatch):
    """Starts a published size as `pagemill serve` would, without the phases that leave the memory as it is."""
    monkeypatch.setattr(tune, "tune", lambda *args: True)
    monkeypatch.setattr(warmup, "visit_kernels", lambda runner: None)
    monkeypatch.setattr(startup, "capture_graphs", lambda runner, notices: None)
    monkeypatch.setattr(warmup, "claim_step_memory", lambda runner: None)
    monkeypatch.setattr(loader, "fill_dummy", lambda *args: None)

    def started(card, size, line, as_planned=True):
        settings, _ = read_settings([*shlex.split(line), "--load-format", "dummy"], {})
        options = settings.engine_options(options_of(CONFIGS[size]).folder)
        with simulated(card):
            info = startup.start(options).info
        if not as_planned:
            return info
        config = replace(read_config(options.folder), vision=read_vision(options, print))
        planned = capacity_of(config, options, named_gpu(key_of(card.name)))
        pools = planned.limits.blocks * planned.layout.block_bytes, info.pool_blocks * info.block_bytes
        assert abs(pools[0] - pools[1]) < 0.03 * card.total_bytes
        assert planned.placement.nbytes == info.host_weight_bytes
        return info

    return started


def planned_flags(capsys, card, size):
    assert plan.main(["--gpu", card]) == 0
    return re.search(rf"^{size} +int4 .* pagemill serve (.*)$", capsys.readouterr().out, re.M)[1]


@pytest.mark.parametrize(("card", "form"), [("RTX 4060", "int8"), ("RTX 3060", None)])
def test_the_default_has_32k(serve, card, form):
    info = serve(Card(card), "4B", "")
    assert info.max_model_len >= 32_768 and info.quantization == form
    assert f"served {f'in {form}' if form else 'unquantised'}, the most precise form" in info.warnings[0]


def test_the_27b_has_64k_on_24_gb_with_the_flags_of_the_plan(serve, capsys):
    assert serve(Card("RTX 3090"), "27B", planned_flags(capsys, "rtx3090", "27B")).max_model_len >= 65_536


def test_the_35b_has_32k_on_12_gb_with_no_layer_to_spare(serve):
    info = serve(Card("RTX 3060"), "35B-A3B", "model --quantization int4")
    assert 32_768 <= info.max_model_len < 32_768 + 1.5 * LAYER_BYTES / info.block_bytes * info.block_tokens
    assert re.search(r"uses --cpu-offload-gb [\d.]+\. That keeps .* of \d+ layers in host memory", info.warnings[0])


def test_the_plan_holds_with_a_block_drafter_and_experts_in_host_memory(serve, tmp_path_factory):
    config = drafter_for(parse_config(CONFIGS["35B-A3B"]), "dflash2")
    drafter = write_config(tmp_path_factory.mktemp("drafter"), config)
    info = serve(Card("RTX 3060"), "35B-A3B", f"model --quantization int4 --draft-model {drafter}")
    assert info.speculation == "dflash" and info.host_weight_bytes and info.max_model_len >= 32_768


def test_a_named_model_is_not_quantised_and_its_warning_has_flags_that_work(serve):
    line = "model --gpu-memory-utilization 0.86"
    info = serve(Card("RTX 3060"), "4B", line)
    [flags] = re.findall(r"only [\d,]+ tokens. For a context of 32,768 tokens, add (.*)\.$", info.warnings[-1])
    assert info.quantization is None and info.max_model_len < 32_768 and "utilization" not in flags
    assert serve(Card("RTX 3060"), "4B", f"{line} {flags}").max_model_len >= 32_768


@pytest.mark.parametrize(
    ("host", "line", "message"),
    [
        (24, "model", "no pool in 11.7 GiB. For a context of 32,768 tokens, add --quantization int4.$"),
        (8, "model -q int4", "more free host memory"),
        (8, "model -q int4 --cpu-offload-gb 14", r"moves 14\.\d GiB to host memory, which has 6.0 GiB to spare"),
    ],
)
def test_too_little_host_memory_is_found_before_loading(serve, host, line, message):
    card = Card("RTX 3060", free_host_bytes=host * GIB)
    with pytest.raises(TooLittleMemory, match=message):
        serve(card, "35B-A3B", line)
    assert card.peak_bytes < GIB and not card.pinned


def test_under_wsl_the_start_keeps_within_what_the_driver_pins(serve, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    info = serve(Card("RTX 3060", most_pinned_bytes=GIB // 2), "4B", "", as_planned=False)
    assert info.max_model_len >= 32_768 and not info.host_weight_bytes and "Under WSL" in info.warnings[0]
    card = Card("RTX 3060", most_pinned_bytes=4 * GIB)
    with pytest.raises(TooLittleMemory, match=r"no pool .* Under WSL, the driver pins only 3\.8 GiB"):
        serve(card, "35B-A3B", "model -q int4")
    assert card.peak_bytes < GIB and not card.pinned


def test_loading_stops_if_another_replica_takes_the_host_memory(options_of, monkeypatch):
    card, load_model = Card("RTX 3060"), startup.load_model

    def load_beside_a_replica(*args):
        card.free_host_bytes = GIB
        return load_model(*args)

    monkeypatch.setattr(startup, "load_model", load_beside_a_replica)
    with simulated(card), pytest.raises(TooLittleMemory, match="another replica or program"):
        startup.start(options_of(FOUR_LAYERS, **THREE_LAYERS))


def test_a_model_that_fits_starts_with_the_options_that_it_was_given(start, monkeypatch):
    cards = Card("RTX 3060"), Card("RTX 3060")
    fitted = start(cards[0], kernels="plain", enforce_eager=True, quantize_to_fit=True).info
    monkeypatch.setattr(startup, "fit_to_gpu", lambda *args: None)
    plain = start(cards[1], kernels="plain", enforce_eager=True).info
    assert (fitted.pool_blocks, fitted.warnings, cards[0].pinned) == (plain.pool_blocks, [], {})
    # The first start also ran the self-test.
    assert cards[0].calls[-len(cards[1].calls) :] == cards[1].calls


def test_experts_in_host_memory_cross_the_link_once_and_inside_the_graphs(options_of):
    with simulated(Card("RTX 3060")) as card:
        engine = Engine(options_of(FOUR_LAYERS, **THREE_LAYERS))
        info, variants = engine.info, set(card.variants)
        assert (info.fallbacks, info.warnings) == ([], [])
        assert sum(card.pinned.values()) == pytest.approx(info.host_weight_bytes, rel=0.01)
        assert engine.executor.limits.sparsity.unchosen > 2 * engine.runner.model.config.sparsity.unchosen

        def over_the_link(decode, prefill):
            first = len(card.calls)
            warmup.run(engine.runner, warmup.dummy_step(decode, prefill))
            embed, *calls = (call for call in card.calls[first:] if call.host_bytes >= LAYER_BYTES // 100)
            calls = [call for call in calls if call.name != "embed"]
            assert embed.name == "embed" and all(call.in_graph for call in calls)
            assert sum(call.host_bytes for call in calls) == 3 * LAYER_BYTES
            return {call.name for call in calls}

        # The first two kernels read only the chosen experts of their tensors, as the interpreter shows.
        assert over_the_link([1], []) == {"expert_gemm"}
        assert over_the_link([1], [40]) == {"copy_experts"}
        assert over_the_link([1], [250]) == {"copy from host"}

        prompt, images = prompt_with(picture(96, 64), prompt_of(3))
        requests = [request_for(prompt_of(700), 5), request_for(prompt, 5, images=images)]
        assert {(reply.finish, len(reply.tokens)) for reply in finish(engine, requests)} == {("length", 5)}
        assert card.variants == variants, "a request met a compilation"
        assert not any(call.host_bytes for call in card.calls if call.name in ("linear", "addmm_"))


@pytest.mark.parametrize(
    ("wrong", "fallback"),
    [
        (lambda call: call.name == "copy_experts", "copy_experts"),
        (lambda call: call.name == "copy from host" and call.options["stream"] is not None, "prefetch"),
    ],
)
def test_the_self_test_covers_both_copies(options_of, monkeypatch, wrong, fallback):
    monkeypatch.setattr(warmup, "visit_kernels", lambda runner: None)
    options = options_of(FOUR_LAYERS, **THREE_LAYERS, enforce_eager=True, speculation="off", language_model_only=True)
    with simulated(Card("RTX 3060", wrong=wrong)) as card:
        executor = startup.start(options)
        first = len(card.calls)
        for tokens in (40, 256):
            warmup.run(executor.runner, warmup.dummy_step([], [tokens]))
    assert executor.info.fallbacks == [fallback] and not any(map(wrong, card.calls[first:]))


def test_steps_that_measure_more_than_their_estimate_do_not_cost_the_context(options_of, monkeypatch):
    monkeypatch.setattr(tune, "tune", lambda *args: False)
    monkeypatch.setattr(warmup, "visit_kernels", lambda runner: None)
    monkeypatch.setattr(loader, "fill_dummy", lambda *args: None)
    options, step_bytes = options_of(SHAPES["4B"] | {"num_hidden_layers": 36}, quantization="int8"), startup._step_bytes

    def context(excess, **changes):
        monkeypatch.setattr(startup, "_step_bytes", lambda *args: step_bytes(*args) + excess)
        with simulated(Card("RTX 4060")):
            return startup.start(replace(options, **changes)).info

    usual = context(0)
    excess = (usual.max_model_len - 32_768) // usual.block_tokens * usual.block_bytes + 2**26
    assert context(excess).max_model_len == 32_768 > context(excess, given=("gpu_memory_utilization",)).max_model_len
