"""Prefixes that come back from a tier give the bits that they gave before they left the pool."""

import json
import math
import os
import shutil
from dataclasses import replace

import pytest
from adapters import adapter
from checkpoints import checkpoint
from drafters import drafter
from engines import engine_for, evict_all, finish, options_for, prompt_of, request_for
from gguf_files import converted, tower, vocabulary
from safetensors.torch import load_file, save_file
from seeing import picture, prompt_with, seeing_engine, sighted

from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.options import Adapter
from pagemill.scheduler.offloading import loads, stores

PROMPT = prompt_of(200)


@pytest.fixture(autouse=True)
def copies_are_quick(monkeypatch):
    """These tiny models compute a prefix about as quickly as it is copied."""
    monkeypatch.setattr(stores, "EXPECTED_RATES", {"host": math.inf, "disk": math.inf})
    monkeypatch.setattr(loads, "BRIEF_SECONDS", math.inf)


def ask(engine, prompt=PROMPT, **fields):
    (reply,) = finish(engine, [request_for(prompt, 8, hints=[len(prompt)], **fields)])
    assert reply.finish == "length", reply.error
    return reply.cached_tokens, reply.values


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("hybrid", {"speculation": "mtp", "dtype": "bfloat16", "kv_cache_dtype": "fp8"}), ("qwen3", {})],
    ids=["hybrid, MTP and FP8 KV", "dense"],
)
def test_a_prefix_returns_from_each_tier_until_a_reset(tmp_path, kind, changes):
    settings = {"deterministic": True, "kv_offloading_size": 0.05, "prefix_cache_dir": str(tmp_path), **changes}
    engine = engine_for(kind, True, **settings)
    _, values = ask(engine)
    evict_all(engine)
    assert ask(engine) == (192, values) and engine.stats().host_hits == 192

    engine = engine_for(kind, **settings, max_num_seqs=3)
    assert ask(engine, cache_salt="other")[0] == 0
    assert ask(engine) == (192, values) and engine.stats().disk_hits == 192
    evict_all(engine)
    assert ask(engine) == (192, values) and engine.stats().host_hits == 192
    engine.scheduler.reset_prefix_cache()
    finish(engine, [])
    assert not list(tmp_path.rglob("*.kv")) and engine.stats().host_bytes == engine.stats().disk_bytes == 0
    assert ask(engine) == (0, values)


def test_a_block_drafters_kv_comes_back_with_the_targets():
    folder = str(drafter("dflash"))
    engine, seen = engine_for("hybrid", speculation="dflash", draft_model=folder, kv_offloading_size=0.05), []
    forward = engine.executor.forward

    def recording(step):
        launched = forward(step)
        if step.decode_rows:
            seen.append(launched.upload.batch.token.tolist())
        return launched

    engine.executor.forward = recording
    ask(engine)
    drafts = seen[:]
    evict_all(engine)
    assert ask(engine)[0] == 192 and seen == drafts + drafts and len(drafts[0]) > 2


def test_images_and_adapters_are_part_of_the_key(tmp_path):
    settings = {"deterministic": True, "enable_lora": True, "prefix_cache_dir": str(tmp_path)}
    tuned = Adapter(0, str(adapter("all")[0]))

    def about(engine, seed, **fields):
        prompt, images = prompt_with(picture(96, 64, seed), PROMPT[:100])
        return ask(engine, prompt, images=images, **fields)

    _, values = about(seeing_engine(**settings), 1, adapter=tuned)
    engine = seeing_engine(**settings)
    assert about(engine, 1)[0] == about(engine, 2, adapter=tuned)[0] == 0
    assert about(engine, 1, adapter=replace(tuned, id=5)) == (64, values)


