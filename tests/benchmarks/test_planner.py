import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from checkpoints import CONFIG_4B
from seeing import spec

from pagemill.benchmarks.planner import cli, probe
from pagemill.benchmarks.planner.capacity import capacity_of, fitter_for
from pagemill.benchmarks.planner.family import NVFP4
from pagemill.benchmarks.planner.hardware import Hardware, named_gpu, precision_of
from pagemill.engine.check.shapes import QWEN_27B, QWEN_35B_A3B, drafter_for, write_config
from pagemill.engine.checkpoint.config import parse_config
from pagemill.engine.errors import StartupError
from pagemill.engine.models.sizes import predicted_sizes
from pagemill.engine.options import EngineOptions
from pagemill.engine.start import driver
from pagemill.scheduler.cost import CostModel, Load
from pagemill.server.plan import main

CONFIG = parse_config(CONFIG_4B)
PLAIN = EngineOptions("", speculation="off")
SHORT = ["--max-num-seqs", "8", "--output-tokens", "8"]


def weight_bytes(config, quantization):
    return predicted_sizes(config, precision_of(config, quantization)).loaded(False, None, 2).total


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG_4B))
    return str(tmp_path)


def test_the_4b_has_its_known_sizes_and_floor():
    capacity = capacity_of(CONFIG, PLAIN, named_gpu("a10g"))
    assert capacity.weights == pytest.approx(8.41e9, rel=0.005)
    assert capacity.layout.block_bytes == 2 * 2**20
    assert 1 / capacity.model.work(Load()).seconds(capacity.hardware) == pytest.approx(57, abs=0.5)
    assert capacity.model.work(Load(prompt_tokens=1)).flops == pytest.approx(7.1e9, rel=0.02)
    pool = capacity.limits.blocks * capacity.layout.block_bytes
    assert capacity.weights + capacity.scratch + pool == pytest.approx(0.9 * capacity.hardware.memory, rel=0.001)


def test_a_vision_tower_takes_its_room_from_the_pool():
    blind, seeing = (capacity_of(replace(CONFIG, vision=each), PLAIN, named_gpu("a10g")) for each in (None, spec()))
    assert seeing.weights > blind.weights and seeing.scratch > blind.scratch
    assert seeing.limits.blocks < blind.limits.blocks


def test_a_quantised_checkpoint_keeps_its_head_in_16_bits():
    stored = replace(CONFIG, quantization={"quant_method": "gptq", "bits": 4})
    head = CONFIG.vocab_size * CONFIG.hidden_size
    assert weight_bytes(stored, None) - weight_bytes(CONFIG, "int4") == pytest.approx(head * (2 - 0.5625))


@pytest.mark.parametrize(
    ("flag", "stored"),
    [("fp8", None), (None, {"quant_method": "fp8"}), (None, {"weights": {"num_bits": 8, "type": "float"}})],
)
def test_a_mixture_stores_every_expert_and_reads_those_that_its_tokens_choose(flag, stored):
    config = replace(parse_config(QWEN_35B_A3B), quantization=stored)
    capacity = capacity_of(config, replace(PLAIN, quantization=flag), named_gpu("h100"))
    one, some, prompt = (capacity.model.work(Load(decode_rows=rows)).weight_bytes for rows in (1, 16, 2048))
    expert = 40 * 3 * 2048 * 512
    assert (capacity.weights, one) == pytest.approx((35.7e9, 3.45e9), rel=0.01)
    assert (some - one, prompt - one) == pytest.approx((94 * expert, 248 * expert), rel=0.01)


def test_fp8_kv_halves_a_long_context(folder, capsys):
    plain, fp8 = (capacity_of(CONFIG, replace(PLAIN, kv_cache_dtype=kv), named_gpu("l4")) for kv in ("auto", "fp8"))
    assert [each.model.work(Load(context=1)).pool_bytes for each in (plain, fp8)] == [32768, 16384]
    assert fp8.limits.blocks // 2 == pytest.approx(plain.limits.blocks, rel=0.002)
    assert main([folder, "--gpu", "l4", "--speculation", "off", "--kv-cache-dtype", "fp8", *SHORT]) == 0
    assert "blocks of 1.00 MiB" in capsys.readouterr().out


