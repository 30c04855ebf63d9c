"""`pagemill check --tensor-parallel-size` passes what is right, and fails what is not."""

from dataclasses import replace

import pytest
import torch
from engines import options_for
from ranks import Threaded, on_ranks

from pagemill.engine.check import ranks
from pagemill.engine.check.cli import main
from pagemill.engine.check.context import CheckContext
from pagemill.engine.engine import Engine


def test_a_collective_that_is_wrong_on_one_rank_or_stale_in_its_graph_fails(monkeypatch):
    def statuses():
        return [each.status for each in on_ranks(2, lambda group: ranks.collective_findings(group, (3, 8), 2))[0]]

    def stale(work):
        result = work()
        return lambda: result

    monkeypatch.setattr(Threaded, "device", torch.device("cpu"), raising=False)
    assert statuses() == ["ok"] * 3
    monkeypatch.setattr(Threaded, "broadcast", lambda self, x: x)
    assert statuses() == ["ok", "ok", "FAILED"]
    monkeypatch.setattr(ranks, "capture_on", lambda device: stale)
    assert statuses() == ["FAILED"] * 3


@pytest.mark.parametrize("changes, status", [({}, "ok"), ({"quantization": "int4"}, "FAILED")], ids=str)
def test_an_engine_is_judged_by_the_whole_model(changes, status, monkeypatch):
    """A single rank stands in for the TP group, with the right weights or with different ones."""
    monkeypatch.setattr(ranks, "Engine", lambda options: Engine(replace(options, tensor_parallel_size=1, **changes)))
    options = options_for("llama", dtype="bfloat16", kernels="torch", tensor_parallel_size=2)
    assert [each.status for each in ranks.split_model(CheckContext(options))] == ["ok", status]


def test_a_size_that_does_not_divide_the_model_is_one_line(capsys):
    assert main(["--shape", "27B", "-tp", "3"]) == 2
    assert capsys.readouterr().err.endswith("These do: 1, 2, 4, 8.\n")