def test_full_tiers_stay_within_their_limits_and_keep_whole_prefixes(tmp_path):
    info = engine_for("hybrid").info
    limit = int(3.5 * (info.state_blocks + 1) * info.block_bytes)
    sizes = {"kv_offloading_size": limit / 2**30, "prefix_cache_size": limit / 2**30}
    engine = engine_for("hybrid", prefix_cache_dir=str(tmp_path), **sizes)
    for seed in range(30):
        ask(engine, prompt_of(70, seed))
        on_disk = sum(file.stat().st_size for file in tmp_path.rglob("*.kv"))
        assert 0 < engine.stats().host_bytes <= limit and on_disk == engine.stats().disk_bytes <= limit
    evict_all(engine)
    assert [ask(engine, prompt_of(70, seed))[0] for seed in (29, 28, 27, 0)] == [64, 64, 64, 0]


def test_a_damaged_file_is_computed_and_written_again(tmp_path):
    engine = engine_for("hybrid", deterministic=True, prefix_cache_dir=str(tmp_path))
    _, values = ask(engine)
    file = min(tmp_path.rglob("*.kv"), key=os.path.getsize)
    file.write_bytes(file.read_bytes()[::-1])
    for cached in (0, 192):
        evict_all(engine)
        assert ask(engine) == (cached, values)


def options_with_disk(tmp_path, folder, **changes):
    return replace(options_for("qwen3", prefix_cache_dir=str(tmp_path), **changes), folder=str(folder))


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_other_weights_or_another_layout_miss_even_with_the_same_file_times(tmp_path, quantization):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    options = options_with_disk(tmp_path, folder, quantization=quantization)
    assert [ask(Engine(options))[0] for _ in range(2)] == [0, 192]
    assert ask(Engine(replace(options, dtype="float16")))[0] == 0

    for file in folder.glob("*.safetensors"):
        before = file.stat()
        # Doubled weights have the same codes once quantised, and only their scales differ.
        tensors = {name: tensor * 2 for name, tensor in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert file.stat().st_size == before.st_size
    assert ask(Engine(options))[0] == 0


def test_a_config_that_is_edited_in_the_hubs_cache_is_a_miss(tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "snapshots" / ("a" * 40))
    options = options_with_disk(tmp_path, folder)
    assert [ask(Engine(options))[0] for _ in range(2)] == [0, 192]
    config = json.loads((folder / "config.json").read_text())
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": yarn, "rope_scaling": yarn}))
    assert ask(Engine(options))[0] == 0


def test_another_mmproj_file_is_a_miss(tmp_path):
    file = converted("hybrid").changed(vocabulary(sighted())).write(tmp_path / "model.gguf")
    prompt, images = prompt_with(picture(96, 64), PROMPT[:100])

    def cached_tokens():
        engine = Engine(options_with_disk(tmp_path, fetch(str(file), images=True)))
        return ask(engine, prompt, images=images)[0]

    eyes = tower()
    eyes.write(tmp_path / "mmproj-F32.gguf")
    assert [cached_tokens(), cached_tokens()] == [0, 64]
    eyes.changed(tensors={"mm.2.weight": -eyes.tensors["mm.2.weight"]}).write(tmp_path / "mmproj-F32.gguf")
    assert cached_tokens() == 0


@pytest.mark.parametrize(("deterministic", "cached"), [(False, 192), (True, 0)])
def test_what_changes_only_the_rounding_is_a_miss_in_deterministic_mode(tmp_path, deterministic, cached):
    settings = {"deterministic": deterministic, "prefix_cache_dir": str(tmp_path)}
    ask(engine_for("qwen3", **settings))
    assert ask(engine_for("qwen3", enable_lora=True, **settings))[0] == cached


def test_the_tiers_are_off_on_a_cpu_and_impossible_ones_are_refused(tmp_path):
    assert engine_for("qwen3").executor.offloader is None
    with pytest.raises(StartupError, match="--kv-offloading-size asks for"):
        engine_for("qwen3", kv_offloading_size=1e6)
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--prefix-cache-dir .* cannot be used"):
        engine_for("qwen3", prefix_cache_dir=str(tmp_path / "file"))