def test_yarn_lets_a_million_tokens_be_planned(folder, capsys):
    yarn = json.dumps({"rope_parameters": {"rope_type": "yarn", "factor": 4}})
    assert main([folder, "--gpu", "h100", "--hf-overrides", yarn, "--max-model-len", "1010000", *SHORT]) == 0
    assert re.search(r"longest context +1,010,000 tokens", capsys.readouterr().out)


def test_offline_throughput_matches_the_arithmetic_and_the_knee_lies_below_it():
    simulation = capacity_of(CONFIG, replace(PLAIN, max_num_seqs=16), named_gpu("a10g")).simulation(100, 20)
    simulation = replace(simulation, step_seconds=CostModel(Load(0.02, 0.001, prompt_tokens=1e-4)).seconds)
    alone, offline = simulation.run(1), simulation.run(160)
    assert (alone.ttft, alone.e2e) == pytest.approx((0.03, 0.03 + 19 * 0.021))
    assert offline.requests_per_second == pytest.approx(1 / (20 * 0.02 / 16 + 19 * 0.001 + 0.01), rel=0.03)
    rate, outcome = simulation.knee(160, alone, offline)
    assert 0.7 * offline.requests_per_second < rate < offline.requests_per_second and outcome.e2e <= 3 * alone.e2e


def test_a_named_gpu_needs_neither_weights_nor_torch(folder):
    code = "import sys; sys.modules['torch'] = None; from pagemill.server.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "plan", folder, "--gpu", "A10G", *SHORT]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.startswith("Predictions") and "with the MTP head" in output
    assert re.search(r"TPOT floor +17\.5 ms", output) and re.search(r"knee +[\d.]+ requests/s", output)


def test_a_block_drafter_adds_its_weights_its_full_layer_and_its_ring(tmp_path):
    """The published drafter has 634 million parameters, and its projections to keys and values are held twice."""
    mtp = replace(PLAIN, speculation="auto", num_speculative_tokens=15)
    both = replace(mtp, draft_model=write_config(tmp_path, drafter_for(CONFIG, "dflash")))
    without, with_drafter = (capacity_of(CONFIG, options, named_gpu("h100")) for options in (mtp, both))
    assert with_drafter.weights - without.weights == pytest.approx(2 * (634.4e6 + 31.5e6), rel=0.001)
    assert with_drafter.layout.block_bytes - without.layout.block_bytes == 64 * 4096
    assert with_drafter.layout.ring_blocks * with_drafter.layout.block_bytes == pytest.approx(83 * 2**20, rel=0.01)


def test_a_float16_state_takes_fewer_blocks(folder, capsys):
    assert main([folder, "--gpu", "l4", "--speculation", "off", "--mamba-ssm-cache-dtype", "float16", *SHORT]) == 0
    assert "14 blocks of state" in capsys.readouterr().out


def test_sizes_are_read_as_serve_reads_them(folder, capsys):
    assert main([folder, "--gpu", "h100", "--prompt-tokens", "1k", "--max-model-len", "32K", *SHORT]) == 0
    assert re.search(r"longest context +32,768 tokens.* 1,000 tokens in", capsys.readouterr().out, re.S)


