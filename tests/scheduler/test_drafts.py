"""Drafts are used where they raise throughput, and cost next to nothing where they do not."""

import random
from statistics import median, mode

import pytest
from simulated_device import CPU_COSTS, GPU_COSTS, Rig, config, drafting, text

from pagemill.scheduler.ngrams import MatchRates, NgramLookup


class Reciter:
    """Every sequence continues with `script`. A drafter is right with the chance `acceptance`, or with its own."""

    def __init__(self, script, acceptance):
        self.script, self.acceptance, self.random, self.said = script, acceptance, random.Random(0), {}

    def run(self, plan):
        by_drafter = isinstance(self.acceptance, dict) and plan.drafter
        self.chance = self.acceptance[plan.drafter.name] if by_drafter else self.acceptance
        return [self.say(row) for row in plan.decode] + [self.say(row, 0) for row in plan.prefill]

    def say(self, row, drafts=None):
        at, drafts, accepted = self.said.get(row.sequence, 0), row.count - 1 if drafts is None else drafts, 0
        while accepted < drafts and (
            row.ngram_drafts[accepted] == self.script[at + accepted]
            if row.ngram_drafts
            else self.random.random() < self.chance
        ):
            accepted += 1
        tokens = self.script[at : at + 1 + accepted] * row.samples
        self.said[row.sequence] = at + len(tokens)
        return tokens


def run(drafts, script, acceptance=0.0, streams=1, coefficients=GPU_COSTS, overlap=False, adaptive=True, most=3):
    settings = config(adaptive_drafts=adaptive, slots=streams, prefix_caching=False, **drafting(drafts, most))
    rig = Rig(settings, overlap, coefficients, Reciter(script, acceptance))
    for _ in range(streams):
        rig.add(text(20), len(script))
    rig.drain()
    assert all(output == script for output in rig.outputs.values())
    return rig


def speedup(drafts, script, **settings):
    return run("off", script, **settings).clock / run(drafts, script, **settings).clock


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("coefficients", [CPU_COSTS, GPU_COSTS])
class TestAdaptiveDraftCount:
    def test_a_good_head_speeds_one_stream_up(self, coefficients, overlap):
        assert speedup("mtp", text(400, 1), acceptance=0.9, coefficients=coefficients, overlap=overlap) > 1.6

    @pytest.mark.parametrize("streams", [1, 32])
    def test_a_useless_head_costs_under_three_percent(self, coefficients, overlap, streams):
        assert speedup("mtp", text(300, 1), streams=streams, coefficients=coefficients, overlap=overlap) > 0.97

    def test_ngrams_speed_a_repeated_passage_up(self, coefficients, overlap):
        assert speedup("ngram", text(20) * 15, coefficients=coefficients, overlap=overlap) > 2.5

    @pytest.mark.parametrize("streams", [1, 32])
    def test_ngrams_that_mislead_cost_under_three_percent(self, coefficients, overlap, streams):
        script = random.Random(1).choices(range(12), k=300)
        assert speedup("ngram", script, streams=streams, coefficients=coefficients, overlap=overlap) > 0.97


def test_probes_keep_to_their_share_where_a_draft_costs_as_much_as_a_token():
    coefficients = CPU_COSTS._replace(decode_rows=0.015, drafts=0.02)
    rig = run("mtp", text(300, 1), streams=32, coefficients=coefficients)
    rig.ask(text(20), 300)  # One stream alone shows the cost model how little the pass over the weights takes.
    rig.plans.clear()
    for _ in range(32):
        rig.add(text(20), 300)
    rig.drain()
    assert 1 <= sum(any(row.count > 1 for row in plan.decode) for plan in rig.plans) <= 3


def test_drafting_comes_back_when_the_head_starts_to_be_right():
    rig = run("mtp", text(3000, 1))
    rig.device.acceptance = 0.95
    rig.ask(text(20), 3000)
    assert [plan.decode[0].count for plan in rig.plans[-30:-10]] == [4] * 20


def test_a_fixed_count_drafts_whatever_it_costs_and_counts_it():
    stats = run("mtp", text(101, 1), adaptive=False).stats
    assert (stats.drafts, stats.draft_tokens, stats.accepted_tokens) == (99, 97 * 3 + 2 + 1, 0)
    assert stats.computed_tokens == 20 + 100


