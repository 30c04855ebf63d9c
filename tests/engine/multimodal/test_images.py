"""The vision tower and M-RoPE against transformers, under chunking, drafts, forks, caching and preemption."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from engines import assert_greedy, engine_for, finish, prompt_of, request_for
from safetensors.torch import load_file, save_file
from seeing import (
    PROCESSOR,
    assert_sees,
    picture,
    pictures_of,
    processor,
    prompt_with,
    seeing_engine,
    seeing_oracle,
    sighted,
    spec,
)
from torch.profiler import ProfilerActivity, profile

from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.models import vision_spec
from pagemill.engine.multimodal.tower import Encoding
from pagemill.engine.options import EngineOptions
from pagemill.scheduler.plan import SchedulerConfig

WIDE, TALL = picture(384, 224, 1), picture(96, 288, 2)
TEXT_ONLY = "The model is served as text only"


@pytest.fixture(scope="module")
def engine():
    return seeing_engine(True, speculation="mtp", max_num_batched_tokens=40)


def asking(*parts, max_tokens=6, **fields):
    prompt, images = prompt_with(*parts)
    return request_for(prompt, max_tokens, images=images, **fields)


def check(request, reply):
    assert len(reply.tokens) == request.max_tokens, reply.error
    assert_sees(request.prompt, pictures_of(request.images), reply.tokens, reply.values)


def encode(tower, image):
    encoding = Encoding(tower, torch.from_numpy(np.array(image)))
    while not encoding.finished:
        encoding.advance(1)
    return encoding.embeddings


@pytest.mark.parametrize("size", [(128, 32), (32, 160), (1600, 64), (416, 352)])
def test_the_tower_gives_transformers_embeddings(engine, size):
    inputs = processor()(images=[picture(*size)], return_tensors="pt")
    wanted = seeing_oracle().model.visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    torch.testing.assert_close(encode(engine.runner.images.tower, picture(*size)), wanted, atol=2e-4, rtol=0)


def test_the_tower_keeps_within_the_memory_that_is_set_aside(engine, monkeypatch):
    monkeypatch.setitem(vision_spec.PIECE_BOUNDS, "cpu", (32, 2**17))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        encode(engine.runner.images.tower, picture(512, 512))
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    peak = np.cumsum([nbytes for _, nbytes in events]).max()
    assert peak < spec().peak_bytes(256, 256, "cpu", 4) < 2 * peak


def test_the_pool_leaves_room_for_images(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**28)
    seeing, blind = (seeing_engine(kv_cache_memory_bytes=None, language_model_only=off) for off in (False, True))
    assert seeing.info.pool_blocks < blind.info.pool_blocks and seeing.info.weight_bytes > blind.info.weight_bytes


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
def test_positions_hold_through_chunks_drafts_and_forks_beside_text(kernels):
    engine = seeing_engine(True, kernels=kernels, speculation="mtp", max_num_batched_tokens=40)
    # At this temperature the noise decides each token, so drafts are accepted.
    hot = Sampling(temperature=30, seed=1)
    two, text = asking(prompt_of(5), WIDE, TALL, prompt_of(9), sampling=hot, n=2), request_for(prompt_of(30), 20)
    replies = finish(engine, [text, two])
    assert_greedy("hybrid", text, replies[0])
    for reply in replies[1:]:
        check(two, reply)
    assert engine.stats().accepted_tokens and engine.stats().encoded_images == 2


def test_drafts_have_the_mrope_offsets_of_the_tokens_that_they_follow(engine, monkeypatch):
    seen, mtp = [], type(engine.runner.drafters["mtp"])
    call = mtp.forward
    monkeypatch.setattr(mtp, "forward", lambda *args: seen.append(args[-1].batch) or call(*args))
    finish(engine, [asking(WIDE, prompt_of(3))])
    live = [batch for batch in seen if batch.count[0]]
    assert live and all(
        torch.equal(b.angles, engine.runner.images.tower.mrope.table[b.position.long() - (12 * 7 - 12)]) for b in live
    )


def test_a_later_turn_reuses_its_image_and_another_image_shares_nothing(engine):
    before, requests = engine.stats().encoded_images, []
    for image, extra in ((picture(384, 384, 3), 0), (picture(384, 384, 3), 20), (picture(384, 384, 4), 0)):
        requests.append(asking(prompt_of(70), image, prompt_of(8), prompt_of(extra), hints=[64, 224]))
    replies = [finish(engine, [request])[0] for request in requests]
    # The second request's cached prefix ends inside the image.
    assert [reply.cached_tokens for reply in replies] == [0, 192, 64]
    assert engine.stats().encoded_images - before == 2
    for pair in zip(requests, replies):
        check(*pair)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_preempted_sequence_comes_back_with_its_positions(deterministic):
    engine = seeing_engine(max_num_seqs=1, max_num_batched_tokens=64, deterministic=deterministic)
    request, urgent = asking(prompt_of(3), WIDE, prompt_of(2), max_tokens=40), request_for(prompt_of(4), 1, priority=-1)

    def interrupt(replies):
        if len(replies[request.id].tokens) == 3 and urgent.id not in replies:
            replies[urgent.id] = replace(replies[request.id], tokens=[], logprobs=[])
            engine.scheduler.reset_prefix_cache()
            engine.add(urgent)

    check(request, finish(engine, [request], interrupt)[0])
    assert (engine.stats().preemptions, engine.stats().encoded_images) == (1, 2)


@pytest.mark.parametrize(
    "gib, options, pixels",
    [(60, {}, 2**24), (11, {}, 2**24), (1.3, {}, 2**19), (-1, {}, 2**18), (1.3, {"max_pixels": 2**24}, 2**24)],
)
def test_images_shrink_on_a_gpu_that_they_would_leave_no_pool(gib, options, pixels):
    """This uses the 9B's tower. A 24 GB GPU has about 1.3 GiB left beside that model's weights."""
    published = replace(
        spec(max_pixels=2**24), depth=27, hidden_size=1152, heads=16, intermediate_size=4304, out_width=4096
    )
    limits, room = SchedulerConfig(10**4, 25, 256, 262144, 2048), int(gib * 2**30)
    assert sizing.image_bytes(published, limits, "cuda", 2) > 2 * 2**30
    assert sizing.affordable_images(published, EngineOptions("", **options), limits, 2, room).most_pixels == pixels


def test_what_is_kept_of_images_is_bounded():
    engine = seeing_engine(max_pixels=2**14, max_num_batched_tokens=32)
    requests = [asking(picture(128, 128, seed), max_tokens=1) for seed in range(30)]
    check(requests[-1], finish(engine, requests)[-1])
    kept = sum(map(len, engine.runner.images.embeddings.values()))
    assert 0 < kept <= engine.scheduler.config.kept_image_tokens < 30 * 16


def test_a_runner_is_told_of_images_in_plain_data_and_of_none_in_a_step_of_text(engine, monkeypatch):
    sent, forward = [], engine.runner.forward
    monkeypatch.setattr(
        engine.runner, "forward", lambda step: sent.append(step) or forward(pickle.loads(pickle.dumps(step)))
    )
    request = asking(picture(128, 96, 5))
    check(request, finish(engine, [request])[0])
    sent.clear()
    finish(engine, [request_for(prompt_of(50), 4)])
    assert sent and not any(step.images for step in sent)


def test_images_that_do_not_fit_their_request_are_refused(engine):
    request = asking(TALL)
    [image] = request.images
    wrong = [
        [replace(image, pixels=b"")],
        [replace(image, start=9)],
        [image, image],
        [replace(image, rows=-9, columns=-3)],
    ]
    replies = [finish(engine, [replace(request, images=images)])[0] for images in wrong]
    assert {reply.finish for reply in [*replies, *finish(engine_for("hybrid"), [request])]} == {"error"}


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.visual.blocks.1.norm2.bias"]
    save_file(tensors, folder / "model.safetensors")


def lose_shard(folder):
    names = load_file(folder / "model.safetensors")
    files = {name: "vision.safetensors" if "visual" in name else "model.safetensors" for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    "damage, named",
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config.json"),
        (drop_tensor, "visual.blocks.1.norm2.bias"),
        (lose_shard, "vision.safetensors"),
    ],
)
def test_an_export_without_the_vision_files_is_text_only_with_a_notice(tmp_path, damage, named):
    folder, notices = shutil.copytree(sighted(), tmp_path / "export"), []
    damage(folder)
    assert read_vision(EngineOptions(str(folder)), notices.append) is None
    assert notices[0].startswith(TEXT_ONLY) and named in notices[0]


def test_the_processors_settings_are_found_where_transformers_5_saves_them(tmp_path):
    folder = shutil.copytree(sighted(), tmp_path / "export")
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": PROCESSOR}))
    assert read_vision(EngineOptions(str(folder)), pytest.fail) == spec()
