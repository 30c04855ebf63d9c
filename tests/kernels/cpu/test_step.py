import itertools

import pytest
import torch

from pagemill.engine.tuning.selftest.cases import RowCase, copied, make_case, noise
from pagemill.kernels.batch import FROM_SLOT, INVALID, MAX_COUNT
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
LAYOUT = Layout(4, 1, 1, 16, 1, 1, 1, 32, max_drafts=3, max_updates=4, hidden=24)
PENALTIES = [0.7, 0.4, 1.3]


def assert_same(actual, expected):
    assert actual.batch.chunks == expected.batch.chunks
    torch.testing.assert_close(*(vars(each.batch) | {"chunks": None} for each in (actual, expected)), rtol=0, atol=0)
    torch.testing.assert_close(vars(actual.slots), vars(expected.slots), rtol=0, atol=0)
    assert torch.equal(actual.pool.data.view(torch.int32), expected.pool.data.view(torch.int32))


def samples(kernels, logits, case, token_count):
    logits_indices = torch.arange(len(logits), dtype=torch.int32).where(case.batch.row >= 0, -1)
    return kernels.sample(logits, logits_indices, case.batch, case.slots, token_count).tolist()


@pytest.mark.parametrize("spread", [0.3, 4])
def test_samples_match_the_reference_for_each_mix_of_settings(kernels, spread):
    settings = list(itertools.product([0, 0.6, 1.5], [0, 1, 20, 9999], [1, 0.8], [0, 0.2], [[0, 0, 1], PENALTIES]))
    case = make_case(Layout(4, 1, 1, 4), torch.float32, [RowCase(5, 3)] * len(settings), [], padding=1, vocab=1024)
    for slot, (temperature, top_k, top_p, min_p, penalties) in zip(case.batch.slot, settings):
        case.slots.sampling_params[slot], case.slots.top_k[slot] = (
            torch.tensor([temperature, top_p, min_p, *penalties]),
            top_k,
        )
    case.slots.token_counts.copy_((3 * noise(*case.slots.token_counts.shape)).clamp(min=0))
    # Rounding to bfloat16 creates ties.
    logits = (spread * noise(case.batch.tokens, 1024, seed=1)).bfloat16().float()
    logits[:, 1003:], logits[::2, 100:700] = 99, -torch.inf
    # Each draft gets a large logit, so that its own penalty decides the sample.
    logits[torch.arange(len(logits)), case.batch.token.long()] = 3.5 * spread
    before = logits.clone()
    assert samples(kernels, logits, case, 1003) == samples(REFERENCE, logits, case, 1003)
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    "sampling_params", [[1, 1, 0], [1, 0.95, 0], [1e-30, 1, 0], [1e30, 0.5, 0], [1, 1e-30, 0], [1, 1, 1]]
)
def test_samples_match_over_the_whole_vocabulary_and_at_extreme_settings(kernels, sampling_params):
    case = make_case(Layout(4, 1, 1, 4), torch.float32, [RowCase(9, 2)], [])
    case.slots.sampling_params[:, :3] = torch.tensor(sampling_params)
    logits = 2 * noise(2, 248_320)
    assert samples(kernels, logits, case, 248_077) == samples(REFERENCE, logits, case, 248_077)


@pytest.mark.parametrize("temperature", [0, 1])
def test_faulty_logits_give_no_token(kernels, temperature):
    case = make_case(Layout(4, 1, 1, 4), torch.float32, [RowCase(9, 4)], [])
    case.slots.sampling_params[:, 0] = temperature
    logits = noise(4, 40)
    logits[0, 36], logits[1, 3], logits[2:] = torch.nan, torch.inf, -torch.inf
    logits[3, 36], logits[3, 37] = -5, torch.nan
    assert samples(kernels, logits, case, 37) == [INVALID, INVALID, INVALID, 36]


@pytest.mark.parametrize("accepted", range(4))
def test_a_step_begins_and_ends_as_in_the_reference(kernels, accepted):
    generation = [RowCase(9, 4), RowCase(0, 0), RowCase(70, 4, 1), RowCase(3, 1, 4), RowCase(8, 1, 2), RowCase(5, 1)]
    case = make_case(LAYOUT, torch.float32, generation, [RowCase(0, 5), RowCase(64, 3)], padding=2)
    batch, slots = case.batch, case.slots
    batch.start[0] = batch.token[0] = batch.token[4] = FROM_SLOT
    batch.position[:], batch.first_sample[5], batch.first_sample[7], slots.token[:] = 77, -1, -1, 11
    slots.sampling_params[batch.slot[2:].long(), 3:] = torch.tensor(PENALTIES)
    slots.token_counts[:, batch.token[5]] = 2 * MAX_COUNT + 1
    sampled = batch.token[1:14].clone().clamp(min=0)
    sampled[accepted], sampled[4 + accepted], sampled[8] = 600, 601, INVALID
    expected, expected_sampled, hidden = copied(case), sampled.clone(), noise(batch.tokens, LAYOUT.hidden)
    for each, tokens, kernel_set in ((case, sampled, kernels), (expected, expected_sampled, REFERENCE)):
        kernel_set.begin_step(each.batch, each.slots)
        kernel_set.end_step(tokens, hidden, each.batch, each.slots, each.pool)
        kernel_set.copy_blocks(torch.tensor([[1, 2], [4, 3]], dtype=torch.int32), each.pool)
    assert_same(case, expected)
    assert sampled.tolist() == expected_sampled.tolist()
    assert slots.length[batch.slot[0]] == 10 + accepted
