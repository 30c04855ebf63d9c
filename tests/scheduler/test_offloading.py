"""What goes to the tiers, and when it comes back. `test_properties.py` has the random traffic."""

import random

import pytest
from simulated_device import CPU_COSTS, POISON, Device, Rig, config, text
from simulated_tiers import Tiers

from pagemill.scheduler.offloading.transfers import Load, Transfer


def rig_with(capacity=None, **changes):
    """The pool holds about two prompts of 300 tokens."""
    settings = config(**{"blocks": 22, "max_length": 640} | changes)
    device = Device(settings)
    return Rig(settings, True, CPU_COSTS, device, Tiers(device, capacity or {"host": 500}, random.Random(0)))


def fill(rig, conversations=6):
    for seed in range(conversations):
        rig.ask(text(300, seed), hints=(300,))


def loads(rig):
    return [each.work for each in rig.tiers.sent if isinstance(each, Transfer) and isinstance(each.work, Load)]


@pytest.mark.parametrize("state_blocks", [0, 4])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicted_prefixes_come_back_for_their_own_salt_until_a_reset(tier, state_blocks):
    rig = rig_with({tier: 500}, state_blocks=state_blocks)
    fill(rig, 10)
    assert rig.ask(text(300, 0), salt="other") == 300
    sequences = [rig.add(text(300, seed) + text(20)) for seed in range(5)]
    rig.drain()
    assert [each.num_cached_tokens for each in sequences] == [256] * 5
    assert getattr(rig.stats, f"{tier}_hits") == rig.stats.prefix_hits == 5 * 256
    rig.scheduler.reset_prefix_cache()
    assert rig.ask(text(300, 5)) == 300


def test_kv_without_a_state_at_its_end_is_not_stored():
    rig = rig_with()
    rig.ask(text(300), 100)
    assert not rig.tiers.entries["host"]
    rig.ask(text(300, 1), 100, hints=(130,))
    assert sorted(map(len, rig.tiers.entries["host"].values())) == [1, 1, 4]


def test_a_burst_loads_its_prefix_once_and_delays_nobody_else():
    rig = rig_with(blocks=40)
    fill(rig, 10)
    rig.tiers.speed = 0
    burst, other = [rig.add(text(300, 0) + text(5, seed)) for seed in range(3)], rig.add(text(10), 5)
    rig.step(10)
    assert other.finished and not any(each.finished for each in burst)
    rig.tiers.speed = 1
    rig.drain()
    assert len(loads(rig)) == 1 and [each.num_cached_tokens for each in burst] == [256] * 3


@pytest.mark.parametrize("state_blocks", [0, 1])
def test_stores_that_fall_behind_do_not_fill_the_pool(state_blocks):
    rig = rig_with(blocks=26, state_blocks=state_blocks)
    rig.tiers.speed = 0
    for seed in range(10):
        sequence = rig.add(text(600, seed), 5, hints=(600,))
        rig.step(20)
        assert sequence.finished and rig.tiers.under_way


def test_a_load_does_not_wait_for_a_long_prefill():
    rig = rig_with(blocks=60, max_length=3000, max_step_tokens=64)
    rig.ask(text(2000), hints=(2000,))
    fill(rig)
    rig.ask(text(2900, 7))
    long = rig.add(text(900, 8))
    rig.step(2)
    again = rig.add(text(2000))
    rig.step(6)
    assert again.finished and not long.finished


def test_a_prefix_is_computed_where_that_is_quicker():
    rig = rig_with({"disk": 500})
    rig.tiers.block_bytes, rig.tiers.load_seconds = 2**27, 10_000
    fill(rig, 12)
    computed = [rig.ask(text(300, seed)) for seed in range(2)]
    assert computed == [300 - 256, 300]

    rig = rig_with()
    rig.tiers.block_bytes = 2**40
    fill(rig)
    assert not rig.tiers.entries["host"]


@pytest.mark.parametrize("changes", [{}, {"deterministic": True}, {"state_blocks": 0}, {"prefix_caching": False}])
def test_preempted_sequences_resume_with_nothing_recomputed(changes):
    rig = rig_with(**changes)
    rig.scheduler._admission.lengths.expected_last_position = lambda sequence: 0
    sequences = [rig.add(text(50, seed), 400) for seed in range(4)]
    rig.drain()
    assert rig.stats.preemptions and not rig.stats.recomputed_tokens
    assert rig.stats.computed_tokens == 4 * (50 + 399)
    assert all(rig.outputs[each] == rig.device.reply(each) for each in sequences)


def test_a_higher_priority_displaces_no_more_sequences_while_a_live_state_is_being_copied():
    rig = rig_with(blocks=19)
    for seed in range(3):
        rig.add(text(70, seed), 50)
    rig.step(5)
    rig.tiers.speed = 0
    urgent = rig.add(text(70, 9), priority=-1)
    rig.step(20)
    rig.tiers.speed = 1
    rig.step(4)
    assert urgent.finished and rig.stats.preemptions == 1


def test_what_led_to_nan_logits_leaves_the_tiers():
    rig = rig_with({"host": 500, "disk": 500})
    rig.ask([*text(100), POISON, *text(200)], hints=(300,))
    assert any(isinstance(each, Transfer) for each in rig.tiers.sent) and not any(rig.tiers.entries.values())


def test_a_failed_load_is_computed_and_stored_again():
    rig = rig_with()
    fill(rig)
    rig.tiers.failures = 1
    assert rig.ask(text(300, 0), hints=(300,)) == 300
    rig.tiers.failures = 0
    for seed in (10, 11, 12):
        rig.ask(text(300, seed), hints=(300,))
    assert rig.ask(text(300, 0)) == 300 - 256
