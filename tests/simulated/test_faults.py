"""Faults that are planted in the card. Each must cost only what failed, and none may be served."""

import ctypes
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from simulated_card import Card

from pagemill.engine.errors import KernelFault, StartupError
from pagemill.engine.tuning import watchdog
from pagemill.engine.tuning.selftest.cases import make_matrix
from pagemill.kernels.triton import fp8_gemm, tuning
from pagemill.kernels.triton.tiles import ScaledMm, TorchGemm, WeightOnlyTile
from pagemill.kernels.triton.tuning import MEASURED
from pagemill.kernels.weights import MatrixFormat

H100_TILES = MEASURED[90, 132].gemms
FP8 = {"quantization": "fp8", "max_num_batched_tokens": 128, "speculation": "off"}


def weight_only_wins(call):
    return 1e-6 if call.name == "weight_only_gemm" else 1e-5


def is_scaled_mm(call):
    return call.name == "_scaled_mm"


def card_that_loses_scaled_mm():
    return Card("L4", seconds=lambda call: 1e-6 if is_scaled_mm(call) else 1e-5, on_default_stream=is_scaled_mm)


def test_row_scaled_scaled_mm_is_no_candidate_on_sm_89_under_torch_2_11(monkeypatch):
    by_rows = make_matrix(32, 256, torch.bfloat16, MatrixFormat.FP8, 256)

    def offered(capability, version):
        monkeypatch.setattr(torch, "__version__", version)
        return fp8_gemm.has_scaled_mm(by_rows, torch.bfloat16, tuning.for_target(capability))

    assert [offered(89, "2.11.0+cu130"), offered(89, "2.12.0"), offered(90, "2.11.0")] == [False, True, True]


def test_a_gemm_that_a_graph_loses_wins_its_timing_but_does_not_serve(start):
    executor = start(card_that_loses_scaled_mm(), **FP8)
    runner, info = executor.runner, executor.info
    assert any("ScaledMm() won" in line for line in info.autotuning)
    assert ScaledMm() not in runner.kernels.tuning.gemms.values() and runner.kernels.tuning.fp8_arithmetic
    assert runner.forward_graphs and "a CUDA graph of 65 tokens FAILED" in info.warnings[0]


def test_a_graph_that_is_wrong_with_no_tuned_choice_does_not_serve(start):
    executor = start(Card("A10G", on_default_stream=lambda call: call.name == "addmm_"), kernels="plain")
    runner, info = executor.runner, executor.info
    assert info.fallbacks == ["graphs"] and not runner.forward_graphs


def test_a_capture_that_fails_later_leaves_the_engine_eager(start):
    def refuse(call):
        if call.in_graph and call.tokens == 24:
            raise RuntimeError("operation not permitted when stream is capturing\nmore")

    executor = start(Card(before=refuse), kernels="plain")
    runner, info = executor.runner, executor.info
    assert info.fallbacks == ["graphs"] and "not permitted" in info.warnings[0] and not runner.forward_graphs


def test_a_kernel_that_fails_with_pdl_loses_it_alone_and_says_so(start):
    executor = start(Card(wrong=lambda call: call.name == "attend_splits" and call.pdl))
    runner, info = executor.runner, executor.info
    chosen = runner.kernels.tuning
    assert (chosen.without_pdl, chosen.pdl_ranges, chosen.gemms) == ({"attention"}, {1}, H100_TILES)
    assert info.fallbacks == ["attention"] and "without PDL for attention" in info.warnings[0]


def test_a_kernel_is_also_tested_without_pdl_where_large_steps_have_none(start):
    card = Card(wrong=lambda call: call.name == "embed" and not call.pdl)
    assert start(card, max_num_batched_tokens=64).info.fallbacks == ["embed"]


def test_a_kernel_that_the_reference_replaces_costs_no_other_its_pdl(start):
    for _ in range(2):  # A failure is never cached as a pass.
        executor = start(Card(wrong=lambda call: call.name == "embed"))
        runner, info = executor.runner, executor.info
        assert info.fallbacks == ["embed"] and "Plain torch replaces it" in info.warnings[0]
    chosen = runner.kernels.tuning
    assert (chosen.without_pdl, chosen.pdl_ranges, chosen.gemms) == (set(), {1}, H100_TILES)
    assert runner.forward_graphs


