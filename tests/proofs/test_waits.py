"""Nothing in a step waits for the device or lies on the wrong one. Meta tensors have no values to wait for."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from block_cases import chain_of
from rigs import LARGER, META, Operations, rig_of, shape_of

from pagemill.engine.runner.inputs import LateRow
from pagemill.engine.start import warmup
from pagemill.engine.tuning.candidates import with_candidates
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.weights import Norm

INT4 = {"quantization": "int4", "speculation": "off"}


def faults_of_a_step(runner, plan=None):
    """Every feature at once: drafts, prompts, penalties, a bias, masks (some late), logprobs, copies and saves."""
    masks, mask = {}, np.full(runner.model.head.rows // 32, -1, np.int32)
    if plan is None:
        plan, masks = (
            warmup.dummy_step([4, 1, 2], [70, 3], demanding=True),
            {0: [mask, None], 1: [mask], 2: [], 3: []},
        )
        plan.extras[0].processed = plan.extras[2].processed = warmup.PENALISED
        plan.extras[1].logprob_token_ids = [5, 6]
    plan.copies, plan.saves, plan.kv_edits, plan.reports_drafts = [(1, 2)], [(3, 4)], [(0, 0, 5)], True

    def step():
        runner.sample(runner.forward(plan), masks)
        if masks:
            runner.sample_late([LateRow(row, 2, [mask], plan.extras[row]) for row in (2, 3)])

    with Operations() as operations:
        launches = recorded(step)
    faults = [f"{each.kernel} reads the host" for each in launches if not all(t.is_meta for t in each.tensors)]
    for name, given, _, named in operations.seen:
        from_host = name == "lift_fresh" or any(tensor.is_cpu and tensor.dim() for tensor in given)
        if from_host and not named.get("non_blocking"):
            faults.append(f"{name} waits for a copy")
    return faults


@pytest.mark.parametrize("options", [{}, INT4, {"candidates": True}, INT4 | {"candidates": True}], ids=str)
@pytest.mark.parametrize("mode", ["eager", "graphed"])
def test_a_step_never_waits(options, mode):
    assert faults_of_a_step(getattr(rig_of(layers=4, **options), mode)) == []


@pytest.mark.parametrize("shape", ["4B", "35B-A3B"])
def test_a_step_with_adapters_never_waits(shape):
    assert faults_of_a_step(rig_of(shape, layers=4, enable_lora=True, max_loras=2).graphed) == []


@pytest.mark.parametrize("drafter", ["dflash", "dflash2"])
def test_a_step_with_a_block_drafter_never_waits(drafter):
    assert faults_of_a_step(rig_of(layers=4, drafter=drafter, tensor_parallel_size=2).eager) == []


@pytest.mark.parametrize("shape", LARGER)
def test_a_larger_models_step_never_waits(shape):
    assert faults_of_a_step(rig_of(layers=4, shape=shape, candidates=True).graphed) == []


@pytest.mark.parametrize("tokens", [3, 70, 300])
def test_a_step_with_experts_in_host_memory_never_waits(tokens):
    rig = rig_of("35B-A3B", layers=4, gguf=True, cpu_offload_gb=99)
    assert faults_of_a_step(rig.eager, warmup.dummy_step([4], [tokens])) == []


def test_a_step_with_gguf_blocks_never_waits_even_if_the_reference_replaces_its_gemms():
    rig = rig_of("27B", layers=4, gguf=True)
    assert faults_of_a_step(rig.graphed) == []
    matrix = chain_of({"IQ4_XS": 32, "NVFP4": 32}, 256).mapped(lambda data: data.to(META))
    x = torch.empty(1, 256, dtype=torch.bfloat16, device=META)
    ReferenceKernels().linear(x, matrix)
    with patch.object(torch, "tensor", side_effect=AssertionError("a copy from the host")):
        ReferenceKernels().linear(x, matrix)


def test_a_step_in_fp8_never_waits():
    rig = rig_of(layers=4, shape="4B", quantization="fp8", kv_cache_dtype="fp8")
    candidates = TritonKernels(META, tuning=with_candidates(rig.kernels.tuning, *shape_of(rig)))
    assert faults_of_a_step(rig.eager) == faults_of_a_step(rig.runner(candidates)) == []


def test_a_chunk_with_a_long_context_leaves_the_graphs_and_never_waits():
    runner = rig_of(layers=4, candidates=True).graphed
    (plan,) = warmup._long_context_steps(runner)
    assert "_gather" in {each.kernel.fn.__name__ for each in recorded(lambda: warmup.run(runner, plan))}
    assert faults_of_a_step(runner, plan) == []


def runner_with(norm):
    kernels = TritonKernels(META)
    kernels.norm = norm
    return rig_of(layers=4).runner(kernels)


@pytest.mark.parametrize("wait", [lambda x: x * x.max().item(), lambda x: x[x[:, 0] > 0]])
def test_reading_a_value_is_caught(wait):
    with pytest.raises((RuntimeError, NotImplementedError), match=r"meta|data-(in)?dependent"):
        faults_of_a_step(runner_with(lambda x, norm: wait(x)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, norm: TritonKernels(META).norm(x, Norm(torch.ones(x.shape[1]), norm.eps)),
        lambda x, norm: x * torch.ones(x.shape[1], dtype=x.dtype).to(x.device),
    ],
)
def test_a_tensor_on_the_host_is_caught(norm):
    assert faults_of_a_step(runner_with(norm))


@pytest.mark.parametrize("shape", ["4B", "35B-A3B"])
def test_a_ranks_step_never_waits(shape):
    assert faults_of_a_step(rig_of(shape, layers=4, tensor_parallel_size=2).eager) == []
