import re
from dataclasses import replace

import pytest
import torch
from binaries import uses_tf32
from deltanet_cases import BF16, F16, F32, PADDING, TUNING, check, run, setup
from mixer_cases import assert_close, moved_high, stepped

from pagemill.engine.tuning.selftest.cases import RowCase, copied, noise
from pagemill.engine.tuning.selftest.compiling import compile_for, recorded
from pagemill.kernels.reference import deltanet as reference
from pagemill.kernels.triton.deltanet import deltanet_generate
from pagemill.kernels.triton.deltanet_replay import deltanet_replay

REPLAY = replace(TUNING, replay_from=1)
WIDE = replace(REPLAY, wide_replay_until=1000)


def kernel_of(inputs, tuning):
    (only,) = recorded(lambda: run(*inputs, tuning))
    return only


def test_it_is_used_only_where_it_is_asked_for_and_can_be():
    def chosen(tuning=REPLAY, dtype=BF16, **sizes):
        return kernel_of(setup([RowCase(5, 1)], [], dtype, **sizes), tuning).kernel  # with padding, three tokens

    assert chosen() is chosen(replace(REPLAY, replay_from=3), F16) is deltanet_replay
    others = [TUNING, replace(REPLAY, replay_from=4), replace(REPLAY, deterministic=True)]
    assert {*map(chosen, others), chosen(dtype=F32), chosen(drafts=0, updates=0), chosen(updates=9)} == {
        deltanet_generate
    }


@pytest.mark.parametrize(
    ("dtype", "state", "key_heads", "heads", "order"),
    [(BF16, F32, 2, 4, reversed), (F16, F32, 3, 3, iter), (F16, F16, 1, 2, reversed)],
)
def test_a_mixed_batch_matches_the_reference(dtype, state, key_heads, heads, order):
    generation = [RowCase(1, 1), PADDING, RowCase(2, 3, 1), RowCase(70, 2, 7), RowCase(9, 4, 8)]
    check(*setup(generation, [RowCase(9, 2)], dtype, key_heads, heads, state=state), order, REPLAY)


@pytest.mark.parametrize(("drafts", "updates", "state"), [(3, 6, F32), (7, 7, F16), (0, 6, F16)])
def test_every_fill_of_the_update_buffer(drafts, updates, state):
    counts = sorted({1, 1 + drafts // 2, 1 + drafts})
    rows = [RowCase(20 + buffered + count, count, buffered) for buffered in range(updates + 1) for count in counts]
    check(*setup(rows, [], F16, heads=1, drafts=drafts, updates=updates, state=state), tuning=REPLAY)


@pytest.mark.parametrize(("tuning", "state"), [(REPLAY, F32), (REPLAY, F16), (WIDE, F32), (WIDE, F16), (TUNING, F32)])
def test_rows_of_up_to_16_tokens_after_up_to_15_buffered_updates(tuning, state):
    sizes = [(16, 15), (16, 0), (9, 8), (12, 9), (8, 0), (1, 15), (1, 7), (1, 8)]
    rows = [RowCase(1 + 5 * index, count, buffered) for index, (count, buffered) in enumerate(sizes)]
    inputs = setup(rows, [], F16, heads=1, drafts=15, state=state)
    assert kernel_of(inputs, tuning).options.get("TOKENS") == (tuning.replay_from and (16 if tuning is WIDE else 8))
    check(*inputs, tuning=tuning)


@pytest.mark.parametrize(("drafts", "buffered"), [(3, 7), (15, 12)])
def test_extreme_rates_and_gates(drafts, buffered):
    mixed, layer, case = setup([RowCase(9, 4), RowCase(9, 4, buffered)], [], F16, heads=3, drafts=drafts)
    mixed[:, -6:] = 100 * noise(case.batch.tokens, 6, seed=1).sign()
    state = reference.State(layer.layer, int(case.batch.slot[1]), case.slots, case.pool)
    state.decays[:, 2] = 0
    state.put_back()
    check(mixed, replace(layer, rate=-torch.tensor([-10.0, 0.0, 5.0]).exp()), case, tuning=REPLAY)


def test_a_run_of_the_same_token():
    mixed, layer, case = setup([RowCase(9, 8)], [], F16, heads=3, drafts=7)
    mixed = mixed[[0] * len(mixed)]
    mixed[:, -3:] = torch.tensor([100.0, 0.3, -2.0])
    check(mixed, replace(layer, rate=-torch.full((3,), -10.0).exp()), case, tuning=REPLAY)


@pytest.mark.parametrize("state", [F32, F16])
def test_values_past_float16_stay_finite(state):
    mixed, layer, case = setup([RowCase(9, 4, 7)], [], BF16, heads=1, state=state)
    mixed[:, 2 * 128 : 3 * 128] *= 1e8
    for start, buffered in [(9, 7), (13, 3), (17, 7)]:
        case.slots.num_updates[:] = buffered
        assert run(mixed[:4], layer, stepped(case, [(0, start, 4)], True), REPLAY).isfinite().all()


@pytest.mark.parametrize("state", [F32, F16])
def test_steps_may_alternate_with_the_recurrence(state):
    """Every step checks three drafts, of which none to all are right."""
    _, layer, case = setup([RowCase(5, 1)], [], F16, heads=1, updates=6, state=state)
    mixed, plain = noise(24, 4 * 128 + 2, dtype=F16), copied(case)
    whole = stepped(plain, [(0, 5, 24)], generating=False)
    expected = reference.deltanet(mixed, layer, whole.batch, whole.slots, whole.pool)
    done, buffered = 0, 0
    for step, accepted in enumerate((1, 4, 2, 1, 3, 2, 1, 4, 4, 1)):
        wrong = noise(4 - accepted, mixed.shape[1], seed=1 + done, dtype=F16)
        case.slots.num_updates[:] = buffered
        drafted, batch = torch.cat((mixed[done : done + accepted], wrong)), stepped(case, [(0, 5 + done, 4)], True)
        found = run(drafted, layer, batch, TUNING if step % 3 == 1 else REPLAY)
        assert_close(found[:accepted], expected[done : done + accepted], 2e-3)
        done, buffered = done + accepted, buffered + accepted if buffered + 4 <= 6 else accepted - 1


def test_blocks_past_the_reach_of_32_bits(tmp_path):
    mixed, layer, low = setup([RowCase(9, 2, 7)], [], BF16, heads=1, state=F16)
    high = moved_high(low, tmp_path)
    assert torch.equal(run(mixed, layer, high, REPLAY)[:2], run(mixed, layer, low, REPLAY)[:2])
    assert torch.equal(high.pool.words[-len(low.pool.words) :].view(torch.int32), low.pool.words.view(torch.int32))


@pytest.mark.parametrize(
    ("capability", "state", "drafts", "tuning"), [(90, F32, 15, REPLAY), (100, F16, 3, REPLAY), (90, F32, 15, WIDE)]
)
def test_its_gemms_are_shared_among_warps_and_spill_nothing(capability, state, drafts, tuning):
    inputs = setup([RowCase(5, 1 + drafts)], [], BF16, 16, 32, drafts, state=state)
    compiled = compile_for(kernel_of(inputs, replace(tuning, capability=capability)), capability)
    assert (compiled.spilled_bytes, uses_tf32(compiled)) == (0, False) and compiled.shared_bytes <= 48 * 1024
    assert not re.search("wgmma|tcgen05", compiled.ptx)
    assert 32 < compiled.ptx.count("mma.sync") < 128  # 128 if each warp took the whole dot with the matrix
