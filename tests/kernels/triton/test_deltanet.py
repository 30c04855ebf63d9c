from dataclasses import replace

import pytest
import torch
from binaries import uses_tensor_cores
from deltanet_cases import BF16, DETERMINISTIC, F16, F32, PADDING, TUNING, check, run, setup
from mixer_cases import assert_close, moved_high, stepped

from pagemill.engine.tuning.selftest.cases import RowCase, copied, noise
from pagemill.engine.tuning.selftest.compiling import compile_for, recorded
from pagemill.kernels.reference import deltanet as reference
from pagemill.kernels.triton.deltanet_prefill import scan_chunks
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.triton.tuning import Tuning


@pytest.mark.parametrize(
    ("dtype", "state", "key_heads", "heads", "order"),
    [(F32, F32, 1, 2, reversed), (BF16, F32, 2, 4, reversed), (F16, F32, 3, 3, iter), (BF16, F16, 1, 2, reversed)],
)
def test_a_mixed_batch_matches_the_reference(dtype, state, key_heads, heads, order):
    generation = [RowCase(1, 1), PADDING, RowCase(2, 3, 1), RowCase(70, 2, 7)]
    prompts = [RowCase(0, 1), PADDING, RowCase(2, 67), RowCase(9, 2)]
    check(*setup(generation, prompts, dtype, key_heads, heads, state=state), order)


def test_every_count_of_drafts_at_every_fill_of_the_update_buffer():
    rows = [RowCase(20 + buffered + count, count, buffered) for buffered in range(9) for count in range(1, 5)]
    check(*setup(rows, [], heads=1))


def test_more_prefill_rows_than_are_looked_at_together():
    check(*setup([], [RowCase(0, 2), *[PADDING] * 31, RowCase(5, 3)], F16, heads=1))


def test_the_scan_keeps_out_of_tensor_memory():
    inputs, tuning = setup([], [RowCase(3, 67)], BF16, heads=1), Tuning(100, 2)
    (scan,) = (each for each in recorded(lambda: run(*inputs, tuning)) if each.kernel is scan_chunks)
    compiled = compile_for(scan, 100)
    assert uses_tensor_cores(compiled)
    assert "tcgen05" not in compiled.ptx
    check(*inputs, tuning=tuning)


def test_a_float16_log_is_fetched_ahead():
    (generate,) = recorded(lambda: run(*setup([RowCase(5, 1)], [], BF16, updates=6, state=F16)))
    assert compile_for(generate, 90).shared_bytes >= 6 * 2 * 128 * 2


def test_without_a_log_the_matrix_is_always_written():
    check(*setup([RowCase(5, 1), RowCase(1, 1)], [RowCase(4, 5)], drafts=0, updates=0))


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_extreme_rates_and_gates(dtype):
    mixed, layer, case = setup([RowCase(9, 4)], [RowCase(7, 64)], dtype, heads=3)
    gates = 100 * noise(case.batch.tokens, 6, seed=1).sign()
    # Tokens that forget everything, and then a long run whose small decays must still count.
    gates[24:, :3] = -9 + noise(case.batch.tokens - 24, 3, seed=2)
    mixed[:, -6:] = gates
    check(mixed, replace(layer, rate=-torch.tensor([-10.0, 0.0, 5.0]).exp()), case)


@pytest.mark.parametrize(("dtype", "period"), [(F32, 1), (F16, 1), (BF16, 1), (F16, 3)])
def test_a_run_of_the_same_tokens(dtype, period):
    """One chunk only: a second would correct what the first got wrong in the matrix."""
    mixed, layer, case = setup([], [RowCase(0, 64)], dtype, heads=5)
    mixed = mixed[torch.arange(len(mixed)) % period]
    mixed[:, -5:] = torch.tensor([100.0, 2.0, 0.3, -0.7, -2.0])
    check(mixed, replace(layer, rate=-torch.full((5,), -10.0).exp()), case)


@pytest.mark.parametrize("scale", [0.02, 3000])
def test_float16_holds_small_and_large_inputs(scale):
    mixed, layer, case = setup([RowCase(1, 1)], [RowCase(0, 70)], F16)
    mixed[:, : 4 * 128] *= scale
    check(mixed, layer, case)


@pytest.mark.parametrize("tuning", [TUNING, DETERMINISTIC])
def test_a_float16_state_saturates(tuning):
    mixed, layer, case = setup([RowCase(9, 2, 7), RowCase(9, 2)], [RowCase(0, 3)], BF16, heads=1, state=F16)
    mixed[:, 2 * 128 : 3 * 128] *= 1e8
    assert run(mixed, layer, case, tuning)[:7].isfinite().all()
    written, buffered, prompted = (reference.State(1, slot, case.slots, case.pool) for slot in case.batch.slot.tolist())
    assert buffered.updates[:, :2].abs().max() == prompted.matrix.abs().max() == 65504
    assert written.matrix.isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "state", "tuning"), [(F32, F32, TUNING), (BF16, F32, TUNING), (BF16, F16, DETERMINISTIC)]
)
def test_a_prompt_has_the_same_bits_wherever_it_is_cut_between_blocks(dtype, state, tuning):
    mixed, layer, case = setup([], [RowCase(0, 70), RowCase(0, 3)], dtype, heads=1, state=state)
    cut = copied(case)
    whole = run(mixed, layer, case, tuning)
    parts = [run(mixed[a:b], layer, stepped(cut, [(0, a, b - a)], False), tuning) for a, b in [(0, 64), (64, 70)]]
    assert torch.equal(torch.cat(parts), whole[:70])
    states = [reference.State(layer.layer, int(case.batch.slot[0]), each.slots, each.pool) for each in (case, cut)]
    assert torch.equal(states[0].matrix, states[1].matrix)


@pytest.mark.parametrize(("state", "tuning"), [(F32, TUNING), (F16, DETERMINISTIC)])
def test_drafts_and_write_backs_leave_the_bits_of_plain_decoding(state, tuning):
    """Every step checks three drafts, of which none to all are right."""
    _, layer, case = setup([RowCase(5, 1)], [], heads=1, updates=4, state=state)
    plain = setup([RowCase(5, 1)], [], heads=1, drafts=0, updates=0, state=state)[2]
    mixed = noise(16, 4 * 128 + 2)
    expected = torch.cat(
        [run(mixed[t : t + 1], layer, stepped(plain, [(0, 5 + t, 1)], True), tuning) for t in range(14)]
    )
    done, buffered = 0, 0
    for accepted in (1, 4, 2, 1, 3, 2, 1):
        drafted = torch.cat((mixed[done : done + accepted], noise(4 - accepted, mixed.shape[1], seed=1 + done)))
        case.slots.num_updates[:] = buffered
        found = run(drafted, layer, stepped(case, [(0, 5 + done, 4)], generating=True), tuning)
        assert torch.equal(found[:accepted], expected[done : done + accepted])
        done, buffered = done + accepted, buffered + accepted if buffered + 4 <= 4 else accepted - 1


def test_blocks_past_the_reach_of_32_bits(tmp_path):
    mixed, layer, low = setup([RowCase(9, 2, 7)], [RowCase(3, 2)], BF16, heads=1)
    high = moved_high(low, tmp_path)
    assert torch.equal(run(mixed, layer, high)[:4], run(mixed, layer, low)[:4])
    assert_close(high.pool.words[-len(low.pool.words) :], low.pool.words, 0)


def test_decoding_takes_one_launch():
    launches = []
    with intercepted(launches.append):
        run(*setup([RowCase(5, 1), RowCase(9, 4, 8)], []))
    assert len(launches) == 1