def test_the_config_file_of_serve_gives_the_same_plan_as_flags(folder, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(f"model: {folder}\nquantization: int4\nport: 9\n")
    plans = []
    for flags in (["--config", str(tmp_path / "c.yaml")], [folder, "-q", "int4"], [folder]):
        assert main(["--gpu", "l4", *flags, *SHORT]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1] != plans[2]


def test_a_custom_card_is_planned_as_a_listed_one_with_its_figures(folder, capsys):
    plans = []
    for card in ("--gpu a10g", "--gpu-memory 22GiB --gpu-bandwidth 600 --gpu-tflops 70", "--gpu a10g --gpu-memory 48G"):
        assert main([folder, *card.split(), *SHORT]) == 0
        plans.append(capsys.readouterr().out.split("\n", 1))
    assert plans[0][1] == plans[1][1] and "of 48.00 GiB" in plans[2][1]
    assert "a card of 48 GiB, 600 GB/s and 70 TFLOP/s" in plans[2][0]


def test_without_a_gpu_it_measures_this_machine(folder, monkeypatch, capsys):
    small = {key: 1 for key in probe.SHAPE if key.endswith("heads")} | {"hidden_size": 64, "intermediate_size": 64}
    monkeypatch.setattr(probe, "SHAPE", probe.SHAPE | small)
    monkeypatch.setattr(probe, "ROWS", 2)
    monkeypatch.setattr(probe.memory, "free_bytes", lambda device: 32 * 2**30)
    assert main([folder, *SHORT]) == 0
    output = capsys.readouterr().out
    assert "measured just now" in output and re.search(r"pool +4\.00 GiB", output)


def test_the_probe_recovers_the_rates_that_made_its_times():
    truth = Hardware("synthetic", False, 0, 40e9, 15e9, 300e9)
    model = capacity_of(CONFIG, PLAIN, named_gpu("h100")).model
    loads = [Load(decode_rows=1), Load(prefill_rows=1, prompt_tokens=256), Load(decode_rows=32)]
    steps = [(work, work.seconds(truth)) for work in map(model.work, loads)]
    found = probe.fit(replace(truth, bandwidth=90e9, pool_bandwidth=90e9, flops=math.inf), *steps)
    assert (found.bandwidth, found.pool_bandwidth, found.flops) == pytest.approx((40e9, 15e9, 300e9), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu-memory-utilization", "0.3"], "leaves no pool"),
        (["--max-num-seqs", "1G"], "steps and graphs .* Try a lower --max-num-seqs"),
        (["--gpu-memory-utilization", "nan"], "--gpu-memory-utilization should be"),
        (["--kv-cache-memory-bytes", "20GiB"], "does not fit"),
        (["--prompt-tokens", "300000"], "longest context"),
    ],
)
def test_what_cannot_fit_is_one_message(folder, flags, message):
    with pytest.raises(StartupError, match=message):
        main([folder, "--gpu", "l4", *flags])


@pytest.mark.parametrize("flags", ["--gpu a11", "--output-tokens 0", "--gpu-memory 48", "--gpu-tflops 70"])
def test_a_bad_flag_is_named(folder, flags, capsys):
    with pytest.raises(SystemExit):
        main([folder, *flags.split()])
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_two_cards_hold_what_one_cannot(tmp_path, capsys):
    config, card = parse_config(QWEN_27B), named_gpu("rtx4090")
    with pytest.raises(StartupError, match="--tensor-parallel-size"):
        capacity_of(config, replace(PLAIN, quantization="fp8"), card)
    two = capacity_of(config, replace(PLAIN, quantization="fp8", tensor_parallel_size=2), card)
    assert two.weights == weight_bytes(config, "fp8") // 2 and two.layout.kv_heads == 2
    load = Load(decode_rows=1)
    assert 129 * 25e-6 < two.step_seconds(load) - two.model.work(load).seconds(card) < 0.004
    assert main([write_config(tmp_path, QWEN_27B), "--gpu", "h100", "-tp", "2", *SHORT]) == 0
    assert "2 ranks, joined by NVLink (assumed" in capsys.readouterr().out


def table(capsys, *flags):
    assert main(list(flags)) == 0
    heading, _, _, _, _, *rows = capsys.readouterr().out.splitlines()
    return heading, {tuple(re.split(r"  +", row)[:2]): re.split(r"  +", row)[2:] for row in rows}


