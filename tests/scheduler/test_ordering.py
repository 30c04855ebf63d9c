"""The order of prefills and the duration of steps, on a simulated clock."""

from itertools import pairwise
from statistics import median

import pytest
from simulated_device import CPU_COSTS, GPU_COSTS, BlindDevice, Rig, config, text


def streaming(coefficients=GPU_COSTS, overlap=False, **changes):
    """Four live streams, whose prompts have shown the cost model what a prompt costs."""
    rig = Rig(settings := config(**changes), overlap, coefficients, BlindDevice(settings))
    streams = []
    for seed in range(4):
        streams.append(rig.add(text(100, seed), 4000))
        rig.step(20)
    return rig, streams[0]


def ttft(rig, sequence):
    arrival = rig.clock
    while sequence not in rig.times:
        rig.step()
    return rig.times[sequence][0] - arrival


def gaps(rig, stream, since=0.0):
    return [after - before for before, after in pairwise(rig.times[stream]) if before >= since]


@pytest.mark.parametrize("coefficients", [CPU_COSTS, GPU_COSTS])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_prompt_neither_freezes_streams_nor_waits_long(coefficients, overlap):
    rig, stream = streaming(coefficients, overlap)
    usual, arrival = median(gaps(rig, stream)), rig.clock
    chunked = ttft(rig, rig.add(text(2000, "long")))
    assert max(gaps(rig, stream, arrival)) < 4.5 * usual
    whole, _ = streaming(coefficients, overlap, chunked_prefill=False, max_step_tokens=16384)
    assert chunked < 1.5 * ttft(whole, whole.add(text(2000, "long")))
    assert max(row.count for plan in whole.plans for row in plan.prefill) == 2000


def test_a_given_target_holds_with_a_deep_queue_and_a_long_context():
    rig, stream = streaming(target_step_seconds=0.05)
    arrival = rig.clock
    requests = [rig.add(text(15000 if seed == 0 else 300, f"queued {seed}")) for seed in range(100)]
    while not all(request.finished for request in requests):
        rig.step()
    assert 0.045 < median(gaps(rig, stream, arrival)) <= max(gaps(rig, stream, arrival)) < 0.056


def test_prompts_advance_under_a_target_that_decoding_alone_misses():
    rig, _ = streaming(target_step_seconds=0.001)
    assert ttft(rig, rig.add(text(300, "late"))) < 2


def test_with_nobody_streaming_a_step_is_as_large_as_allowed():
    rig = Rig(config(), coefficients=CPU_COSTS)
    rig.ask(text(5000))
    assert [plan.prefill[0].count for plan in rig.plans] == [2048, 2048, 904]


def test_a_short_prompt_passes_a_long_one():
    rig, _ = streaming()
    long = rig.add(text(16000, "long"))
    rig.step(2)
    assert ttft(rig, rig.add(text(50, "short"))) < 0.2
    assert long not in rig.times


def test_a_long_prompt_ends_although_short_ones_keep_coming():
    rig, _ = streaming()
    long = rig.add(text(4000, "long"))
    for step in range(60):
        for index in range(12):
            rig.add(text(100, f"{step} {index}"))
        rig.step()
    assert long.finished


def test_a_prompt_that_needs_most_of_the_pool_is_passed_but_not_for_ever():
    rig = Rig(settings := config(blocks=100, max_length=6000), device=BlindDevice(settings))
    rig.add(text(100), 40)
    rig.step()
    large, small = rig.add(text(5900, "large")), []
    while not large.finished:
        small.append(rig.add(text(100, len(small) + 1), 40))
        rig.step(5)
        assert len(small) < 100
    assert rig.times[small[0]][0] < rig.times[large][0]


def test_a_chat_is_not_stuck_behind_a_request_with_5000_prompts():
    rig = Rig(settings := config(slots=4), device=BlindDevice(settings))
    batch = [rig.add([seed, 1, 2], 8, group=-1) for seed in range(5000)]
    rig.step(30)
    before = len(rig.times)
    ttft(rig, rig.add(text(500)))
    assert len(rig.times) - before < 30 and not batch[-1].finished


def test_lower_priority_numbers_run_first_and_equals_in_order():
    rig = Rig(config(slots=1))
    requests = [rig.add(text(10, seed), 3, priority=priority) for seed, priority in enumerate([1, 0, 1, -2, 0])]
    rig.drain()
    assert [requests.index(sequence) for sequence in rig.times] == [3, 1, 4, 0, 2]


def test_a_low_priority_does_not_starve():
    rig = Rig(config(slots=1), coefficients=CPU_COSTS)
    low = rig.add(text(10), priority=9)
    while not low.finished:
        rig.add(text(50, rig.clock))
        rig.add(text(50, -1 - rig.clock))
        rig.step()
        assert rig.clock < 40
    assert rig.clock > 30
