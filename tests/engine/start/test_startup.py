"""Configs, memory and limits: what the engine chooses at startup, and what it refuses with a one-line error."""

import json
from types import SimpleNamespace

import pytest
import torch
from checkpoints import CONFIG_4B, config_of
from engines import assert_greedy, engine_for, finish, options_for, prompt_of, request_for

from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint.config import parse_config, read_config
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.options import EngineOptions
from pagemill.engine.spec_decode import DraftConfig, choose_drafts
from pagemill.engine.start import warmup
from pagemill.scheduler.plan import SchedulerConfig

GIB = 2**30


@pytest.mark.parametrize(
    "change, words",
    [
        ({"model_type": "mixtral"}, "'mixtral' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rotary type 'dynamic'"),
        ({"use_sliding_window": True}, "Sliding-window"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": None}, "wrong kind"),
    ],
)
def test_an_unsupported_config_is_named(tmp_path, change, words):
    (tmp_path / "config.json").write_text(json.dumps(config_of("llama") | change))
    with pytest.raises(StartupError, match=words):
        read_config(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dummy_weights_need_only_a_config_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config_of("hybrid")), encoding=encoding)
    engine = Engine(EngineOptions(str(tmp_path), device="cpu", load_format="dummy", max_model_len=256))
    assert engine.info.speculation == "mtp" and engine.info.pool_blocks * engine.info.block_bytes <= 4 * GIB
    assert finish(engine, [request_for([1, 2], 3)])[0].finish == "length"


@pytest.mark.parametrize(
    "kind, changes, words",
    [
        ("hybrid", {"kv_cache_memory_bytes": 1000}, "Too little memory"),
        ("hybrid", {"kv_cache_memory_bytes": 2**50}, "Too little memory"),
        ("llama", {"max_model_len": 10**7}, "positions"),
        ("hybrid-untied", {"speculation": "mtp"}, "no MTP head"),
        ("llama", {"kernels": "torch", "deterministic": True}, "--deterministic needs"),
    ],
)
def test_options_that_cannot_be_met_are_refused(kind, changes, words):
    with pytest.raises(StartupError, match=words):
        Engine(options_for(kind, **changes))


def test_a_small_pool_cuts_the_context_and_says_so():
    block_bytes = engine_for("llama").info.block_bytes
    info = engine_for("llama", kv_cache_memory_bytes=4 * block_bytes).info
    assert (info.max_model_len, info.max_num_seqs) == (192, 3) and "--max-model-len" in info.warnings[0]


def test_without_a_compiler_the_engine_runs_and_says_that_it_is_slow(monkeypatch):
    from pagemill.kernels import cpu

    def unavailable(*args):
        raise cpu.Unavailable("Install g++.")

    monkeypatch.setattr(cpu, "CpuKernels", unavailable)
    engine = engine_for("llama")
    assert engine.info.kernels == "torch" and "slow path" in engine.info.warnings[0]
    assert finish(engine, [request_for([1], 2)])[0].finish == "length"


@pytest.mark.parametrize(
    "drafts, gib, log, slots",
    [("off", 9.45, 0, 156), ("mtp", 9.45, 6, 138), ("off", 60, 6, 903), ("auto", 9.45, 6, 138), ("auto", 60, 8, 827)],
)
def test_slots_of_the_4b(drafts, gib, log, slots):
    config, options = parse_config(CONFIG_4B), EngineOptions("", speculation=drafts)
    layout = sizing.choose_layout(
        config, options, 2, choose_drafts(options, config, True), sizing.SMALL_GPU, int(gib * GIB)
    )
    assert (layout.max_updates, sizing.slots_at(layout, int(gib * GIB) // layout.block_bytes, 384)) == (log, slots)


def test_a_float16_state_fits_240_sequences_of_the_4b_in_a_small_pool():
    options, pool = EngineOptions("", mamba_ssm_cache_dtype="float16"), int(9.45 * GIB)
    layout = sizing.choose_layout(parse_config(CONFIG_4B), options, 2, DraftConfig(), sizing.SMALL_GPU, pool)
    assert sizing.slots_at(layout, pool // layout.block_bytes, 384) >= 240


@pytest.mark.parametrize(
    "group, files, expected",
    [
        ("0::/", {"memory.max": "max", "memory.current": 5, "memory.stat": ""}, 8 * GIB),
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 70\nactive_file 30"}, 500),
        ("0::/a/b", {"a/memory.max": 900, "a/memory.current": 100, "a/memory.stat": "anon 1"}, 800),
        (
            "4:memory:/x",
            {"memory/memory.limit_in_bytes": 90, "memory/memory.usage_in_bytes": 10, "memory/memory.stat": ""},
            80,
        ),
    ],
)
def test_free_memory_respects_a_containers_limit(tmp_path, group, files, expected):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/meminfo": f"MemAvailable: {8 * 2**20} kB", "proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    assert memory.free_host_bytes(tmp_path) == expected


@pytest.mark.parametrize("unified, expected", [(0, 2 * GIB), (1, 90 * GIB)])
def test_on_unified_memory_the_page_cache_counts_as_free(monkeypatch, unified, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * GIB, 120 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=unified))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 90 * GIB)
    assert memory.free_bytes(torch.device("cuda")) == expected


@pytest.mark.parametrize("slots, length, tokens", [(256, 262144, 8192), (256, 512, 8192), (1, 4096, 2048), (8, 64, 8)])
def test_the_profile_runs_step_is_legal_and_as_large_as_any(slots, length, tokens):
    limits = SchedulerConfig(10**4, 25, slots, length, tokens, max_drafts=3)
    step = warmup.largest_step(limits, tokens)
    assert len(step.counts) == slots and all(0 < n <= length - start for start, n in zip(step.starts, step.counts))
    assert tokens - len(step.prefill_tokens) < sum(step.counts) <= tokens


def test_the_profile_run_leaves_no_trace():
    engine = engine_for("hybrid", speculation="mtp", max_num_seqs=3, max_num_batched_tokens=32)
    warmup.claim_step_memory(engine.runner)
    request = request_for(prompt_of(40), 6)
    assert_greedy("hybrid", request, finish(engine, [request])[0])
