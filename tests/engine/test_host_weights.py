"""Weights that are placed as for host memory, with their values. On a CPU both memories are the same."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from expert_cases import ROUTED, TOP_K, WIDTH, stacks_of
from gguf_files import converted
from rigs import CPU, rig_of

from pagemill.engine.check.loaded import LoadedModel
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.host_weights import prefetch
from pagemill.engine.host_weights.placer import staged_copy
from pagemill.engine.models.layers import ExpertsBlock, ForwardContext
from pagemill.engine.options import EngineOptions
from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest.cases import RowCase, make_case, noise
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.engine.tuning.selftest.expert_tests import copy_test, make_routing
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels, interpreter

KERNELS = TritonKernels(CPU)


def hidden(rig, tokens):
    case = make_case(rig.layout, rig.dtype, [], [RowCase(0, tokens)], vocab=rig.config.vocab_size)
    return rig.model(ForwardContext(ReferenceKernels(), *case.parts))


@pytest.mark.parametrize("quantization", [None, "int4", "fp8"])
@pytest.mark.parametrize("tokens", [3, prefetch.PREFETCH_TOKENS])
def test_the_placement_changes_no_result(quantization, tokens):
    plain, placed = (
        rig_of("miniature 35B-A3B", CPU, layers=4, quantization=quantization, cpu_offload_gb=gib) for gib in (None, 1)
    )
    host = placed.model.host_weights
    assert plain.model.host_weights is None and host.placement.embedding and len(host.placement.layers) == 5
    assert torch.equal(hidden(placed, tokens), hidden(plain, tokens))


def test_a_gguf_files_parts_are_sized_beforehand_and_placed_whatever_their_types(tmp_path, monkeypatch):
    def type_of(name):
        return "Q8_0" if "up_exps" in name or name.startswith("blk.1.") else "Q4_0"

    monkeypatch.setattr("pagemill.engine.checkpoint.gguf.folder.cache_folder", lambda: tmp_path / "cache")
    folder = str(fetch(str(converted("hybrid-moe").write(tmp_path / "model.gguf", type_of))))
    options = EngineOptions(folder, max_num_seqs=4, kv_cache_memory_bytes=2**25)
    plain, placed = (LoadedModel(replace(options, cpu_offload_gb=gib), CPU) for gib in (None, 1))
    stacks = [block.stacks[0] for block in placed.model.all_blocks if isinstance(block, ExpertsBlock)]
    moved = [placed.model.decoder.embedding.data, *(tensor for stack in stacks for tensor in stack.tensors)]
    assert placed.model.host_weights.placement.nbytes == sum(tensor.nbytes for tensor in moved)
    assert torch.equal(hidden(placed, prefetch.PREFETCH_TOKENS), hidden(plain, prefetch.PREFETCH_TOKENS))


@pytest.mark.parametrize("tokens", [1, 16, 40])
def test_a_step_loads_each_chosen_experts_codes_once_and_nothing_of_the_others(monkeypatch, tokens):
    routed, shared = stacks_of("int4", torch.bfloat16, apart=True)
    placed, load, counts = staged_copy(routed), interpreter.builder.create_masked_load, Counter()

    def counted(pointers, mask, *rest):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        for index, tensor in enumerate(placed.tensors):
            offsets = addresses.astype(np.int64) - tensor.data_ptr()
            for expert in offsets[(offsets >= 0) & (offsets < tensor.nbytes)] // (tensor.nbytes // ROUTED):
                counts[index, int(expert)] += pointers.get_element_ty().primitive_bitwidth // 8
        return load(pointers, mask, *rest)

    monkeypatch.setattr(interpreter.builder, "create_masked_load", counted)
    ids, weights = make_routing(8 * tokens, ROUTED, TOP_K, 8 * tokens)
    inputs = noise(tokens, WIDTH, dtype=torch.bfloat16), ids[ids[:, 0] >= 0][:tokens], weights[:tokens]
    found = KERNELS.experts(*inputs, (placed, shared), torch.zeros_like(inputs[0]))
    monkeypatch.undo()
    assert torch.equal(found, KERNELS.experts(*inputs, (routed, shared), torch.zeros_like(found)))
    chosen = set(inputs[1][:, :TOP_K].flatten().tolist())
    assert {expert for _, expert in counts} == chosen != set(range(ROUTED))
    for index, tensor in enumerate(placed.tensors):
        # In place, a program loads a scale again for each piece of its group, which the GPU's cache serves.
        if tensor.dtype == torch.uint8 or tokens > 16:
            assert {counts[index, expert] for expert in chosen} == {tensor.nbytes // ROUTED}


def test_the_self_test_of_the_copy_passes_and_catches_a_lost_expert():
    class Forgetful(TritonKernels):
        def copy_experts(self, ids, source, target):
            super().copy_experts(ids[:-1], source, target)

    assert copy_test(8).errors(KERNELS, CPU) == (0, 0) != copy_test(8).errors(Forgetful(CPU), CPU)


def test_a_copy_waits_for_its_buffers_last_reader_and_a_layer_for_its_copy(monkeypatch):
    log = []
    main = SimpleNamespace(wait_stream=lambda other: log.append("layers wait"))
    side = SimpleNamespace(wait_stream=lambda other: log.append("copies wait"))

    @contextmanager
    def on_stream(stream):
        assert stream is side
        yield
        log.append("copy")

    monkeypatch.setattr(
        torch, "cpu", SimpleNamespace(Stream=lambda: side, current_stream=lambda: main, stream=on_stream)
    )
    routed, shared = stacks_of("int4", apart=True)
    buffers = staged_copy(routed).staging + staged_copy(routed).staging
    blocks = [ExpertsBlock(None, (replace(routed, staging=buffers), shared))] * 3
    step = SimpleNamespace(batch=SimpleNamespace(prefill_rows=1, tokens=prefetch.PREFETCH_TOKENS))
    for block in prefetch.Prefetcher(CPU)(blocks, step):
        log.append([block.stacks[0] is buffer for buffer in buffers].index(True))
    copy = ["copies wait", "copy"]
    assert log == [*copy, "layers wait", *copy, 0, "layers wait", *copy, 1, "layers wait", 0]

    step.batch.prefill_rows = 0  # A decode step of any size fetches only the experts that it chose.
    assert all(block is blocks[0] for block in prefetch.Prefetcher(CPU)(blocks, step))


def test_a_sharded_layer_with_adapters_reads_the_prefetched_copy():
    options = {"tensor_parallel_size": 2, "enable_lora": True, "max_loras": 1, "cpu_offload_gb": 9}
    rig = rig_of("35B-A3B", layers=4, **options)
    launches = recorded(lambda: warmup.run(rig.eager, warmup.dummy_step([], [prefetch.PREFETCH_TOKENS])))
    names = Counter(launch.kernel.fn.__name__ for launch in launches)
    assert names["_expert_gemm"] == 4 * 4 and not names["_copy_experts"]
