"""Each of these wrong kernels must fail the self-test, even in bfloat16, where rounding hides the most."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from block_cases import chain_of
from rigs import CPU, fault_of, kernel_tests_of, rig_of

from pagemill.engine.tuning.selftest.cases import copied
from pagemill.engine.tuning.selftest.comparison import LIMITS, compare
from pagemill.engine.tuning.selftest.gemms import GemmUse
from pagemill.engine.tuning.selftest.model_tests import linear_tests
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import intercepted

RIGHT = ReferenceKernels()
SAMPLING_PARAMS = {"temperature": 0, "top_p": 1, "min_p": 2, "presence": 3, "frequency": 4, "repetition": 5}


@cache
def cases_of(kernel):
    shape = "miniature 35B-A3B" if kernel in ("route", "experts") else "4B heads"
    return [test for test in kernel_tests_of(rig_of(shape, CPU)) if test.kernel == kernel]


def faults(kernel, mutant):
    """Runs each of the kernel's test cases with `mutant(the right function, *arguments)` in its place."""
    kernels = ReferenceKernels()
    setattr(kernels, kernel, lambda *args, **named: mutant(getattr(RIGHT, kernel), *args, **named))
    found = [fault_of(test, kernels, torch.bfloat16) for test in cases_of(kernel)]
    assert not any(fault and "does not run" in fault for fault in found), found
    return found


def scaled(x, factor):
    return (x.float() * factor).to(x.dtype)


@pytest.mark.parametrize("factor", [0.97, 1.03])
@pytest.mark.parametrize(
    "kernel", ["embed", "norm", "linear", "attention_prologue", "attention", "deltanet", "mtp_input", "norm_pair"]
)
def test_a_result_that_is_3_percent_off_fails_every_test_case(kernel, factor):
    found = faults(kernel, lambda right, *args, **named: scaled(right(*args, **named), factor))
    assert found and all(fault for fault, test in zip(found, cases_of(kernel)) if "values alone" not in test.label)


def a_gemm_off_beside_its_residual(right, x, matrix, **named):
    return right(scaled(x, 1.03) if "add_to" in named else x, matrix, **named)


def a_norm_that_never_divides(right, x, norm):
    return (x * norm.weight).to(x.dtype)


def a_fused_norm_that_never_divides(right, x, matrix, norm=None, **named):
    return right(x if norm is None else a_norm_that_never_divides(None, x, norm), matrix, **named)


def new_values_off(right, qkv, layer, *parts):
    width = parts[-1].layout.kv_heads * parts[-1].layout.head_dim
    return right(torch.cat((qkv[:, :-width], scaled(qkv[:, -width:], 1.03)), 1), layer, *parts)


def a_state_that_is_kept_off(right, mixed, layer, batch, slots, pool):
    before, out = pool.words.clone(), right(mixed, layer, batch, slots, pool)
    pool.words[(pool.words != before) & pool.words.isfinite()] *= 1.03
    return out


def drafts_not_counted(right, logits, logits_indices, batch, *rest):
    return right(logits, logits_indices, replace(batch, decode_rows=0), *rest)


def no_counts_kept(right, sampled, hidden, batch, slots, pool):
    right(sampled, hidden, batch, replace(slots, token_counts=slots.token_counts.clone()), pool)


def routed(change):
    def mutant(right, *args):
        normed, ids, weights = right(*args)
        return normed, *change(ids, weights)

    return mutant


MUTANTS = {
    "route": [
        routed(lambda ids, weights: (ids, torch.cat((weights[:, :-1] * 0.97, weights[:, -1:]), 1))),
        routed(lambda ids, weights: (ids, torch.cat((weights[:, :-1], weights[:, -1:] * 1.03), 1))),
        routed(lambda ids, weights: (ids.clamp(min=0), weights)),
    ],
    "experts": [
        lambda right, x, ids, weights, *rest: right(x, ids, weights * 1.03, *rest),
        lambda right, x, ids, weights, *rest: right(x, ids, weights.roll(1, 1), *rest),
        lambda right, x, ids, *rest: right(x, ids.masked_fill(ids == 3, 1), *rest),
        lambda right, *args: right(*args[:-1], args[-1] * 0),
    ],
    "norm": [a_norm_that_never_divides, lambda right, x, norm: right(x, replace(norm, eps=0))],
    "linear": [a_gemm_off_beside_its_residual, a_fused_norm_that_never_divides],
    "attention_prologue": [
        new_values_off,
        lambda right, qkv, layer, *parts: right(qkv, replace(layer, key_norm=None), *parts),
    ],
    "attention": [
        lambda right, *args: scaled(right(*args), 1.12),
        lambda right, queries, *rest: right(scaled(queries, 1.03), *rest),
        lambda right, queries, qkv, layer, *parts: right(queries, qkv, replace(layer, first_position=0), *parts),
    ],
    "deltanet": [a_state_that_is_kept_off],
    "begin_draft": [
        lambda right, batch, drafted, first: right(batch, drafted, True),
        lambda right, batch, drafted, first: right(batch, drafted.clone(), first),
    ],
    "rescore": [lambda right, logits, x, head: right(logits, scaled(x, 1.03), head), lambda *args: None],
    "sample": [
        lambda right, logits, *rest: right(scaled(logits, 1.03), *rest),
        lambda right, logits, *rest: right(scaled(logits, 0.97), *rest),
        lambda right, logits, logits_indices, batch, slots, count: right(
            logits, logits_indices, batch, slots, count + 1
        ),
        lambda right, logits, logits_indices, batch, slots, count: right(
            logits, logits_indices, batch, replace(slots, top_k=slots.top_k * 0), count
        ),
        drafts_not_counted,
    ],
    "sample_draft": [
        lambda right, logits, logits_indices, batch, *rest: right(logits, logits_indices, copied(batch), *rest)
    ],
    "end_step": [lambda right, sampled, hidden, *parts: right(sampled, scaled(hidden, 1.03), *parts), no_counts_kept],
}