def test_with_no_model_it_lists_what_fits_the_local_card(monkeypatch, capsys):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**23, "SC_PAGE_SIZE": 2**12}.get)
    monkeypatch.setattr(driver, "query", lambda fields: ["NVIDIA GeForce RTX 4060 Ti", "8188", "3", "8"])
    heading, rows = table(capsys)
    assert "RTX 4060 Ti, with 7.65 GiB" in heading and ("4B", "bfloat16") not in rows
    assert rows["4B", "int8"][-1] == "pagemill serve Qwen/Qwen3.5-4B --quantization int8"
    assert all(int(context.replace(",", "")) >= 32_768 for context, *_ in rows.values())
    # Eight lanes of PCIe 3 carry 6.4 GB/s, and a token reads about 0.47 GB of experts.
    assert 10 <= int(rows["35B-A3B", "GGUF Q4_K_M"][1]) <= int(rows["35B-A3B", "int4"][1]) <= 14
    # This machine has 32 GiB of host memory, and int8 would pin 33.
    assert ("35B-A3B", "int8") not in rows and ("35B-A3B", "int8") in table(capsys, "--gpu", "rtx4060")[1]


@pytest.mark.parametrize("value", ["awq", "auto"])
def test_with_no_model_a_quantization_must_name_one_format(value):
    with pytest.raises(StartupError, match=f"--quantization {value} needs a model"):
        main(["--gpu", "rtx3060", "-q", value])


@pytest.mark.parametrize("host_gib", [16, 16.2, 16.4])
def test_the_amount_in_host_memory_stays_right_when_the_mtp_head_is_left_out(host_gib):
    """The head's experts have 16 bits here, so they are no whole number of the other layers."""
    card = replace(named_gpu("rtx4060"), memory=5 * 2**30)
    fitter = fitter_for(parse_config(QWEN_35B_A3B), card, NVFP4, host_gib * 2**30)
    fitted = fitter.fitted(EngineOptions(""))
    pinned_gib = fitter.estimate(fitted).placement.nbytes / 2**30
    assert fitted.speculation == "ngram" and pinned_gib <= host_gib
    assert pinned_gib == pytest.approx(fitted.cpu_offload_gb, abs=0.01)


def test_with_no_model_and_no_card_it_asks_for_one(monkeypatch):
    monkeypatch.setattr(driver, "query", lambda fields: [])
    monkeypatch.setattr(cli, "nvidia_present", lambda: False)
    with pytest.raises(StartupError, match="Name one with --gpu"):
        main([])


def test_a_flag_that_was_given_is_kept_and_never_advised(capsys, tmp_path):
    given = "-q int4 --gpu-memory-utilization 0.9 --max-num-batched-tokens 2048 --speculation auto"
    _, rows = table(capsys, "--gpu", "RTX 3090", *given.split())
    assert {form for _, form in rows} == {"int4"}
    for *_, command in rows.values():
        assert set(command.partition(given)[2].split()[::2]) <= {"--cpu-offload-gb"} and given in command
    with pytest.raises(StartupError, match=r"no pool .* A context of 32,768 tokens needs a smaller model"):
        main([write_config(tmp_path, QWEN_27B), "--gpu", "rtx3060", *given.split()])


def test_a_plan_says_what_the_start_gives_up_and_how_to_get_more(capsys, tmp_path):
    flags = [write_config(tmp_path, QWEN_35B_A3B), "--gpu", "rtx3060", "-q", "int4", *SHORT]
    assert main(flags) == 0
    output = capsys.readouterr().out
    assert re.search(r"in host memory .* routed experts of \d+ layers\n +the start chooses +--cpu-offload-gb", output)
    assert main(flags + re.search(r"For a context of 65,536 tokens, add (.*)\.\n", output)[1].split()) == 0
    assert int(re.search(r"longest context +([\d,]+)", capsys.readouterr().out)[1].replace(",", "")) >= 65_536
