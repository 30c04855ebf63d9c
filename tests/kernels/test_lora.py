"""LoRA updates: the reference against plain arithmetic, and the other backends against the reference."""

from dataclasses import replace

import pytest
import torch
from rigs import fault_of

from pagemill.engine.tuning.selftest.comparison import LIMITS
from pagemill.engine.tuning.selftest.lora_tests import lora_test, make_lora
from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import intercepted

CPU, F32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16
RIGHT = ReferenceKernels()
SHAPES = [((200, 128, 3, 3), 300, False), ((136, 136), 64, True), ((40,), 1100, False)]


def test_the_reference_adds_b_a_x_to_each_part():
    x, y, lora, slots, _ = lora_test(make_lora((6, 4), 24, 3, 32, F32), 9, F32).args
    wanted = y.clone()
    for token, slot in enumerate(slots.tolist()):
        rank = int(lora.ranks[slot]) if slot >= 0 else 0
        wanted[token, :6] += lora.b[slot, :rank, :6].T @ lora.a[slot, :rank] @ x[token]
        wanted[token, 6:] += lora.b[slot, :rank, 6:].T @ lora.a[slot, rank : 2 * rank] @ x[token]
    assert set(slots.tolist()) == {-1, 0, 1, 2}
    torch.testing.assert_close(RIGHT.lora(x, y, lora, slots, False), wanted)


@pytest.mark.parametrize("parts, columns, swiglu", SHAPES)
@pytest.mark.parametrize("weights", [F32, BF16, torch.float16])
def test_the_cpu_kernel_matches_and_ignores_its_batch(parts, columns, swiglu, weights):
    kernels, test = CpuKernels(), lora_test(make_lora(parts, columns, 4, 32, weights), 23, F32, swiglu)
    assert test.errors(kernels, CPU).largest < 1e-5
    x, y, lora, slots, _ = test.args
    alone = [kernels.lora(x[at : at + 1], y[at : at + 1].clone(), lora, slots[at : at + 1], swiglu) for at in range(23)]
    assert torch.equal(torch.cat(alone), test.call(kernels, CPU)[0])


@pytest.mark.parametrize(
    "shape, slots, tokens, dtype",
    [(0, 3, 21, BF16), (1, 9, 12, F32), (2, 2, 5, torch.float16), (2, 3, 257, BF16)],
)
def test_the_triton_kernels_match_with_half_the_limit_to_spare(shape, slots, tokens, dtype):
    parts, columns, swiglu = SHAPES[shape]
    test = lora_test(make_lora(parts, columns, slots, 32, dtype), tokens, dtype, swiglu)
    errors = test.errors(TritonKernels(CPU), CPU)
    assert errors.largest < LIMITS[dtype].largest / 2 and errors.rms < LIMITS[dtype].rms / 2


def test_padding_reaches_no_real_token_and_is_left_alone():
    x, y, lora, slots, _ = lora_test(make_lora((40,), 64, 2, 16, BF16), 12, BF16).args
    x[slots < 0] = torch.nan
    for kernels in (RIGHT, TritonKernels(CPU)):
        out = kernels.lora(x, y.clone(), lora, slots, False)
        assert out.isfinite().all() and torch.equal(out[slots < 0], y[slots < 0]) and not torch.equal(out, y)


def test_a_deterministic_backend_has_one_variant_for_any_number_of_tokens():
    def constants(tokens):
        launches = []
        with intercepted(launches.append):
            lora_test(make_lora((8,), 256, 2, 16, BF16), tokens, BF16).call(TritonKernels(CPU, True), CPU)
        return [{name: value for name, value in each.options.items() if name.isupper()} for each in launches]

    assert constants(1) == constants(300) and len(constants(1)) == 2


MUTANTS = {
    "3% off": lambda lora, slots: (replace(lora, b=lora.b * 1.03), slots),
    "a small part dropped": lambda lora, slots: (replace(lora, b=lora.b * (torch.arange(334) < 331)), slots),
    "a base token adapted": lambda lora, slots: (lora, slots.where(slots >= 0, 2)),
    "one adapter for a tile": lambda lora, slots: (lora, slots.where(slots < 0, 2)),
    "the rank ignored": lambda lora, slots: (replace(lora, ranks=torch.full_like(lora.ranks, 32)), slots),
}


@pytest.mark.parametrize("fault", MUTANTS)
def test_the_self_test_detects_faults(fault):
    kernels = ReferenceKernels()
    kernels.lora = lambda x, y, lora, slots, swiglu: RIGHT.lora(x, y, *MUTANTS[fault](lora, slots), swiglu)
    test = lora_test(make_lora(*SHAPES[0][:2], 3, 32, BF16), 21, BF16)
    assert "differs" in fault_of(test, kernels, BF16)
