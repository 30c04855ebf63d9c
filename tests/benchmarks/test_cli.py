import json
import socket
import subprocess
import sys

import pytest
from fake_openai import fake_server

from pagemill.benchmarks import results
from pagemill.benchmarks.cli import main

SMALL = ["--requests", "6", "--prompt-tokens", "100", "--output-tokens", "4"]


def test_a_sweep_is_shown_and_saved(tmp_path, capsys):
    out = tmp_path / "new" / "result.json"
    with fake_server(key="secret", tokens_a_word=3) as fake:
        flags = ["--url", f"{fake.url}/v1/", "--api-key", "secret", "--chat", "--concurrency", "1", "3"]
        assert main([*flags, *SMALL, "--out", str(out)]) == 0
    shown = capsys.readouterr().out
    assert "3 at a time: 6 requests" in shown
    # The prompt has the wanted length even though this server counts three tokens per word.
    assert "100 tokens in and 4 out" in shown
    assert json.loads(out.read_text())["version"] == 1
    summary = json.loads(out.read_text())["experiments"]["load"]["points"][0]["summary"]
    assert summary.keys() >= {"first_token", "gap", "per_token", "total"}
    assert summary["limits"] == {"first_token": 2, "per_token": 0.1}
    assert "secret" not in out.read_text()
    points = results.load(out).experiments["load"].points
    assert [(point.concurrency, point.summary.output_tokens) for point in points] == [(1, 24), (3, 24)]
    assert len({body["messages"][0]["content"] for body in fake.bodies}) == len(fake.bodies) == 14


def test_a_replay_shares_no_cache_between_levels(tmp_path, capsys):
    (tmp_path / "log.jsonl").write_text('{"prompt": "a", "max_tokens": 2}\n{"prompt": ""}\n{"prompt": "b"}')
    with fake_server() as fake:
        flags = ["--url", fake.url, "--replay", str(tmp_path / "log.jsonl"), "--extra-body", '{"temperature": null}']
        assert main([*flags, "--rate", "500", "1000"]) == 0
    sent = fake.bodies[2:]
    assert sorted((body["prompt"], body["max_tokens"]) for body in sent) == [("a", 2)] * 2 + [("b", 128)] * 2
    assert sent[0]["cache_salt"] == sent[1]["cache_salt"] != sent[2]["cache_salt"]
    assert not {"temperature", "ignore_eos"} & sent[0].keys()
    assert "Skipped 1" in capsys.readouterr().out


def test_failed_requests_are_shown_as_text_and_fail_the_command(capsys):
    failing = {"fake": {"instead_of_end": [{"error": {"message": "[/red] broke"}}]}}
    with fake_server() as fake:
        complete = fake.events
        fake.events = lambda body, how: complete(body, failing["fake"] if len(fake.bodies) > 2 else {})
        assert main(["--url", fake.url, *SMALL]) == 1
    assert "6 failed: [/red] broke" in capsys.readouterr().out


def test_a_server_that_is_not_there_is_one_message(capsys):
    # The port is bound but not listening, so the connection is refused.
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        assert main(["--url", f"127.0.0.1:{bound.getsockname()[1]}"]) == 1
    assert "Is the server running there?" in capsys.readouterr().err


def test_the_default_server_is_on_loopback(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "http://127.0.0.1:8000" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [["--rate", "0"], ["--rate", "nan"], ["--requests", "1e9"], ["--url", "ftp://"], ["--extra-body", "[]"]],
)
def test_a_bad_flag_is_named(flags, capsys):
    with fake_server() as fake, pytest.raises(SystemExit):
        main(["--url", fake.url, *flags])
    assert f"argument {flags[0]}: {flags[1]!r} is not" in capsys.readouterr().err


def test_two_results_are_drawn_on_one_plot(tmp_path):
    ours, theirs, plot = (str(tmp_path / name) for name in ("ours.json", "theirs.json", "plot.svg"))
    with fake_server() as fake:
        main(["--url", fake.url, *SMALL, "--rate", "300", "600", "--label", "ours $^$", "--out", ours])
        main(["--url", fake.url, *SMALL, "--label", "theirs", "--out", theirs])
    assert main(["compare", ours, theirs, "--out", plot]) == 0
    drawn = (tmp_path / "plot.svg").read_text()
    assert "theirs: 100 tokens in, 4 out, 0 of 6 failed" in drawn
    assert "0 of 12 failed" in drawn


@pytest.mark.parametrize(
    ("content", "message"), [('{"version": 2}', "has version 2"), ("{}", "is not a result"), ("[", "is not a result")]
)
def test_a_foreign_result_is_refused(tmp_path, capsys, content, message):
    (tmp_path / "a.json").write_text(content)
    assert main(["compare", str(tmp_path / "a.json"), "--out", str(tmp_path / "a.png")]) == 1
    assert message in capsys.readouterr().err


def test_the_load_generator_runs_without_torch():
    code = "import sys, pagemill.benchmarks.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
