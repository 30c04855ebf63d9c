"""Bursts of requests in small pools, and the scheduler's own work in large ones."""

import random
import sys

import pytest
from simulated_device import BlindDevice, Rig, config, text

from pagemill.kernels.layout import Layout


class StoppingDevice(BlindDevice):
    """Ends each reply, with token 0, after as many tokens as its prompt's first token says."""

    def run(self, plan):
        rows = plan.decode + plan.prefill
        ends = [row.start + row.count >= row.sequence.prompt_length + row.sequence.tokens[0] - 1 for row in rows]
        return [[0 if end else 1] * row.samples for row, end in zip(rows, ends)]


def burst(lengths, max_tokens=None, prompt=256, overlap=True, **changes):
    rig = Rig(settings := config(**changes), overlap, device=StoppingDevice(settings))
    for seed, length in enumerate(lengths):
        stop = frozenset([0] if max_tokens else [])
        rig.add([length, *text(prompt - 1, seed)], max_tokens or length, stop_tokens=stop)
    rig.drain()
    return rig


def largest_batch(rig):
    return max(len(plan.decode) for plan in rig.plans)


@pytest.mark.parametrize(
    ("layout", "slots"),
    [(Layout(2, 8, 4, 256, 24, 16, 32, 128), 155), (Layout(2, 9, 4, 256, 24, 16, 32, 128, 3, 6, 2560), 135)],
    ids=["plain", "mtp"],
)
def test_slots_of_384_tokens_in_the_4b_pool(layout, slots):
    blocks = int(9.45 * 2**30) // layout.block_bytes
    settings = {"blocks": blocks, "state_blocks": layout.state_blocks, "max_step_tokens": 8192}
    rig = burst([128] * 200, slots=256, target_step_seconds=10, **settings)
    assert largest_batch(rig) >= slots
    assert rig.stats.preemptions == 0


@pytest.mark.parametrize("state_blocks", [0, 25])
@pytest.mark.parametrize("max_tokens", [None, 3000], ids=["known lengths", "unknown lengths"])
def test_a_starved_pool_wastes_little_and_matches_the_best_fixed_batch(state_blocks, max_tokens):
    lengths = random.Random(0).choices(range(30, 400), k=72)
    pool = {"state_blocks": state_blocks, "blocks": 12 * (state_blocks + 8), "max_length": 3300}
    rig = burst(lengths, max_tokens, slots=64, **pool)
    assert rig.stats.recomputed_tokens < 0.05 * rig.stats.computed_tokens
    assert 0.9 * rig.clock < min(burst(lengths, max_tokens, slots=slots, **pool).clock for slots in (10, 12))


@pytest.mark.parametrize("state_blocks", [0, 25])
def test_huge_caps_with_short_answers_reach_the_same_batch(state_blocks):
    pool = {"state_blocks": state_blocks, "blocks": 1 + 20 * (state_blocks + 5), "slots": 64, "max_length": 6000}
    assert largest_batch(burst([40] * 60, 5000, **pool)) == largest_batch(burst([40] * 60, **pool)) == 20


def test_a_preempted_sequence_resumes_from_what_it_left_in_the_cache():
    rig = Rig(config(state_blocks=0, blocks=21, max_length=1280))
    rig.scheduler._admission.lengths.expected_last_position = lambda sequence: 0
    pair = [rig.add(text(500, seed), 200) for seed in range(2)]
    rig.drain()
    assert [rig.outputs[sequence] for sequence in pair] == [rig.device.reply(sequence) for sequence in pair]
    assert (rig.stats.preemptions, rig.stats.recomputed_tokens) == (1, 64)


def test_the_lowest_priority_is_preempted():
    rig = Rig(config(state_blocks=1, blocks=23, max_length=1280))
    rig.scheduler._admission.lengths.expected_last_position = lambda sequence: 0
    low, high = rig.add(text(600), 300, priority=1), rig.add(text(400, 1), 300)
    rig.drain()
    assert low.was_preempted and not high.was_preempted


def test_an_abort_frees_its_blocks_at_once():
    rig = Rig(config(), overlap=True)
    sequence = rig.add(text(100), 1000)
    rig.step(5)
    assert (rig.stats.running, rig.stats.kv_blocks, rig.stats.state_blocks) == (1, 2, 4)
    rig.scheduler.abort(sequence)
    assert (rig.stats.running, rig.stats.kv_blocks, rig.stats.state_blocks) == (0, 0, 0)


def lines_run(action):
    """Counts the scheduler's executed lines, a measure of work that no other process can disturb."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace if "pagemill.scheduler" in frame.f_globals["__name__"] else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return lines


def test_a_steps_work_follows_the_batch_and_not_the_queue_or_the_cache():
    def work(slots, queued, blocks):
        rig = Rig(settings := config(slots=slots, blocks=blocks, max_length=4000), device=BlindDevice(settings))
        for seed in range(blocks // 50):
            rig.ask([seed] * 3300, hints=(3300,))
        assert rig.stats.cached_blocks > blocks - 20
        for seed in range(queued):
            rig.add([-seed - 1] * 70, 20 + seed % 20, hints=(70,))
        rig.step(30)
        return lines_run(lambda: rig.step(30))

    small = work(16, 200, 500)
    assert work(16, 10_000, 5000) < 1.1 * small
    assert work(128, 1000, 5000) < 8 * small


def test_the_work_for_a_prompt_follows_its_length():
    def work(length):
        rig = Rig(settings := config(max_length=32768, max_step_tokens=128), device=BlindDevice(settings))
        for seed in range(4):
            rig.add(text(length) + text(100, seed + 1), 5, hints=(length,))
        return lines_run(rig.drain)

    assert work(30_000) < 11 * work(3000)