@pytest.mark.parametrize(("kernel", "mutant"), [(kernel, each) for kernel in MUTANTS for each in MUTANTS[kernel]])
def test_a_mutant_fails(kernel, mutant):
    assert any(faults(kernel, mutant))


@pytest.mark.parametrize("mutant", MUTANTS["attention_prologue"])
def test_fp8_kv_hides_no_mutant_and_fails_no_right_kernel(mutant):
    rig, wrong = rig_of("miniature", CPU, kv_cache_dtype="fp8"), ReferenceKernels()
    wrong.attention_prologue = partial(mutant, RIGHT.attention_prologue)
    test = next(test for test in kernel_tests_of(rig) if test.kernel == "attention_prologue")
    assert "differs" in fault_of(test, wrong, torch.bfloat16)
    assert fault_of(test, rig.kernels, torch.bfloat16) is None


@pytest.mark.parametrize(("count", "steps", "passes"), [(2, 1, True), (1, 2, False), (20, 1, False)])
def test_only_a_few_fp8_codes_may_be_their_neighbours(count, steps, passes):
    found, wanted = torch.full((2, 1000), 60, dtype=torch.uint8)
    found[:count] += steps
    assert (compare(*(codes.view(torch.float8_e4m3fn) for codes in (found, wanted))) == (0, 0)) == passes


@pytest.mark.parametrize("off_by", [None, 0.97, 1.03])
@pytest.mark.parametrize("setting", SAMPLING_PARAMS)
def test_a_sampler_that_ignores_or_bends_a_setting_fails(setting, off_by):
    def mutant(right, logits, logits_indices, batch, slots, count):
        sampling_params, neutral = slots.sampling_params.clone(), float(setting in ("top_p", "repetition"))
        values = sampling_params[:, SAMPLING_PARAMS[setting]]
        values.copy_(torch.where(values == neutral, neutral, values * off_by) if off_by else torch.tensor(neutral))
        return right(logits, logits_indices, batch, replace(slots, sampling_params=sampling_params), count)

    assert any(faults("sample", mutant))


@pytest.mark.parametrize("label", ["a long context", "a prompt that is split"])
def test_attention_without_its_merge_fails(label):
    (test,), kernels = (each for each in cases_of("attention") if each.label == label), rig_of("4B heads", CPU).kernels

    def without_merge(launch):
        if launch.kernel.fn.__name__ != "merge_splits":
            launch.args[0].zero_()
            launch.run()

    with intercepted(without_merge):
        assert "differs" in fault_of(test, kernels, torch.bfloat16)


def without_mins(matrix):
    data = matrix.data.clone()
    matrix.layout.planes(data).scales[..., 1:] = 0
    return replace(matrix, data=data)


BLOCK_MUTANTS = {
    "no mins": without_mins,
    "a tail that reads the first matrix": lambda matrix: replace(matrix, tail=replace(matrix, tail=None)),
    "a flipped bit in the tail": lambda matrix: replace(matrix, tail=replace(matrix.tail, data=matrix.tail.data ^ 8)),
}


@pytest.mark.parametrize("role", ["norm", "swiglu"])
def test_the_block_format_passes_with_room_to_spare_and_its_mutants_fail(role):
    use = GemmUse(chain_of({"Q4_K": 32, "Q6_K": 32}, 1024), role, 8)
    (test,) = linear_tests([use], torch.bfloat16)
    errors = test.errors(TritonKernels(CPU), CPU)
    assert all(error < 0.6 * limit for error, limit in zip(errors, LIMITS[torch.bfloat16])), errors
    for name, change in BLOCK_MUTANTS.items():
        kernels = ReferenceKernels()
        kernels.linear = lambda x, matrix, change=change, **named: RIGHT.linear(x, change(matrix), **named)
        assert "differs" in fault_of(test, kernels, torch.bfloat16), name
