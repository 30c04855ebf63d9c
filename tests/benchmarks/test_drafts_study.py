import re

import pytest
from checkpoints import checkpoint

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.studies import drafts


def test_each_drafter_is_timed_at_each_length(monkeypatch, capsys):
    monkeypatch.setattr(drafts, "ROUNDS", 1)
    drafts.rounds(str(checkpoint("hybrid")))
    timed = re.findall(r"(\w+), (\d+) drafts: [\d.]+ ms", capsys.readouterr().out)
    assert timed == [(name, count) for name in ("dflash", "mtp") for count in ("3", "7", "15")]


def test_32_streams_fit_beside_the_drafters_windows(monkeypatch, capsys):
    monkeypatch.setattr(drafts, "RUNS", ((32, 2),))
    drafts.useless(str(checkpoint("hybrid")))
    assert re.match(r"32 streams: [\d.]+ of the speed of off", capsys.readouterr().out)


def test_a_pool_that_is_too_small_is_an_error_and_not_an_endless_wait(monkeypatch):
    for name, value in {"RUNS": ((32, 2),), "POOL_BYTES": 2**24, "MAX_LENGTH": 20}.items():
        monkeypatch.setattr(drafts, name, value)
    with pytest.raises(BenchError, match="cannot hold 32 streams"):
        drafts.useless(str(checkpoint("hybrid")))
