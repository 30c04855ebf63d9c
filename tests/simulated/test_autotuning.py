"""The rules of autotuning, under the simulated card's clock. No test here depends on real speed."""

from dataclasses import replace

import pytest
import torch
from rigs import EVERYTHING, SHAPES
from simulated_card import CUDA, Card, simulated
from triton.runtime.errors import OutOfResources

from pagemill.engine.check.loaded import LoadedModel
from pagemill.engine.errors import KernelFault
from pagemill.engine.tuning.autotuner import Autotuner
from pagemill.kernels.triton.tiles import ScaledMm, WeightOnlyTile
from pagemill.kernels.triton.tuning import MEASURED

SMALL = {"num_hidden_layers": 4, "vocab_size": 4096}
INT8 = {"quantization": "int8", "max_num_batched_tokens": 8}


@pytest.fixture
def tune(options_of):
    def tuned(card, how=Autotuner.at_start, shape="4B", **changes):
        """Returns the autotuner after its work."""
        with simulated(card):
            loaded = LoadedModel(options_of(SHAPES[shape] | SMALL, **{"max_num_seqs": 16} | changes), CUDA)
            autotuner = Autotuner(loaded.model, loaded.layout, loaded.limits, loaded.kernels.tuning)
            how(autotuner)
        return autotuner

    return tuned


def is_weight_only(call):
    return call.name == "weight_only_gemm"


def weight_only_wins(call):
    return 1e-6 if is_weight_only(call) else 1e-5


def weight_only_tiles(autotuner):
    return sum(isinstance(tile, WeightOnlyTile) for tile in autotuner.tuning.gemms.values())


def raising(error):
    def before(call):
        if is_weight_only(call):
            raise error

    return before


def test_only_what_is_clearly_faster_is_chosen_and_later_starts_time_nothing(tune):
    barely = Card("L4", seconds=lambda call: 0.99e-5 if is_weight_only(call) else 1e-5)
    assert not weight_only_tiles(tune(barely, **INT8))
    first, card = tune(Card("A10G", seconds=weight_only_wins), **INT8), Card("A10G")
    assert weight_only_tiles(first) >= 4 and tune(card, **INT8).tuning == first.tuning and not card.calls
    assert sum("WeightOnlyTile" in line and "times as fast" in line for line in first.log) == weight_only_tiles(first)
    assert not tune(card, deterministic=True, **INT8).tuning.gemms and not card.calls


def test_a_start_stops_at_its_budget_and_the_next_goes_on(tune):
    def briefly(autotuner):
        autotuner.at_start(seconds=1e-9)

    starts = [tune(Card("A10G", seconds=weight_only_wins), briefly, **INT8) for _ in range(2)]
    assert list(map(weight_only_tiles, starts)) == [1, 2]


def test_pdl_and_our_gemms_win_as_a_pair_where_neither_wins_alone(tune):
    def seconds(call):
        if call.name == "gemm":
            return 0.5e-5 if call.pdl else 3e-5
        return 1e-5

    tuning = tune(Card("RTX 5090", seconds=seconds), speculation="off").tuning
    assert tuning.pdl_ranges == {1} and {key[3] for key in tuning.gemms} == {1, 9, 17}


def test_a_gemm_that_came_in_with_pdl_gives_way_to_a_faster_cublas(tune):
    def seconds(call):
        if call.name == "gemm":
            return 2e-5 if call.options["COLUMNS"] == 4096 else 0.1e-5 if call.pdl else 3e-5
        return 1e-5

    gemms = tune(Card("RTX 5090", seconds=seconds), speculation="off").tuning.gemms
    assert {key[2] for key in gemms} == {2560, 9216}


@pytest.mark.parametrize(("name", "ranges"), [("H100", {1, 33}), ("RTX 5090", {1, 33}), ("L4", set())])
def test_pdl_is_on_only_at_the_sizes_where_it_wins(tune, name, ranges):
    def seconds(call):
        if call.pdl and call.name == "norm":
            return 1e-6 if call.tokens <= 256 else 1e-4
        return 1e-5

    assert tune(Card(name, seconds=seconds), speculation="off").tuning.pdl_ranges == ranges


def test_a_driver_before_cuda_12_3_gets_no_pdl_and_none_of_the_tiles_that_were_measured_with_it(tune):
    card = Card(cuda_version=12020, seconds=lambda call: 1e-6 if call.pdl else 1e-4 if "gemm" in call.name else 1e-5)
    tuning = tune(card, speculation="off").tuning
    assert not tuning.pdl_ranges and not tuning.gemms and not any(call.pdl for call in card.calls)


