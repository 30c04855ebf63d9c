"""A sharded model gives the whole model's results, in every family and format. Ranks are threads here."""

import os
from collections import Counter
from dataclasses import replace

import pytest
import torch
from checkpoints import checkpoint, tensors_of
from engines import options_for, prompt_of
from quantised import rewritten, write_compressed, write_fp8, write_packed
from ranks import on_ranks, runner_on_rank
from rigs import CPU, META, rig_of

from pagemill.engine import memory, sizing
from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.layers import SummedLinear
from pagemill.engine.errors import StartupError
from pagemill.engine.model import load_model
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.tp_group import SINGLE_RANK
from pagemill.engine.start import agreement, startup, warmup
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.engine.weights import open_weights, shards
from pagemill.engine.weights.layout import Slice
from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels


def logprobs(options, ranks, kernels=ReferenceKernels):
    return ManualScheduler(runner_on_rank(options, ranks, kernels)[0]).logprobs([prompt_of(9), [639, 0]], [[5], []], 16)


def assert_splits(options, size, kernels=ReferenceKernels, tolerance=2e-4):
    whole = logprobs(options, SINGLE_RANK, kernels)
    for found in on_ranks(size, lambda ranks: logprobs(options, ranks, kernels)):
        torch.testing.assert_close(found, whole, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "kind, size", [("hybrid", 4), ("hybrid-wide", 2), ("hybrid-moe", 2), ("llama", 2), ("qwen2", 4), ("qwen3", 2)]
)
def test_every_family(kind, size):
    assert_splits(options_for(kind), size, CpuKernels)


def in_layers(name):
    return "_proj" in name


def packed(method, bits, group):
    return lambda to: write_packed("qwen2", to, {"quant_method": method, "bits": bits, "group_size": group}, in_layers)


def with_output_biases(folder):
    tensors = tensors_of("llama")
    biases = {name.replace("weight", "bias"): each[:, 0] * 9 for name, each in tensors.items() if in_layers(name)}
    rewritten("llama", folder, tensors | biases, attention_bias=True, mlp_bias=True)


# Four ranks split the MLP's 384 channels, and two split an expert's 128, in the middle of a quantisation group.
FORMATS = {
    "awq": (4, packed("awq", 4, 128)),
    "gptq": (4, packed("gptq", 4, 64)),
    "gptq by row": (2, packed("gptq", 8, -1)),
    "compressed": (4, lambda to: write_compressed(to, "pack-quantized", num_bits=4, group_size=128, symmetric=False)),
    "compressed int8": (2, lambda to: write_compressed(to, "int-quantized", num_bits=8, strategy="channel")),
    "fp8 by row": (2, lambda to: write_compressed(to, "float-quantized", num_bits=8, type="float", strategy="channel")),
    "fp8": (4, lambda to: write_fp8("hybrid", to, lambda name: in_layers(name) and name[-9:-7] not in ("_a", "_b"))),
    "fp8 experts": (2, lambda to: write_fp8("hybrid-moe", to, lambda name: "expert." in name)),
    "biases": (2, with_output_biases),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, tmp_path):
    size, write = FORMATS[name]
    write(tmp_path)
    assert_splits(replace(options_for("hybrid"), folder=str(tmp_path)), size)


@pytest.mark.parametrize(
    "changes", [{"quantization": "int4"}, {"quantization": "int4", "load_format": "dummy"}], ids=str
)
def test_weights_that_are_made_while_loading(changes):
    assert_splits(options_for("hybrid-moe", **changes), 2)


def test_awq_rows_that_start_inside_a_word(tmp_path):
    """AWQ packs eight rows into a word, and a rank's slice of DeltaNet's gates may start inside one."""
    module, settings = "layers.0.self_attn.k_proj", {"quant_method": "awq", "bits": 4, "group_size": 128}
    expected = write_packed("qwen2", tmp_path, settings, lambda name: module in name)[f"model.{module}.weight"]
    with open_weights(tmp_path, read_config(tmp_path), device=CPU, dtype=torch.float32) as weights:
        (part,) = weights.matrices({module: 128}, 256, slices={module: Slice([range(12, 24)], range(256))})
    assert torch.equal(part.dense(), expected[12:24])


def test_adding_the_residual_on_every_rank_is_detected(monkeypatch):
    def wrongly(self, step, x, add_to):
        return add_to.copy_(self.tp_group.all_reduce(add_to + self.own(step, x)))

    monkeypatch.setattr(SummedLinear, "__call__", wrongly)
    with pytest.raises(AssertionError, match="not close"):
        assert_splits(options_for("llama"), 2)


def test_a_rank_reads_its_own_slice(monkeypatch):
    """The reads have the gaps of a real model's rows, and pieces that end in the middle of a row."""
    options, read, preadv = options_for("qwen2"), [], os.preadv
    monkeypatch.setattr(shards, "PAGE", 64)
    monkeypatch.setattr(shards, "PIECE", 30_000)
    assert_splits(options, 2)
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(preadv(*args)) or read[-1])
    load_model(options, read_config(options.folder), ReferenceKernels(), torch.float32, CPU, shard=Shard(1, 2))
    assert 0.5 <= sum(read) / sum(tensor.nbytes for tensor in tensors_of("qwen2").values()) < 0.51


