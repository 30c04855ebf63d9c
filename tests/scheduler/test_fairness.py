"""Slots are shared between requests and priorities, and a prompt's tokens between its choices."""

import random
import tracemalloc
from collections import Counter

import pytest
from simulated_device import CPU_COSTS, BlindDevice, Rig, config, drafting, text

from pagemill.scheduler.sequence import SharedTokens

SHORT_OF = {"slots": {"slots": 12}, "blocks": {"slots": 64, "blocks": 200, "max_length": 2200}}


def blind(overlap=False, **changes):
    return Rig(settings := config(**changes), overlap, CPU_COSTS, BlindDevice(settings))


def slots(sequences):
    return sum(sequence.slot >= 0 for sequence in sequences)


def steps_to_start(rig, sequence, most=500):
    for step in range(most):
        if sequence in rig.outputs:
            return step
        rig.step()
    return most


@pytest.mark.parametrize("priority", [-5, 0, 5])
@pytest.mark.parametrize("short_of", SHORT_OF)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_large_request_makes_room_whatever_its_priority(priority, short_of, overlap):
    rig = blind(overlap, **SHORT_OF[short_of])
    large = rig.add(text(100), 2000, n=128, priority=priority)
    rig.step(100)
    before = slots(large)
    assert before >= 12 and rig.stats.preemptions == 0
    for seed in range(3):
        other = rig.add(text(50, seed + 1), 20)
        assert steps_to_start(rig, other) < 12
        rig.step(25)
    assert slots(large) >= before - 2 and rig.stats.preemptions <= 6


def test_two_large_requests_make_room_for_a_third():
    rig = blind(slots=12)
    requests = []
    for seed in range(2):
        requests.append(rig.add(text(100, seed), 2000, n=64))
        rig.step(50)
    assert [slots(request) for request in requests] == [8, 4]
    others = [rig.add(text(50, 10 + seed), 2000) for seed in range(8)]
    rig.step(200)
    assert [slots(request) for request in (*requests, others)] == [5, 4, 3] and rig.stats.preemptions == 7


@pytest.mark.parametrize("short_of", SHORT_OF)
def test_a_higher_priority_preempts_single_requests(short_of):
    rig = blind(**SHORT_OF[short_of])
    for seed in range(100):
        rig.add(text(300, seed), 1500, priority=1)
    rig.step(300)
    assert steps_to_start(rig, rig.add(text(30, "equal"), 5, priority=1), 100) == 100
    assert steps_to_start(rig, rig.add(text(600, "urgent"), 5)) < 30


def test_nobody_is_preempted_for_a_prompt_that_would_still_not_fit():
    rig = blind(blocks=100, max_length=6000)
    rig.add(text(4000), 500, priority=-1)
    rig.add(text(100, 1), 500, priority=1)
    rig.step(50)
    rig.add(text(4000, 2), 5)
    rig.step(50)
    assert (rig.stats.running, rig.stats.preemptions) == (2, 0)


@pytest.mark.parametrize(("n", "max_tokens"), [(1, 60), (4, 60), (40, 10)], ids=["single", "choices", "short replies"])
def test_an_ordinary_burst_is_not_preempted(n, max_tokens):
    rig = blind(overlap=True, slots=16)
    for seed in range(200 // n):
        rig.add(text(100, seed), max_tokens + seed % 5, n=n)
    rig.drain()
    assert rig.stats.preemptions == 0


@pytest.mark.parametrize("rest", [0, 3], ids=["without a break", "with breaks too short to resume in"])
def test_a_preempted_sequence_ends_although_higher_priorities_keep_coming(rest):
    rig = blind(slots=1, deterministic=True, max_step_tokens=64)
    low = rig.add(text(500), 600, priority=9)
    rig.step(20)
    for request in range(1, 500):
        urgent = rig.add([request], 20, priority=-request)
        while not urgent.finished:
            rig.step()
        rig.step(rest)
        if low.finished:
            break
    assert low.finished and low.queue.times_displaced


@pytest.mark.parametrize("seed", range(12))
def test_in_random_traffic_no_request_keeps_every_slot_and_no_priority_waits_for_a_lower(seed):
    rng = random.Random(seed)
    rig = blind(rng.random() < 0.5, slots=rng.choice([2, 3, 8]), state_blocks=rng.choice([0, 3]))
    sequences, unfair = [], Counter()
    for step in range(5000):
        if step < 400 and rng.random() < 0.03:
            n, priority = rng.choice([1, 1, 2, 12]), rng.choice([0, 0, 0, -1, 1])
            added = rig.add(text(rng.choice([5, 70]), step), rng.choice([5, 100]), n=n, priority=priority)
            sequences += added if n > 1 else [added]
        rig.step()
        running, waiting = rig.scheduler.running, list(rig.scheduler.waiting)
        requests = {sequence.group for sequence in running}
        outsiders = [sequence for sequence in waiting if sequence.group not in requests]
        lowest = max(
            (s.priority for s in running if not s.protected and s.last_position - s.num_computed_tokens > 16),
            default=-9,
        )
        wrongs = {(each, "alone") for each in outsiders[:1] if len(requests) == 1 < len(running)}
        wrongs |= {(each, "lower") for each in waiting[:1] if each in outsiders and each.priority < lowest}
        unfair = Counter({wrong: unfair[wrong] + 1 for wrong in wrongs})
        assert max(unfair.values(), default=0) < 20
    assert all(len(rig.outputs[sequence]) == sequence.max_tokens for sequence in sequences)


def test_choices_without_a_slot_hold_no_copy_of_their_prompt():
    rig, length = blind(slots=8, max_length=30_000, **drafting("ngram", 2)), 20_000
    prompts = [text(length, seed) for seed in range(3)]
    tracemalloc.start()
    for priority, prompt in enumerate(prompts):
        request = rig.add(prompt, 3000, n=128, priority=-priority)
        while slots(request) < 7:
            rig.step()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rig.stats.preemptions >= 14 and held < 30 * 8 * length


def test_shared_tokens_read_as_the_whole_list():
    shared, whole = SharedTokens([1, 2, 3], [4]), [1, 2, 3, 4, 5]
    shared.append(5)
    ends = [None, *range(-6, 7)]
    assert list(shared) == whole and all(shared[a:b] == whole[a:b] for a in ends for b in ends)
