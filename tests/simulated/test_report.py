"""`make gpu-report` and the other forms of `pagemill check`, on the simulated card."""

import json
import multiprocessing
import shlex
import socket
import subprocess
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch
from simulated_card import Card, simulated

from pagemill.engine.check import context, shapes, suites, worker
from pagemill.engine.check.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class ForkedWorker:
    def __init__(self, command):
        self.channel, theirs = socket.socketpair()
        with Connection(theirs.detach()) as connection:
            self.child = multiprocessing.get_context("fork").Process(target=worker.run_checks, args=[connection])
            self.child.start()

    def close(self):
        self.child.kill()
        self.child.join()
        return self.child.exitcode


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The models are cut to four layers. The checks' processes are forked, so that they inherit the card."""
    for name, shape in shapes.PUBLISHED.items():
        monkeypatch.setitem(shapes.PUBLISHED, name, shape | {"num_hidden_layers": 4, "vocab_size": 4096})
    for name, shape in shapes.DRAFTERS.items():
        monkeypatch.setitem(shapes.DRAFTERS, name, shape | {"layer_types": shape["layer_types"][-2:]})
    sizes = replace(context.Sizes(), stream=(128, 8), offline=(40, 64, 4), repeats=1, reply=2)
    monkeypatch.setattr(context, "Sizes", lambda: sizes)
    monkeypatch.setattr(worker, "ChildProcess", ForkedWorker)
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # A forked process cannot use its parent's thread pool.

    def run(card, *flags):
        with simulated(card):
            status = main(list(flags))
        [report] = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
        return status, report["findings"]

    return run


def test_make_gpu_report(check):
    root = Path(__file__).parents[2]
    recipe = subprocess.check_output(["make", "-sn", "gpu-report", "ARGS="], cwd=root, text=True).replace("\\\n", "")
    _, _, dash_m, module, *flags = shlex.split(recipe)
    assert (dash_m, module) == ("-m", "pagemill.engine.check")
    status, findings = check(Card(), *flags)
    assert [each for each in findings if each["status"] not in ("ok", "timed")] == [] and status == 0
    ran = dict.fromkeys((each["subject"].partition(":")[0], each["check"]) for each in findings)
    assert list(ran) == list(dict.fromkeys((g.label, each.__name__) for g in suites.REPORT for each in g.checks))


def test_only_runs_the_named_checks_and_a_wrong_kernel_fails_them(check):
    card = Card("A10G", wrong=lambda call: call.name == "embed")
    status, findings = check(card, "--only", "start", "limits")
    assert status == 1 and {each["check"] for each in findings} == {"start", "limits"}
    assert ["embed" in each["note"] for each in findings if each["status"] == "FAILED"] == [True]


def test_a_profile_lists_each_kernels_time(check):
    status, findings = check(Card("A10G"), "--profile")
    first, kernels = findings[0], {each["subject"].strip(): each["figures"] for each in findings[1:17]}
    assert status == 0 and first["subject"] == "decode, 1 sequences" and first["figures"]["launches"] > 30
    assert kernels["deltanet_generate"] == {"us": 30, "launches": 3, "us_each": 10}


def test_a_model_that_does_not_fit_is_skipped(check):
    shapes.PUBLISHED["27B"]["num_hidden_layers"] = 64
    status, [finding] = check(Card("L4"), "--shape", "27B", "--only", "model")
    assert (status, finding["status"]) == (0, "skipped")
