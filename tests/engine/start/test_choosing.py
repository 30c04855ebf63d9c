"""The rules of choosing, under a clock that the test sets. No test here depends on real speed."""

from dataclasses import replace

import pytest
import torch
from rigs import CPU, EVERYTHING, rig_of

from pagemill.engine.errors import StartupError
from pagemill.engine.start.choosing import Chooser
from pagemill.engine.start.contests import measured, rounds_for
from pagemill.kernels.triton.tuning import MEASURED, NarrowTile, for_device


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def chooser(seconds, **changes):
    """`seconds(tuning)` is what any work takes."""

    class Clocked(Chooser):
        def time(self, work, in_graph):
            return seconds(work.args[-1].tuning)

    rig = rig_of("miniature", CPU, quantization="int8", max_num_batched_tokens=8)
    return Clocked(rig.model, rig.layout, rig.limits, replace(rig.kernels.tuning, **changes))


def never(tuning):
    pytest.fail("a kernel was timed")


def narrow(tuning):
    return sum(isinstance(tile, NarrowTile) for tile in tuning.products.values())


def test_only_what_is_clearly_faster_is_chosen_and_later_starts_time_nothing():
    first = chooser(lambda t: 0.9 ** narrow(t) * (0.99 if t.overlap else 1) * (0.8 if t.replay_from else 1))
    tuning = first.at_start(seconds=1e9)
    assert narrow(tuning) >= 4 and not tuning.overlap and tuning.replay_from == 1
    assert chooser(never).at_start() == tuning


def test_overlap_has_a_second_chance_with_the_chosen_products():
    assert chooser(lambda t: 0.9 ** (narrow(t) * (1 + t.overlap))).at_start(seconds=1e9).overlap


def test_an_older_card_never_overlaps_and_deterministic_mode_never_times():
    assert not chooser(lambda t: 0.5 if t.overlap else 1, capability=89).at_start(seconds=1e9).overlap
    chooser(lambda t: 0.5 ** narrow(t)).at_start(seconds=1e9)
    assert chooser(never, deterministic=True).at_start() == for_device(CPU, deterministic=True)


def test_a_start_stops_at_its_budget_and_the_next_goes_on():
    def seconds(tuning):
        return 0.5 ** (narrow(tuning) + tuning.overlap)

    first, second = (chooser(seconds).at_start(seconds=1e-9) for _ in range(2))
    assert (first.overlap, narrow(first), second.overlap, narrow(second)) == (True, 0, True, 1)


def test_a_candidate_that_does_not_run_loses():
    tuning = chooser(lambda t: 1 / 0 if narrow(t) else 0.5 if t.replay_from else 1).at_start(seconds=1e9)
    assert not narrow(tuning) and tuning.replay_from


def test_a_contest_that_had_no_memory_is_held_at_the_next_start():
    def full(tuning):
        raise torch.OutOfMemoryError

    assert not chooser(full).at_start(seconds=1e9).overlap
    assert chooser(lambda t: 0.5 if t.overlap else 1).at_start(seconds=1e9).overlap


def test_a_candidate_that_spoils_the_device_is_left_out_of_the_next_start(monkeypatch):
    def fault(*args):
        raise RuntimeError("an illegal memory access was encountered")

    with monkeypatch.context() as spoilt, pytest.raises(StartupError, match=r"replay_from.*Start again"):
        spoilt.setattr(torch.cpu, "synchronize", fault)
        chooser(lambda t: fault() if t.replay_from else 1).at_start(seconds=1e9)
    assert not chooser(lambda t: 0.5 if t.replay_from else 1).at_start(seconds=1e9).replay_from


def test_a_wide_search_finds_what_a_start_does_not_and_a_start_takes_it():
    def seconds(tuning):
        return 0.5 ** sum(tile == NarrowTile(8, 16, 1024, 4, 3) for tile in tuning.products.values())

    assert not chooser(seconds).at_start(seconds=1e9).products
    wide = chooser(seconds)
    assert {round(result.speedup, 6) for result in wide.widely() if result.winner} == {2}
    again = chooser(never)
    assert again.at_start() == wide.tuning and narrow(wide.tuning)
    again.forget_winners()
    assert not chooser(never).at_start().products


def test_what_an_h100_has_measured_is_taken_and_not_timed_again():
    rig = rig_of(layers=4)
    tuning = measured(rig.kernels.tuning, rig.model)
    assert tuning.overlap and tuning.products == MEASURED[90, 132].products
    contests = [contest for each in rounds_for(rig.model, rig.layout, rig.limits, tuning) for contest in each]
    assert len({contest.name for contest in contests}) == len(contests)
    assert not [contest for contest in contests if contest.at_start and contest.name.startswith("unquantised")]
    assert not measured(rig.kernels.tuning, rig_of("miniature").model).products


@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}, EVERYTHING], ids=["plain", "int4", "everything"])
def test_every_candidate_takes_its_workloads_at_full_size(options):
    rig = rig_of(layers=4, **options)
    found = Chooser(rig.model, rig.layout, rig.limits, replace(rig.kernels.tuning, sms=114))
    found.time = lambda work, in_graph: (work(), 1)[1]
    results = list(found.widely())
    assert len(results) > 15 and {result.speedup for result in results} == {1}