def test_what_an_h100_has_measured_is_taken_and_not_timed_again(tune):
    card = Card()
    tuning = tune(card, speculation="off", max_num_batched_tokens=32).tuning
    assert (tuning.gemms, tuning.pdl_ranges) == (MEASURED[90, 132].gemms, {1})
    assert not [call for call in card.calls if "gemm" in call.name]
    assert tune(Card(), shape="27B", max_num_batched_tokens=8).tuning.gemms.keys().isdisjoint(tuning.gemms)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), torch.OutOfMemoryError(), OSError("No space left")], ids=repr)
def test_an_interrupted_case_is_timed_again_at_the_next_start(tune, error):
    try:
        log = tune(Card("A10G", before=raising(error)), **INT8).log
        assert any("too little memory" in line or "No space left" in line for line in log)
    except KeyboardInterrupt:
        pass
    again = tune(Card("A10G", seconds=weight_only_wins), **INT8)
    assert weight_only_tiles(again) == weight_only_tiles(tune(Card("L4", seconds=weight_only_wins), **INT8)) >= 4


def test_a_second_replica_is_not_misled_by_a_case_that_is_being_timed(tune):
    def timed_beside(autotuner):
        def look(call):
            if is_weight_only(call) and not seen:
                seen.append([path.read_text() for path in autotuner.cache.path("").parent.iterdir()])

        card.before = look
        autotuner.at_start()

    card, seen = Card("A10G"), []
    tune(card, timed_beside, **INT8)
    assert len(seen) == 1 and not any(seen[0])


def test_a_candidate_that_cannot_fit_the_card_loses_for_good_and_the_log_says_why(tune):
    log = tune(Card("A10G", before=raising(OutOfResources(200, 100, "shared memory"))), **INT8).log
    assert any("WeightOnlyTile" in line and "could not run (OutOfResources: out of resource" in line for line in log)
    assert not weight_only_tiles(tune(Card("A10G", seconds=weight_only_wins), **INT8))


def test_a_candidate_that_makes_the_gpu_fault_is_left_out_and_no_other(tune):
    def card():
        return Card("A10G", seconds=weight_only_wins, illegal=lambda call: call.name == "deltanet_replay")

    with pytest.raises(KernelFault, match=r"faulted in the timing of replay_from=1 .*illegal memory access"):
        tune(card(), **INT8)
    again = tune(card(), **INT8)
    assert weight_only_tiles(again) >= 4 and again.tuning.replay_from is None
    assert any("replay_from=1 is left out" in line for line in again.log)


def test_a_candidate_of_torchs_that_faults_while_launches_are_recorded_is_the_one_that_is_blamed(tune):
    def card():
        return Card("L4", illegal=lambda call: call.name == "_scaled_mm")

    fp8 = {"quantization": "fp8", "max_num_batched_tokens": 128, "speculation": "off"}
    with pytest.raises(KernelFault, match=r"faulted in the timing of ScaledMm\(\)"):
        tune(card(), **fp8)
    again = tune(card(), **fp8)
    assert not again.cache.get(again.crash_entry) and ScaledMm() not in again.tuning.gemms.values()


def test_a_wide_search_finds_what_a_start_does_not_and_a_start_takes_it(tune):
    def is_deep(call):
        return is_weight_only(call) and call.options["PIECES"] * call.options["PIECE"] == 1024

    def card():
        return Card("A10G", seconds=lambda call: 1e-6 if is_deep(call) else 1e-5)

    assert not tune(card(), **INT8).tuning.gemms
    wide = tune(card(), lambda autotuner: list(autotuner.widely()), **INT8)
    assert {tile.depth for tile in wide.tuning.gemms.values()} == {1024}
    assert tune(Card("A10G"), **INT8).tuning == wide.tuning


@pytest.mark.parametrize("changes", [{}, {"quantization": "int4"}, EVERYTHING], ids=["plain", "int4", "everything"])
def test_every_candidate_runs_its_workloads_at_full_size(tune, changes):
    results = []

    def search(autotuner):
        autotuner.tuning = replace(autotuner.tuning, pdl_ranges=frozenset())
        results.extend(autotuner.widely())

    tune(Card(), search, **changes | {"max_num_seqs": 256})
    assert len({result.case.name for result in results}) == len(results) > 15
    assert all(result.speedup and not result.failures for result in results)
