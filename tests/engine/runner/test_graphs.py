"""A CUDA graph replays its launches with frozen arguments. The fake capture here does the same, on CPU buffers."""

from unittest.mock import Mock

import pytest
import torch
from adapters import adapted_logprobs, adapter, assert_as_peft, trained
from checkpoints import oracle
from drafters import drafter
from engines import engine_for, finish, prompt_of, request_for
from rigs import CPU, LARGER, rig_of
from seeing import assert_sees, picture, pictures_of, prompt_with, seeing_engine
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.options import Adapter
from pagemill.engine.runner import graphs
from pagemill.engine.runner.upload import Shape
from pagemill.engine.start import warmup
from pagemill.engine.transfer import Stopwatch
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton.launch import intercepted
from pagemill.scheduler.plan import SchedulerConfig


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = function(*args, **(kwargs or {}))

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **(kwargs or {})))):
                if "empty" in function.__name__ and old.is_floating_point():
                    # This simulates other graphs having reused the memory.
                    old.fill_(torch.nan)
                elif old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return result


def frozen(work):
    recording = Recording()
    with recording, intercepted(lambda launch: recording.steps.append(launch.run)):
        result = work()

    def replay():
        replay.count += 1
        with _disable_current_modes():
            for step in recording.steps:
                step()
        return result

    replay.count = 0
    return replay


SETTINGS = {"speculation": "mtp", "num_speculative_tokens": 2, "max_num_seqs": 3, "max_num_batched_tokens": 32}
# At this temperature the noise decides each token, so drafts are accepted.
HOT = Sampling(temperature=30, seed=1, presence_penalty=1)


def requests():
    """One request crosses a block boundary, so the graphs see contexts and tables that they were not captured with."""
    return [request_for(prompt_of(length), count, HOT) for length, count in ((3, 7), (61, 6), (1, 2))]


def test_replayed_steps_give_what_eager_steps_give():
    engine, replays = engine_for("hybrid", overlaps=True, kernels="triton", **SETTINGS), []
    engine.runner.capture_graphs(lambda work: replays.append(frozen(work)) or replays[-1])
    for reply, eager in zip(finish(engine, requests()), finish(engine_for("hybrid"), requests())):
        assert reply.tokens == eager.tokens and reply.values == pytest.approx(eager.values, abs=1e-3)
    stats = engine.stats()
    assert sum(replay.count for replay in replays) > stats.steps and stats.accepted_tokens > 0


def test_a_sequence_with_an_image_goes_on_in_graphs_of_its_own():
    engine, replays = (
        seeing_engine(
            True,
            kernels="triton",
            **SETTINGS | {"max_num_seqs": 1, "max_num_batched_tokens": 16, "num_speculative_tokens": 1},
        ),
        [],
    )
    engine.runner.capture_graphs(lambda work: replays.append(frozen(work)) or replays[-1])
    prompt, images = prompt_with(picture(96, 64), prompt_of(3))
    [reply] = finish(engine, [request_for(prompt, 4, HOT, images=images)])
    assert_sees(prompt, pictures_of(images), reply.tokens, reply.values)
    assert sum(replay.count for replay in replays) > 2


@pytest.mark.parametrize("shape", [f"miniature {shape}" for shape in LARGER])
def test_graphs_hold_the_kernels_that_a_start_may_choose(shape):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "num_speculative_tokens": 1}
    rig = rig_of(shape, CPU, candidates=True, quantization="int8", **sizes)
    graphed = rig.runner(rig.kernels)
    graphed.capture_graphs(frozen)
    found, wanted = (ManualScheduler(runner).logprobs([[5, 6, 7]], [[8, 9]], 8) for runner in (graphed, rig.graphed))
    # On a CPU, the rig pads its steps in the same way and runs them eagerly.
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_block_drafters_graph_makes_the_references_drafts(kind):
    """The two blocks differ in length, and are padded to a bucket of 8 tokens."""
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_speculative_tokens": 3}
    rig = rig_of("miniature", CPU, drafter=kind, speculation="dflash", dtype="float32", quantization="int4", **sizes)

    def drafts(runner):
        scheduler = ManualScheduler(runner)
        first, second = scheduler.slot([5, 6, 7]), scheduler.slot([8, 9])
        warmup.run(runner, scheduler.step([], [(first, 2), (second, 1)]))
        first.computed, second.computed = 2, 1
        return runner.forward(scheduler.step([(first, 4), (second, 3)])).upload.batch.token[:7].tolist()

    graphed = rig.runner(rig.kernels)
    graphed.capture_graphs(frozen)
    found = drafts(graphed)
    assert found == drafts(rig.runner(ReferenceKernels())) and 0 not in found
    assert sum(replay.count for replay in graphed.draft_graphs.values()) == 1