def test_every_rank_takes_rank_0s_drafts_and_tokens():
    """This holds even for a rank whose own kernels would have sampled other tokens."""

    class Contrary(ReferenceKernels):
        def sample(self, logits, *others):
            return super().sample(-logits, *others)

    def run(ranks):
        options = options_for("hybrid-moe", speculation="mtp")
        runner, _ = runner_on_rank(options, ranks, Contrary if ranks.shard.rank else ReferenceKernels)
        scheduler = ManualScheduler(runner)
        sequence = scheduler.slot(prompt_of(8))
        warmup.run(runner, scheduler.step([], [(sequence, 7)]))
        sequence.computed = 7
        launched = runner.forward(scheduler.step([(sequence, 4)]))
        return runner.sample(launched, {}).tokens(), launched.upload.batch.token.tolist()

    assert on_ranks(2, run) == [run(SINGLE_RANK)] * 2


@pytest.mark.parametrize("shape", ["4B", "35B-A3B"])
def test_a_layer_takes_two_all_reduces_and_a_rank_half_the_memory(shape, monkeypatch):
    whole, half, calls = rig_of(shape, layers=4), rig_of(shape, layers=4, tensor_parallel_size=2), Counter()
    for name in ("all_reduce", "all_gather", "broadcast"):
        real = getattr(half.model.decoder.tp_group, name)
        monkeypatch.setattr(
            half.model.decoder.tp_group, name, lambda x, name=name, real=real: calls.update([name]) or real(x)
        )
    recorded(lambda: warmup.run(half.eager, warmup.dummy_step([1, 1], [9])))
    # The extra all-reduce is the embedding's.
    assert calls == {"all_reduce": 1 + 2 * 4, "all_gather": 1, "broadcast": 1}
    assert sum(each.nbytes for each in half.model.matrices) < 0.51 * sum(each.nbytes for each in whole.model.matrices)
    assert [2 * size for size in sizing.sequence_bytes(half.layout)] == pytest.approx(
        sizing.sequence_bytes(whole.layout), abs=1
    )


@pytest.mark.parametrize(
    "kind, size, message",
    [
        ("hybrid", 3, "3 does not divide the model's 4 attention heads. These do: 1, 2, 4."),
        ("hybrid-untied", 2, "3 DeltaNet value heads. These do: 1."),
        ("llama", 3, "640 tokens. These do: 1, 2."),
    ],
)
def test_a_size_that_does_not_divide_the_model(kind, size, message):
    with pytest.raises(StartupError) as refusal:
        Shard(0, size).config(read_config(checkpoint(kind)))
    assert str(refusal.value).endswith(message)


def test_ranks_settle_on_the_smallest_pool_and_share_their_warnings(monkeypatch):
    def start(ranks):
        sizes = {"kv_cache_memory_bytes": 2**24 >> ranks.shard.rank, "max_model_len": 20_000}
        return startup.start(options_for("llama", kernels="torch", **sizes), ranks)

    monkeypatch.setattr(memory, "copy_bandwidth", lambda device: 1.0)
    first, second = on_ranks(2, start)
    assert first.limits == second.limits and first.limits.blocks * first.info.block_bytes == 2**23
    assert on_ranks(2, lambda ranks: agreement.merged(ranks, ["a", str(ranks.shard.rank)]))[0] == ["a", "0", "1"]
    with pytest.raises(StartupError, match=r"rank 0 has torch\.float32, torch, and rank 1 torch\.float16"):
        dtypes = ["float32", "float16"]
        on_ranks(
            2, lambda ranks: startup.start(options_for("llama", kernels="torch", dtype=dtypes[ranks.shard.rank]), ranks)
        )


def test_a_failed_capture_ends_the_start(monkeypatch):
    def capture(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(startup, "CudaCapture", lambda: capture)
    runner = rig_of("4B", layers=4, tensor_parallel_size=2).eager
    with pytest.raises(StartupError, match=r"not permitted.*--enforce-eager"):
        recorded(lambda: startup.capture_graphs(runner, startup.Notices()))


def test_ranks_run_the_same_steps_eagerly():
    def runs_eagerly(ranks, choices):
        kernels = TritonKernels(META)
        kernels.tuning = replace(kernels.tuning, long_context=choices[ranks.shard.rank])
        agreement.agree_on_eager_attention(ranks, kernels)
        return kernels.needs_eager(30_000, 2048)

    assert on_ranks(2, lambda ranks: runs_eagerly(ranks, [(2048, 8192)] * 2)) == [True, True]
    assert on_ranks(2, lambda ranks: runs_eagerly(ranks, [(2048, 8192), None])) == [False, False]