def test_accepted_drafts_are_counted_by_position():
    stats = run("mtp", text(3000, 1), acceptance=0.5, adaptive=False).stats
    assert sum(stats.accepted_by_position) == stats.accepted_tokens
    assert [count / stats.drafts for count in stats.accepted_by_position] == pytest.approx([0.5, 0.25, 0.125], abs=0.03)


def usual_choice(rig):
    """Returns the commonest drafter and number of drafts in the middle of a run."""
    plans = [plan for plan in rig.plans[len(rig.plans) // 3 : -len(rig.plans) // 3] if plan.decode]
    drafter = mode(plan.drafter and plan.drafter.name for plan in plans)
    return drafter, median(plan.decode[0].count - 1 for plan in plans)


@pytest.mark.parametrize("overlap", [False, True])
class TestSeveralSources:
    def run(self, acceptance, overlap, length=900, **settings):
        return run("block mtp ngram", text(length, 1), acceptance, overlap=overlap, most=15, **settings)

    def test_one_stream_takes_long_blocks_because_they_cost_one_pass(self, overlap):
        drafter, count = usual_choice(self.run(0.88, overlap))
        assert drafter == "block" and count >= 10

    def test_load_shortens_the_drafts_and_then_ends_them(self, overlap):
        counts = [usual_choice(self.run(0.7, overlap, 150, streams=streams))[1] for streams in (1, 64)]
        assert counts[0] > counts[1] > 0
        busy = self.run(0.5, overlap, 100, streams=32, coefficients=CPU_COSTS._replace(drafts=4e-3))
        assert usual_choice(busy) == (None, 0)

    def test_the_head_takes_over_from_a_poor_block_drafter_until_that_improves(self, overlap):
        rig = self.run({"block": 0.1, "mtp": 0.95}, overlap)
        drafter, count = usual_choice(rig)
        assert drafter == "mtp" and count > 3
        rig.device.acceptance, rig.device.script = {"block": 0.95, "mtp": 0.7}, text(12000, 2)
        rig.ask(text(20), 12000)
        assert rig.plans[-20].drafter.name == "block"

    @pytest.mark.parametrize("streams", [1, 32])
    @pytest.mark.parametrize("coefficients", [CPU_COSTS, GPU_COSTS])
    def test_useless_drafters_cost_under_four_percent(self, overlap, streams, coefficients):
        settings = {"streams": streams, "coefficients": coefficients, "overlap": overlap, "most": 15}
        assert speedup("block mtp ngram", text(300, 1), **settings) > 0.96

    def test_a_copied_passage_takes_ngrams_beside_a_head(self, overlap):
        script = text(100, 1) * 9
        alone, beside = (run(names, script, 0.6, overlap=overlap, most=15) for names in ("mtp", "mtp ngram"))
        assert alone.clock > 2.5 * beside.clock


def test_ngram_drafts_follow_the_step_in_flight_where_it_will_really_end():
    tokens, lookup = [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2], NgramLookup()
    lookup.update(tokens, MatchRates(), rows=1)
    for lookup.sent, wanted in (((3, 4, 5), (7, 8)), ((3, 0, 5), (5, 6)), ((0, 4, 5), (4, 5))):
        assert lookup.propose(tokens, 4, 2, MatchRates(), min_chance=0.0)[0] == wanted


def ngram_drafts(tokens, skip=0):
    lookup = NgramLookup()
    lookup.update(tokens, MatchRates(), rows=1)
    return lookup.propose(tokens, skip, 3, MatchRates(), min_chance=0.0)[0] if lookup.matched else ()


def test_an_ngram_draft_follows_the_latest_of_the_longest_matches():
    assert ngram_drafts([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3]) == (4, 5, 6)
    assert ngram_drafts([2, 3, 4, 0, 2, 3, 5, 6, 7, 2, 3]) == (5, 6, 7)
    assert ngram_drafts([2, 3, 5, 6, 7, 8, 2, 3], skip=1) == (6, 7, 8)
    assert ngram_drafts([1, 2, 1, 2]) == (1, 2, 1)


def test_no_ngram_draft_is_made_from_one_token_or_from_bytes_that_straddle_tokens():
    assert (
        ngram_drafts([7])
        == ngram_drafts([7, 7])
        == ngram_drafts([1, 2, 3, 1])
        == ngram_drafts([256, 512, 0, 9, 1, 2])
        == ()
    )