def test_a_block_drafter_has_one_set_of_graphs_with_and_without_images():
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "num_speculative_tokens": 3}
    engine = seeing_engine(True, speculation="dflash", draft_model=drafter("dflash"), **sizes)
    engine.runner.capture_graphs(lambda work: Mock(wraps=work))
    prompt, images = prompt_with(picture(96, 64), prompt_of(3))
    [reply] = finish(engine, [request_for(prompt, 9, Sampling(temperature=300, seed=1), images=images)])
    assert_sees(prompt, pictures_of(images), reply.tokens, reply.values)
    assert sorted(key.shape.tokens for key in engine.runner.draft_graphs) == [1, 2, 4]
    assert any(graph.called for graph in engine.runner.draft_graphs.values()) and engine.stats().accepted_tokens


def test_graphs_serve_adapters_that_came_after_their_capture(tmp_path):
    engine = engine_for(
        "llama", kernels="triton", enable_lora=True, max_loras=1, max_num_seqs=2, max_num_batched_tokens=8
    )
    engine.runner.capture_graphs(frozen)
    styles = [None, "attention"]
    picks = [style and Adapter(0, str(adapter(style, "llama")[0])) for style in styles]
    for style, reply in zip(styles, finish(engine, [request_for(prompt_of(3), 2, adapter=each) for each in picks])):
        assert reply.values == pytest.approx(adapted_logprobs(style, prompt_of(3), reply.tokens, "llama"), abs=1e-3)
    # This one needs the second set of graphs.
    model = trained(tmp_path, oracle("llama"), target_modules=["embed_tokens", "lm_head"])
    (reply,) = finish(engine, [request_for(prompt_of(3), 1, adapter=Adapter(1, str(tmp_path)))])
    assert_as_peft(model, prompt_of(3), reply, 1e-3)


@pytest.mark.parametrize("shape", ["4B", "4B seeing"])
def test_what_the_graphs_keep_is_counted(shape):
    rig, kept = rig_of(shape, layers=4, speculation="off", max_num_seqs=4, max_num_batched_tokens=64), []
    rig.eager.capture_graphs(lambda work: kept.append(work().nbytes) or work)
    assert sum(kept) == rig.eager.graph_result_bytes


def test_graphs_reach_as_far_as_the_host_would_set_the_pace(monkeypatch):
    runner = rig_of(layers=4).eager
    monkeypatch.setattr(warmup, "time", Mock(perf_counter=Mock(side_effect=[0, 0.022])))
    monkeypatch.setattr(Stopwatch, "wait", lambda self: 0.058)
    buckets = graphs.Buckets(runner.limits, warmup.host_bound_tokens(runner))
    assert buckets.shape_for(Shape(1900, 0, 1)).tokens == 1920 and buckets.shape_for(Shape(2100, 0, 1)) is None


def test_the_replay_shows_a_buffer_that_has_moved():
    engine = engine_for("llama", kernels="triton", max_num_seqs=1, max_num_batched_tokens=32)
    engine.runner.capture_graphs(frozen)
    uploader = engine.runner._uploader
    uploader._buffer = uploader._buffer.clone()
    request = request_for(prompt_of(3), 2)
    assert finish(engine, [request])[0].values != pytest.approx(
        finish(engine_for("llama"), [request])[0].values, abs=0.01
    )


def test_the_mtp_head_has_as_many_graphs_for_15_drafts_as_for_two():
    def graph_count(most):
        runner = engine_for("hybrid", speculation="mtp", num_speculative_tokens=most, max_num_seqs=2).runner
        return len(list(runner._draft_keys("mtp")))

    assert graph_count(15) == graph_count(2) == 4


@pytest.mark.parametrize(
    "slots, depth, step_tokens", [(256, 3, 8192), (5, 0, 100), (1, 7, 8), (1500, 3, 2048), (37, 2, 40)]
)
def test_every_step_of_moderate_size_has_a_graph_that_holds_it(slots, depth, step_tokens):
    limits = SchedulerConfig(10**4, 0, slots, 4096, step_tokens, max_drafts=depth)
    buckets = graphs.Buckets(limits)
    shapes = set(buckets.shapes())
    for tokens in range(1, min(step_tokens, 1024) + 1):
        for prompts in {0, 1, min(tokens, slots, limits.max_prefill_rows)}:
            rows = min(tokens, slots) - prompts
            if not prompts and tokens > rows * (1 + depth):
                continue
            shape = buckets.shape_for(Shape(tokens, rows, prompts))
            assert shape in shapes and all(room >= need for room, need in zip(shape, (tokens, rows, prompts)))
            for whole_block, drafted in ((False, rows), (True, min(tokens - prompts, rows * (1 + depth)))):
                draft = buckets.draft_shape_for(Shape(drafted, rows, 0), whole_block)
                assert draft in buckets.draft_shapes(whole_block)
                assert drafted <= draft.tokens and rows <= draft.decode_rows <= shape.decode_rows
