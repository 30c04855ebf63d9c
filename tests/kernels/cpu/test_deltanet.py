from dataclasses import replace

import pytest
import torch
from mixer_cases import assert_close

from pagemill.engine.tuning.selftest.cases import RowCase, copied, make_case, make_deltanet, noise
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.reference.deltanet import State

REFERENCE = ReferenceKernels()


def make_layout(dtype, drafts, log, key_heads=2, dim=128, state_bytes=4):
    return Layout(dtype.itemsize, 2, 2, 128, 2, key_heads, 4, dim, drafts, log, state_item_bytes=state_bytes)


def inputs(layout, tokens):
    """Some gates are far into saturation, and some tokens repeat."""
    mixed = noise(tokens, (2 * layout.key_heads + 2 * layout.value_heads) * layout.state_dim + 2 * layout.value_heads)
    mixed[::5, -2 * layout.value_heads :] *= 100
    mixed[20:30] = mixed[-1]
    return mixed


@pytest.mark.parametrize(
    ("dtype", "drafts", "log", "key_heads", "dim"),
    [
        (torch.bfloat16, 3, 8, 2, 128),
        (torch.float32, 0, 0, 4, 128),
        (torch.float16, 7, 7, 1, 32),
        (torch.float32, 1, 2, 2, 12),
        (torch.bfloat16, 15, 3, 2, 32),
    ],
)
def test_outputs_and_state_match_the_reference(kernels, dtype, drafts, log, key_heads, dim):
    layout = make_layout(dtype, drafts, log, key_heads, dim)
    lengths = sorted({0, min(log, 1), max(log - drafts - 1, 0), max(log - drafts, 0), log, layout.buffer_len})
    generation = [RowCase(1 + 9 * logged, count, logged) for logged in lengths for count in {1, 1 + drafts}]
    prompts = [RowCase(0, 1), RowCase(0, 0), RowCase(0, 70), RowCase(2, 32), RowCase(65, 2)]
    case, layer = make_case(layout, dtype, [*generation, RowCase(0, 0)], prompts, padding=1), make_deltanet(layout)
    mixed, expected = inputs(layout, case.batch.tokens), copied(case)
    mixed[-1] = torch.nan
    out = kernels.deltanet(mixed, layer, case.batch, case.slots, case.pool)
    wanted = REFERENCE.deltanet(mixed, layer, expected.batch, expected.slots, expected.pool)
    torch.testing.assert_close(out[:-1], wanted[:-1], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(case.pool.words, expected.pool.words, equal_nan=True)
    for slot in case.batch.slot.tolist():
        rings = (State(layer.layer, slot, each.slots, each.pool).conv_state for each in (case, expected))
        torch.testing.assert_close(*rings, rtol=0, atol=0, equal_nan=True)


def test_a_float16_state_matches_the_reference(kernels):
    layout = make_layout(torch.bfloat16, 15, 6, state_bytes=2)
    generation = [RowCase(9, count, logged) for logged in (0, 2, 6, 15) for count in (1, 4, 16)]
    case = make_case(layout, torch.bfloat16, generation, [RowCase(0, 70), RowCase(5, 2)])
    mixed, expected, layer = inputs(layout, case.batch.tokens), copied(case), make_deltanet(layout)
    out = kernels.deltanet(mixed, layer, case.batch, case.slots, case.pool)
    assert_close(out, REFERENCE.deltanet(mixed, layer, expected.batch, expected.slots, expected.pool), 2e-3)
    for slot in case.batch.slot.tolist():
        ours, theirs = (State(layer.layer, slot, each.slots, each.pool) for each in (case, expected))
        assert_close(ours.matrix, theirs.matrix, 2e-3)
        assert_close(ours.updates, theirs.updates, 2e-3)


def test_a_float16_state_saturates(kernels):
    layout = make_layout(torch.bfloat16, 3, 6, state_bytes=2)
    for each in (kernels, REFERENCE):
        case = make_case(layout, torch.bfloat16, [RowCase(9, 4, 6)], [RowCase(0, 5)])
        mixed = inputs(layout, 9)
        mixed[:, 4 * 128 : 8 * 128] *= 1e8
        assert each.deltanet(mixed, make_deltanet(layout), case.batch, case.slots, case.pool).isfinite().all()
        generated, prompted = (State(1, slot, case.slots, case.pool) for slot in case.batch.slot.tolist())
        assert generated.updates.abs().max() == prompted.matrix.abs().max() == 65504
        assert generated.matrix.isfinite().all()


def in_steps(kernels, layout, mixed, steps):
    """Each step is (whether it decodes, its accepted tokens, the rejected drafts after them)."""
    case, layer = make_case(layout, torch.bfloat16, [], [RowCase(0, 1)]), make_deltanet(layout)
    outputs, start = [], 0
    for generating, kept, wrong in steps:
        count, zeros = kept + wrong, torch.zeros(kept + wrong, dtype=torch.int32)
        batch = replace(
            case.batch,
            decode_rows=int(generating),
            token=zeros,
            position=zeros,
            row=zeros,
            count=zeros[:1] + count,
            start=zeros[:1] + start,
        )
        x = torch.cat((mixed[start : start + kept], -mixed[:wrong]))
        outputs.append(kernels.deltanet(x, layer, batch, case.slots, case.pool)[:kept])
        kernels.end_step((torch.arange(count) >= kept - 1).int(), x, batch, case.slots, case.pool)
        start += kept
    return torch.cat(outputs)


@pytest.mark.parametrize("log", [3, 8])
def test_bits_do_not_depend_on_chunking_drafts_or_the_update_buffer(kernels, log):
    layout = make_layout(torch.bfloat16, 3, log)
    drafted = [(True, kept, wrong) for kept in (1, 2, 3, 4) for wrong in range(5 - kept)] * 2
    tokens = 41 + sum(kept for _, kept, _ in drafted)
    mixed = inputs(layout, tokens)
    whole = in_steps(kernels, make_layout(torch.bfloat16, 0, 0), mixed, [(False, tokens, 0)])
    prompt = [(False, 1, 0), (False, 7, 0), (False, 33, 0)]
    assert torch.equal(in_steps(kernels, layout, mixed, prompt + drafted), whole)
    assert torch.equal(in_steps(kernels, layout, mixed, prompt + [(True, 1, 0)] * (tokens - 41)), whole)


def test_float16_bits_do_not_depend_on_block_aligned_chunking_drafts_or_the_update_buffer(kernels):
    plain, logging = (make_layout(torch.bfloat16, *sizes, state_bytes=2) for sizes in [(0, 0), (3, 6)])
    drafted = [(True, kept, wrong) for kept in (1, 2, 3, 4) for wrong in range(5 - kept)]
    generated = sum(kept for _, kept, _ in drafted)
    mixed = inputs(plain, 70 + generated)
    whole = in_steps(kernels, plain, mixed, [(False, 70, 0)] + [(True, 1, 0)] * generated)
    assert torch.equal(in_steps(kernels, logging, mixed, [(False, 64, 0), (False, 6, 0), *drafted]), whole)
