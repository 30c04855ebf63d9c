"""No request triggers a compilation: the warm-up has launched every variant that a step can launch."""

import random
from dataclasses import replace
from functools import partial

import pytest
import triton
from rigs import LARGER, META, kernel_tests_of, rig_of, shape_of
from triton.backends.compiler import GPUTarget

from pagemill.engine import memory
from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest.compiling import binary_for, recorded, variant
from pagemill.engine.tuning.selftest.model_tests import full_size_tests
from pagemill.kernels.triton import attention

INT4 = {"quantization": "int4", "speculation": "off"}
SETUPS = [{}, INT4, {"candidates": True}, INT4 | {"candidates": True}]
SETUPS += [{"enable_lora": True, "max_loras": 2}, {"shape": "35B-A3B", "enable_lora": True, "max_loras": 2}]
SETUPS += [{"shape": shape, "candidates": True} for shape in LARGER]
SETUPS += [{"shape": "4B", "quantization": "fp8", "kv_cache_dtype": "fp8"}]
SETUPS += [{"shape": "27B", "gguf": True, "candidates": True}, {"shape": "35B-A3B", "gguf": True}]
SETUPS += [{"drafter": "dflash", "candidates": True}]
SETUPS += [{"drafter": "dflash2", "speculation": "dflash", "candidates": True}]
SETUPS += [{"shape": "35B-A3B", "quantization": "int4", "cpu_offload_gb": 1.2}]


def variants(work):
    return {variant(launch) for launch in recorded(work)}


def without_pdl(found):
    return {(*rest, tuple(option for option in options if option[0] != "launch_pdl")) for *rest, options in found}


def warmed_up(rig):
    """As at start, over a pool of one block."""
    pool = memory.make_pool(rig.layout, 1, rig.dtype, META)
    return variants(partial(warmup.visit_kernels, rig.model.runner(rig.kernels, pool, rig.limits, 248_077)))


def random_plan(rng, limits):
    def size(most):
        return min(most, rng.choice([1, 2, 16, 17, int(most ** rng.random()), most]))

    depth = rng.choice([0, limits.max_drafts])
    decode = [1 + rng.randint(0, depth) for _ in range(rng.choice([0, 1, 1]) * size(limits.slots // 2))]
    rows = rng.choice([0, 1, size(limits.max_prefill_rows)]) or int(not decode)
    prompts = [size((limits.max_step_tokens - sum(decode)) // rows) for _ in range(rows)]
    demanding = sum(prompts) < 200 and len(decode) < 20
    plan = warmup.dummy_step(decode, prompts, demanding, context=size(300))
    for row in range(len(decode), len(plan.counts)):
        plan.samples[row], plan.starts[row] = rng.random() < 0.7, rng.choice([0, 0, 0, 64, 9000, 40_000])
        if not plan.samples[row]:
            plan.extras.pop(row, None)
    on_device = [source.name for source in limits.draft_sources if source.name != "ngram"]
    if on_device:
        plan.drafter, plan.skip_rare = rng.choice(on_device), rng.random() < 0.5
    plan.copies, plan.saves = ([(1, 2 + index) for index in range(rng.choice([0, 1, 27]))] for _ in range(2))
    return plan


def met(rig, runner, steps):
    rng = random.Random(0)
    return variants(lambda: [warmup.run(runner, random_plan(rng, rig.limits)) for _ in range(steps)])


@pytest.mark.parametrize("options", [*SETUPS, {"deterministic": True}], ids=str)
def test_random_steps_meet_only_variants_of_the_warm_up(options):
    rig = rig_of(layers=4, **options)
    known = warmed_up(rig)
    assert len(known) < (200 if "gguf" in options else 100)
    steps = 8 if "shape" in options else 30
    assert met(rig, rig.eager, steps) <= known
    if "quantization" not in options and "deterministic" not in options:
        assert variants(lambda: rig.graphed) | met(rig, rig.graphed, steps // 2) <= known


def test_an_integer_that_triton_specialises_is_caught(monkeypatch):
    monkeypatch.setattr(attention, "attend_splits", triton.jit(attention.attend_splits.fn))
    rig = rig_of(layers=4)
    assert met(rig, rig.eager, 30) - warmed_up(rig)


@pytest.mark.parametrize("options", SETUPS, ids=str)
def test_the_self_tests_at_start_are_of_exactly_the_models_variants(options):
    rig = rig_of(layers=4, **options)
    tests = [*kernel_tests_of(rig), *full_size_tests(*shape_of(rig), replace(rig.kernels.tuning, gemms={}))]
    tested = variants(lambda: [test.call(each, META) for test in tests for each in test.pdl_variants(rig.kernels)])
    assert tested >= warmed_up(rig)
    # A type that only the MTP head has is also tested with more tokens than the head ever gets.
    assert without_pdl(tested) == without_pdl(warmed_up(rig)) or "gguf" in options


def test_compiling_ahead_makes_the_kernel_that_a_launch_looks_for(monkeypatch):
    class Driver:
        def get_current_device(self):
            return "absent"

        def get_current_stream(self, device):
            return None

        def get_current_target(self):
            return GPUTarget("cuda", 86, 32)

    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    rig = rig_of(layers=4)
    launch = recorded(partial(warmup.run, rig.eager, warmup.dummy_step([1], [])))[0]
    assert launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options).hash == binary_for(launch, 86).hash
