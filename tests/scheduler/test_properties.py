"""Random traffic on random pools. The simulated device checks every read and write of every plan."""

import random
from collections import Counter

import pytest
from simulated_device import CPU_COSTS, GPU_COSTS, POISON, Device, Rig, config, drafting, text
from simulated_tiers import Tiers

from pagemill.scheduler.offloading.transfers import Cancel, RestoreSlot
from pagemill.scheduler.sequence import Status


def random_tiers(rng, device):
    capacity = {tier: rng.choice([6, 20, 500]) for tier in rng.choice([["host"], ["disk"], ["host", "disk"]])}
    return Tiers(device, capacity, rng, speed=rng.choice([0.05, 0.3, 1]), failures=rng.choice([0, 0, 0.3]))


def random_rig(rng, offloading):
    state_blocks, max_length = rng.choice([0, 1, 3]), rng.choice([130, 320, 500])
    slots, deterministic, chunked = rng.choice([1, 2, 5, 12]), rng.random() < 0.3, rng.random() < 0.85
    drafts = rng.choice(["off", "off", "ngram", "mtp", "mtp ngram", "block mtp ngram"])
    settings = config(
        blocks=1 + state_blocks + -(-max_length // 64) + rng.choice([0, 1, 3, 6, 12, 25, 200]),
        state_blocks=state_blocks,
        slots=slots,
        max_length=max_length,
        max_step_tokens=rng.choice([64 if deterministic else max(slots, 7), 100, 600]) if chunked else max_length,
        max_prefill_rows=rng.choice([1, 3, 32]),
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=chunked,
        target_step_seconds=rng.choice([None, None, 0.03, 0.2]),
        deterministic=deterministic,
        adaptive_drafts=rng.random() < 0.4,
        **drafting(drafts, rng.choice([1, 3, 7, 15])),
    )
    device = Device(settings, vocabulary=rng.choice([3, 30, 500]))
    tiers = random_tiers(rng, device) if offloading else None
    return Rig(settings, rng.random() < 0.5, rng.choice([CPU_COSTS, GPU_COSTS]), device, tiers)


def add_random_request(rig, rng, earlier):
    room = rig.scheduler.config.max_length
    stem = rng.choice(earlier).tokens if earlier and rng.random() < 0.7 else []
    stem = stem[: rng.choice([64, 128, 129, rng.randrange(room), room])]
    prompt = (stem + text(rng.choice([0, 1, 10, 64, 150]), rng.random()))[: room - 1] or [5]
    if rng.random() < 0.04:
        prompt[rng.randrange(len(prompt))] = POISON
    choices = rig.add(
        prompt,
        min(rng.choice([0, 1, 2, 20, 70, 200, 200]), room - len(prompt)),
        n=rng.choice([1, 1, 1, 1, 2, 4]),
        stop_tokens=frozenset(rng.choice([[], [2], [7]])),
        priority=rng.choice([0, 0, 0, -1, 5]),
        group=rng.randrange(4),
        salt=rng.choice(["", "", "", "a"]),
        hints=tuple(rng.randint(0, len(prompt)) for _ in range(rng.randrange(4))),
        reads_cache=rng.random() < 0.9,
    )
    earlier += choices if isinstance(choices, list) else [choices]


def assert_every_reference_has_an_owner(rig):
    scheduler = rig.scheduler
    cache, owners = scheduler._kv_cache.cache, Counter()
    for sequence in scheduler.running:
        owners.update(sequence.block_table + sequence.state_blocks)
    for fork in scheduler._kv_cache.forks.with_blocks:
        owners.update(fork.reserved + (fork.prefix.shared if fork.prefix else []))
    if rig.tiers:
        owners.update(rig.tiers.pool_references())
        loads = scheduler._offloading.loads
        for load in (*loads.reservations.values(), *loads.abandoned):
            owners.update(load.kv + load.private + (load.snapshot.blocks if load.snapshot else []))
    live = set(owners)
    nodes = list(cache.root.children.values())
    for node in nodes:
        nodes += node.children.values()
        owners.update([node.block, *(node.snapshot.blocks if node.snapshot else [])])
    assert owners == {block: count for block, count in enumerate(cache.ref_counts) if count}
    assert sorted([*owners, *cache.free_blocks]) == list(range(1, scheduler.config.blocks))
    assert cache.num_evictable_blocks == len(owners) - len(live)


def run_random_traffic(seed, offloading=False):
    rng, sequences = random.Random(seed), []
    rig = random_rig(rng, offloading)
    if seed % 2:  # This forecast is always wrong, so that the pool runs out.
        rig.scheduler._admission.lengths.expected_last_position = lambda sequence: 0

    def disturb():
        if rng.random() < 0.03 and (live := [sequence for sequence in sequences if not sequence.finished]):
            rig.scheduler.abort(rng.choice(live))
        if seed % 3 == 0 and rng.random() < 0.05:
            rig.scheduler.reset_prefix_cache()
            assert not rig.scheduler._kv_cache.cache.num_evictable_blocks

    for _ in range(10 if offloading else 6):
        for _ in range(rng.choice([1, 2, 6])):
            add_random_request(rig, rng, sequences)
        for _ in range(rng.choice([1, 3, 40])):
            disturb()
            plan = rig.launch()
            disturb()
            rig.collect(plan)
            assert_every_reference_has_an_owner(rig)
    rig.drain()
    assert_every_reference_has_an_owner(rig)

    for sequence in sequences:
        output, reply = rig.outputs.get(sequence, []), rig.device.reply(sequence)
        assert output == sequence.tokens[sequence.prompt_length :]
        if sequence.status is Status.FINISHED_ABORTED:
            assert output == reply[: len(output)]
            continue
        assert output == reply and sequence in rig.outputs
        failed = POISON in sequence.tokens and sequence.max_tokens
        stopped = sequence.stop_tokens.intersection(output[-1:])
        ended = Status.FINISHED_STOPPED if stopped else Status.FINISHED_LENGTH
        assert sequence.status is (Status.FINISHED_ERROR if failed else ended)
    stats = rig.stats
    assert (stats.running, stats.waiting, stats.kv_blocks, stats.state_blocks) == (0, 0, 0, 0)
    assert not rig.scheduler._kv_cache.forks._forks and not rig.scheduler.waiting._group_turns
    if offloading:
        manager = rig.scheduler._offloading
        assert not (
            manager.stores.live_states or manager.loads.waiting or manager.loads.failed or rig.tiers.saved_slots
        )
    return rig


@pytest.mark.parametrize("first_seed", range(0, 240, 60))
def test_every_request_ends_rightly_and_no_block_leaks(first_seed):
    runs = [run_random_traffic(seed).stats for seed in range(first_seed, first_seed + 60)]
    for counter in ("preemptions", "prefix_hits", "accepted_tokens", "cached_blocks"):
        assert any(getattr(stats, counter) for stats in runs), f"the traffic never brings about {counter}"


def test_the_same_holds_with_tiers_whose_copies_meet_aborts_evictions_and_resets():
    rigs = [run_random_traffic(seed, offloading=True) for seed in range(60)]
    assert any(rig.stats.host_hits for rig in rigs) and any(rig.stats.disk_hits for rig in rigs)
    assert {Cancel, RestoreSlot} <= {type(message) for rig in rigs for message in rig.tiers.sent}
