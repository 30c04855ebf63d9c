from dataclasses import fields, replace

import pytest
import torch

from pagemill.engine.tuning.selftest.cases import RowCase, copied, make_case, make_norm, noise
from pagemill.kernels.batch import FROM_SLOT, INVALID, MAX_COUNT
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels

WIDTH = 1100
LAYOUT = Layout(
    4, 1, 1, 16, state_layers=1, key_heads=1, value_heads=2, state_dim=16, max_drafts=3, max_updates=5, hidden=WIDTH
)
KERNELS, REFERENCE = TritonKernels(torch.device("cpu")), ReferenceKernels()


def mixed_case(layout=LAYOUT):
    generation = [RowCase(70, 4, 1), RowCase(0, 0), RowCase(5, 4, min(3, layout.max_updates)), RowCase(9, 1)]
    return make_case(layout, torch.float32, generation, [RowCase(0, 260), RowCase(64, 2)], padding=3)


def assert_same_effect(case, call):
    results = []
    for kernels in (KERNELS, REFERENCE):
        mine = copied(case)
        extra = call(kernels, mine)
        values = [getattr(part, field.name) for part in (mine.batch, mine.slots) for field in fields(part)]
        results.append([extra, mine.pool.data.view(torch.int32), *filter(torch.is_tensor, values)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_begin_step():
    case = mixed_case()
    case.slots.token[:] = torch.arange(len(case.slots.token)) + 7
    case.batch.position[:] = 99
    case.batch.start[[0, 3]] = FROM_SLOT
    case.batch.token[case.batch.offset[[0, 3]].long()] = FROM_SLOT
    assert_same_effect(case, lambda kernels, mine: kernels.begin_step(mine.batch, mine.slots))


@pytest.mark.parametrize("layout", [LAYOUT, replace(LAYOUT, max_updates=3, hidden=0)])
@pytest.mark.parametrize("accepted", range(4))
@pytest.mark.parametrize("last", [11, INVALID])
def test_end_step(layout, accepted, last):
    case = mixed_case(layout)
    batch, slots = case.batch, case.slots
    batch.token[1:4], batch.token[5:8] = 5, torch.tensor([6, 7, 8])
    sampled = torch.tensor([5, 5, 5, 5, 6, 7, 8, 9, 10, last, 12], dtype=torch.int32)
    sampled[[accepted, 4 + accepted]] = last
    batch.first_sample[[3, 5]] = -1
    slots.sampling_params[batch.slot[[0, 4]].long(), 3] = 1
    slots.token_counts[:, 5], slots.token_counts[:, 11] = 2 * MAX_COUNT - 3, 1

    def end(kernels, mine):
        marked = sampled.clone()
        kernels.end_step(marked, noise(batch.tokens, WIDTH), mine.batch, mine.slots, mine.pool)
        return marked

    assert_same_effect(case, end)


@pytest.mark.parametrize("most", [1, 3])
def test_mtp_input(most):
    case = make_case(LAYOUT, torch.float32, [RowCase(70, most), RowCase(0, 0)], [RowCase(0, most), RowCase(9, 1)], 2)
    embedded, hidden = (noise(case.batch.tokens, WIDTH, seed=seed) for seed in (1, 2))
    arguments = (embedded, hidden if most > 1 else None, (make_norm(WIDTH), make_norm(WIDTH, 1)))
    got, want = (each.mtp_input(*arguments, case.batch, case.slots, case.pool) for each in (KERNELS, REFERENCE))
    torch.testing.assert_close(got[:-2], want[:-2])


def test_copy_blocks_keeps_every_bit():
    pairs = torch.tensor([[3, 1], [3, 2], [0, 5]], dtype=torch.int32)
    case = mixed_case(replace(LAYOUT, head_dim=48))
    assert_same_effect(case, lambda kernels, mine: kernels.copy_blocks(pairs, mine.pool))
