"""Runs the self-test's cases in the interpreter, to find wrong arithmetic and races between programs."""

import random
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from rigs import CPU, LARGER, kernel_tests_of, rig_of

from pagemill.engine.tuning.selftest.comparison import LIMITS, Errors, KernelTest
from pagemill.kernels.interface import Kernels
from pagemill.kernels.triton.interpreter import interpret
from pagemill.kernels.triton.launch import intercepted, launch

METHODS = {name for name, value in vars(Kernels).items() if callable(value)}
KERNELS = METHODS - {"activations", "needs_eager", "pack", "full_attention"}  # on a GPU, the last is torch's own
OF_EXPERTS = {"route", "experts"}
# test_dflash.py covers a block drafter's kernels. On a GPU, `top_logits` is torch's own.
KERNELS -= {"begin_block", "convolve", "top_logits", "select_drafts"}
KERNELS -= {"copy_experts"}  # tests/engine/test_host_weights.py covers this one.


def shuffled(programs):
    return random.Random(0).sample(programs, len(programs))


def bits(test, kernels, order):
    with intercepted(lambda each: interpret(each.kernel, each.grid, each.args, each.options, order)):
        return [part.nan_to_num(7) for part in test.effects(*test.call(kernels, CPU))]


def depends_on_order(test, kernels):
    first, *others = (bits(test, kernels, order) for order in (iter, reversed, shuffled))
    return not all(torch.equal(*pair) for other in others for pair in zip(first, other))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16", "candidates": True},
        {"dtype": "float32", "mamba_ssm_cache_dtype": "float16"},
        {"quantization": "int8", "mamba_ssm_cache_dtype": "float16", "candidates": True},
        *({"shape": f"miniature {shape}"} for shape in LARGER),
    ],
    ids=str,
)
def test_right_kernels_pass_with_room_to_spare(options):
    rig = rig_of(device=CPU, **{"shape": "4B heads"} | options)
    tests, half = kernel_tests_of(rig), Errors(*(limit / 2 for limit in LIMITS[rig.dtype]))
    assert {test.kernel for test in tests} == KERNELS - {"lora"} - (set() if rig.config.experts else OF_EXPERTS)
    for test in tests:
        assert test.errors(rig.kernels, CPU).within(half), (test.kernel, test.label)


@pytest.fixture
def fresh_memory_is_garbage():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kernel", sorted(KERNELS))
def test_a_kernel_that_does_half_its_work_is_caught(kernel, fresh_memory_is_garbage):
    rig = rig_of("miniature 35B-A3B" if kernel in OF_EXPERTS else "miniature", CPU, quantization="int8")
    rig = rig_of("miniature", CPU, enable_lora=True) if kernel == "lora" else rig
    test = next(test for test in kernel_tests_of(rig) if test.kernel == kernel)
    with intercepted(lambda each: replace(each, grid=(each.grid[0] // 2, *each.grid[1:])).run()):
        assert not test.errors(rig.kernels, CPU).within(LIMITS[rig.dtype])


def test_no_result_depends_on_the_order_of_programs():
    options = {"quantization": "int8", "max_num_batched_tokens": 32, "enable_lora": True, "max_loras": 2}
    rig = rig_of("miniature", CPU, candidates=True, **options)
    assert [test.kernel for test in kernel_tests_of(rig) if depends_on_order(test, rig.kernels)] == []


@triton.jit
def _shift(tail):
    tl.store(tail + tl.program_id(0), tl.load(tail + tl.program_id(0) + 1))


def test_a_tail_shifted_in_place_is_caught():
    class Racing:
        def shift(self, tail):
            launch(_shift, (3,), tail)
            return tail

    assert depends_on_order(KernelTest("shift", "", (torch.arange(4.0),)), Racing())