def test_a_reference_that_reads_the_batch_on_the_host_rules_out_graphs(start):
    executor = start(Card(wrong=lambda call: call.name == "attend_splits"))
    runner, info = executor.runner, executor.info
    assert info.fallbacks == ["attention"] and "without graphs" in info.warnings[0] and not runner.forward_graphs


def test_a_race_in_a_graph_turns_pdl_off_for_that_size_of_step(start):
    def seconds(call):
        return 1e-6 if call.pdl else 1e-5

    card = Card(seconds=seconds, wrong=lambda call: call.pdl and call.in_graph and call.tokens == 33)
    executor = start(card, max_num_batched_tokens=64, speculation="off")
    runner, info = executor.runner, executor.info
    assert any(line.startswith("steps from 33 tokens") for line in info.autotuning)
    assert (runner.kernels.tuning.pdl_ranges, runner.kernels.tuning.gemms) == ({1}, H100_TILES)
    assert info.fallbacks == ["graphs"] and runner.forward_graphs


def test_a_failure_of_the_int4_gemm_keeps_every_16_bit_tile(start):
    executor = start(Card(seconds=weight_only_wins, wrong=lambda call: call.name == "weight_only_gemm"))
    runner, info = executor.runner, executor.info
    assert any("WeightOnlyTile" in line for line in info.autotuning) and info.fallbacks == ["linear"]
    assert runner.kernels.tuning.gemms == H100_TILES and not runner.kernels.tuning.without_pdl


def test_the_reference_replaces_only_the_gemm_that_fails_in_every_form(start):
    executor = start(Card(seconds=weight_only_wins, wrong=lambda call: call.options.get("BITS") == 4))
    runner, info = executor.runner, executor.info
    assert runner.kernels.tuning.gemms == H100_TILES | {(MatrixFormat.INT4, "plain", 2560, 1): TorchGemm()}
    assert info.fallbacks == ["linear"] and runner.forward_graphs


@pytest.mark.parametrize(
    ("illegal", "failed_starts"),
    [
        # The first launch with PDL is a candidate's, which is timed against cuBLAS, so that candidate is blamed first.
        (lambda call: call.pdl, 2),
        (lambda call: call.options.get("STAGES", call.options.get("num_stages")) == 6, 1),
    ],
    ids=["in PDL", "in a measured tile"],
)
def test_the_start_after_a_fault_in_the_table_takes_the_plain_kernels(start, illegal, failed_starts):
    for _ in range(failed_starts):
        with pytest.raises(KernelFault, match="illegal memory access"):
            start(Card(seconds=weight_only_wins, illegal=illegal))
    executor = start(Card(illegal=illegal))
    runner, info = executor.runner, executor.info
    assert (info.kernels, info.fallbacks) == ("plain", ["tuning"]) and runner.forward_graphs
    [record] = [Path(word) for word in info.warnings[0].split() if word.startswith("/")]
    assert "illegal memory access" in record.read_text()
    record.unlink()  # The other candidates were not blamed, so they can still win.
    assert WeightOnlyTile in map(type, start(Card(seconds=weight_only_wins)).runner.kernels.tuning.gemms.values())


def test_a_fault_in_a_plain_kernel_names_it_and_is_not_tried_again(start):
    with pytest.raises(StartupError, match=r"kernel norm \(.*illegal memory access.*--kernels torch") as raised:
        start(Card(illegal=lambda call: call.name == "norm"), kernels="plain")
    assert not isinstance(raised.value, KernelFault)


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (lambda: ctypes.string_at(0), -signal.SIGSEGV),
        (lambda: threading.Event().wait(), os.EX_TEMPFAIL),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), -signal.SIGKILL),
    ],
    ids=["crashed", "hung", "killed"],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_start_that_crashed_or_hung_is_followed_by_a_plain_one_and_one_that_was_killed_is_not(start, fault, status):
    def before(call):
        if call.name == "embed" and call.tokens == 3:  # The self-test begins with this call.
            watchdog.SUSPECT_SECONDS = watchdog.HUNG_SECONDS = 0.5 if status == os.EX_TEMPFAIL else 60
        if call.name == "norm" and call.tokens == 3:
            fault()

    def first_start():
        torch.set_num_threads(1)  # A forked process cannot use its parent's thread pool.
        start(Card(before=before))

    process = multiprocessing.get_context("fork").Process(target=first_start)
    process.start()
    process.join()
    assert process.exitcode == status
    assert start(Card()).info.kernels == ("triton" if status == -signal.SIGKILL else "plain")
