"""The experiments against a fake server, which starts at once, and one of them against the real one."""

import dataclasses
import re
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from checkpoints import checkpoint
from fake_openai import fake_server

from pagemill.benchmarks import results
from pagemill.benchmarks.cli import main
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.wall import lab
from pagemill.benchmarks.wall.report import EXPERIMENTS
from pagemill.benchmarks.wall.settings import read_workloads
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.scheduler.plan import EngineStats

INFO = EngineInfo("cpu", "<b>A chip", "float32", "cpu", "mtp", 600, 10**6, 400, 1000, 64, 3, 8192, 8, 512, 1e9)
SMALL = """
request = { prompt_tokens = 8, output_tokens = 4, flood_most = 8 }
load = { shares = [1.5, 0.5], seconds = 0.01, least_requests = 3 }
steps = { batches = [1, 3, 1000], steps = 3 }
long-prompt = { streams = 2, prompts = 2, prompt_tokens = 100 }
seats = { max_num_seqs = [2, 8] }
pool = { shares = [0.01, 1], requests = 4, prompt_tokens = 8, output_tokens = 4 }
speculation = { concurrency = [1, 2], least_requests = 1, output_tokens = 2 }
prefix = { chats = 2, turns = 2, system_words = 5, turn_words = 2, output_tokens = 2 }
"""


@pytest.fixture
def wall(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL)
    flags = ["--out", str(tmp_path), "--workloads", str(tmp_path / "small.toml")]
    return lambda *more, model="m": main(["wall", model, *flags, *more])


@pytest.fixture
def servers(monkeypatch):
    """Fakes the servers and records each start. A start that has a flag in `faults` raises that exception instead."""
    seen = SimpleNamespace(starts=[], faults={}, running=0)

    @contextmanager
    def serve(model, *flags):
        for flag in seen.faults.keys() & flags:
            raise seen.faults[flag]
        assert not seen.running
        seen.starts.append(" ".join(flags))
        seen.running += 1
        live = {"info": dataclasses.asdict(INFO), "stats": dataclasses.asdict(EngineStats())}
        try:
            yield SimpleNamespace(url=seen.fake.url, live=lambda: live)
        finally:
            seen.running -= 1

    monkeypatch.setattr(lab, "serve", serve)
    with fake_server(pause=0.001) as seen.fake:
        yield seen


def test_every_experiment_runs_across_an_interrupt_and_a_failure(wall, servers, tmp_path, capsys):
    servers.faults = {"--max-num-seqs": BenchError("no <room>"), "--quantization": KeyboardInterrupt()}
    assert wall("--", "--dtype", "half") == 130
    first = results.load(tmp_path).experiments
    assert list(first) == ["load", "steps", "long-prompt", "seats", "pool"]
    assert "Not finished. no &lt;room&gt;" in (tmp_path / "report.html").read_text()
    assert not servers.running

    servers.faults = {}
    assert wall("--", "--dtype", "half") == 0
    done = results.load(tmp_path).experiments
    assert done.keys() == EXPERIMENTS.keys()
    assert done["load"] == first["load"]
    assert done["load"].points[1].rate == pytest.approx(3 * done["load"].points[0].rate)
    assert [point.concurrency for point in done["steps"].points] == [1, 3]
    assert all(start.startswith("--speculation off --dtype half") for start in servers.starts)
    flags = ["--no-enable-chunked-prefill", "--max-num-seqs 2", "--kv-cache-memory-bytes 17000", "--quantization int4"]
    for flag in [*flags, "--speculation mtp", "--no-enable-prefix-caching"]:
        assert any(start.endswith(flag) for start in servers.starts), flag

    prompts = [tuple(body["prompt"]) for body in servers.fake.bodies if isinstance(body.get("prompt"), list)]
    assert len(set(prompts)) == len(prompts)
    assert [message["content"] for message in servers.fake.bodies[-1]["messages"]][2] == "xx"

    report = (tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(\w+)', report) == ["data"] * len(EXPERIMENTS)
    assert "&lt;b&gt;A chip" in report
    assert wall() == 1
    assert "differs in: serve_flags" in capsys.readouterr().err
    assert results.load(tmp_path).experiments == done


def test_on_a_real_server(wall, tmp_path):
    children = psutil.Process().children()
    flags = ["--dtype", "float32", "--kernels", "torch", "--kv-cache-memory-bytes", "64MiB"]
    assert wall("--only", "steps", "--", *flags, model=str(checkpoint("hybrid"))) == 0
    result = results.load(tmp_path)
    assert [point.summary.requests for point in result.experiments["steps"].points] == [1, 3]
    assert result.setup["pace"].keys() == {"alone", "flood"}
    alone = result.setup["pace"]["alone"]
    assert (alone["summary"]["prompt_tokens"], alone["summary"]["output_tokens"]) == (24, 12)
    assert alone["measures"]["bytes_moved"] > result.setup["engine"]["weight_bytes"]
    assert psutil.Process().children() == children


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_users_workloads_win_over_the_quick_ones(tmp_path, encoding):
    (tmp_path / "own.toml").write_bytes("[request]\r\nprompt_tokens = 9\r\n".encode(encoding))
    request = read_workloads(True, tmp_path / "own.toml")["request"]
    assert (request["prompt_tokens"], request["output_tokens"]) == (9, 32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[load]\nsecond = 1", "load.second is not a setting"),
        ("[steps]\nbatches = []", "steps.batches should be like"),
        ("[steps]\nsteps = 1.5", "steps.steps should be like"),
        ("[load]\nseconds = nan", "load.seconds should be like"),
        ("[load]\nshares = [1, 0]", r"load.shares should be like .* > 0.0 - at `\$\[1\]`"),
        ("[steps]\nsteps = true", "steps.steps should be like 48. Expected `int`, got `bool`"),
        ("[limits]\nper_token_ms = -1", "limits.per_token_ms should be like .* >= 0"),
        ("[request]\noutput_tokens = 1", "at least 2"),
        ("load = 3", "load should be a table"),
        ("[load", "line 1|end of document"),
    ],
)
def test_a_bad_workload_is_named(tmp_path, text, message):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(BenchError, match=message):
        read_workloads(False, tmp_path / "own.toml")
