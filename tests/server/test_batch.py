"""`pagemill run-batch`: file handling runs on the scripted engine, and the whole command on the counting engine."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys

import counting_engine
import pytest
from checkpoints import checkpoint
from counting_engine import COUNT, DIE_ONCE_MIDWAY, HOLD
from scripted import CHAT, COMPLETIONS, HELLO, RESPONSES, Api, text_of
from servers import eventually

from pagemill.engine.errors import StartupError
from pagemill.server.batch import cli, runner
from pagemill.server.batch.records import RecordFile, Weights
from pagemill.server.batch.requests import RequestFile


def line(name, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False) + "\n"


def echoes(*prompts):
    return "".join(line(prompt, prompt=prompt, echo=True) for prompt in prompts)


def records_in(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def texts(records):
    return [record["response"]["body"]["choices"][0]["text"] for record in records]


class Batch:
    def __init__(self, folder):
        self.source, self.out, self.api = folder / "in.jsonl", folder / "out.jsonl", Api(text_of())
        self.calls, self.cut = 0, None
        self.weights = {"checkpoint": "c", "adapter": None, "quantization": None, "dtype": "bfloat16"}

    def identify(self, model):
        return Weights(model, **self.weights)

    def run(self, data=None, model="m", most_open=1):
        if data is not None:
            self.source.write_bytes(data if isinstance(data, bytes) else data.encode())
        requests = RequestFile(self.source, model, 999)
        requests.check()
        with contextlib.closing(RecordFile(self.out, requests)) as records:
            records.check_weights(self.identify)
            records.compact()
            asyncio.run(
                runner.Runner(self.app, lambda: True, records, lambda: None, self.identify).run(requests, most_open)
            )
            self.cut = records.cut
            records.compact()
        return records_in(self.out)

    async def app(self, *arguments):
        self.calls += 1
        await self.api.http.app(*arguments)


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


def test_a_record_holds_what_http_answers(batch):
    bodies = {CHAT: {"messages": HELLO, "n": 2}, COMPLETIONS: {"prompt": "a"}, RESPONSES: {"input": "a"}}
    records = batch.run("".join(line(url, url, stream=True, **body) for url, body in bodies.items()))
    for record, (url, body) in zip(records, bodies.items(), strict=True):
        assert (record["custom_id"], record["response"]["status_code"], record["error"]) == (url, 200, None)
        got, expected = record["response"]["body"], batch.api.ok(url, **body)
        assert [got.get(key) for key in ("choices", "usage")] == [expected.get(key) for key in ("choices", "usage")]


CLEAN = echoes("Öban", "a\u2028b\x85c")
SAVED = {
    "a byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR, and no last newline": CLEAN.strip().replace("\n", "\r"),
    "blank lines and indents": "\n" + CLEAN.replace("\n", " \n\t\n  "),
    "UTF-16": CLEAN.encode("utf-16"),
    "two files joined": b"".join(f"{each}\n".encode("utf-8-sig") for each in CLEAN.split("\n")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(batch, name):
    records = batch.run(SAVED[name])
    assert texts(records) == ["ÖbanHi", "a\u2028b\x85cHi"]
    assert batch.run(CLEAN) == records and batch.calls == 2


def test_a_bad_line_gets_an_error_record_and_is_tried_again_once_fixed(batch):
    bad = {
        "not valid JSON": b'{"custom_id": "a",\n',
        "not a JSON object": b"[]\n",
        "not UTF-8": echoes("Öban").encode("cp1252"),
        "custom_id": line(None, prompt="a").encode(),
        "method": line("a").replace("POST", "GET").encode(),
        "url must be": line("a", "/v1/embeddings").encode(),
        "Its url": line("a", "/v1/unload_lora_adapter", lora_name="a").encode(),
        "needs a body": line("a").replace("{}", "7").encode(),
        "--max-body-bytes": echoes("a" * 3000).encode(),
        "top_p": line("hot", prompt="a", top_p=2).encode(),
    }
    *failed, good = batch.run(b"\n" + b"".join(bad.values()) + echoes("z").encode())
    for number, (words, record) in enumerate(zip(bad, failed, strict=True), 2):
        assert record["error"]["message"].startswith(f"Line {number}: ") and words in record["error"]["message"]
        assert record["response"]["status_code"] >= 400 and words in record["response"]["body"]["error"]["message"]
    assert failed[-1]["custom_id"] == "hot" and texts([good]) == ["zHi"]
    *fixed, kept = batch.run(echoes(*"abcdefghijz"))
    assert texts(fixed) == [f"{each}Hi" for each in "abcdefghij"] and kept == good


def test_a_run_goes_on_from_wherever_its_output_was_cut(batch):
    batch.run(echoes(*"abc"))
    first, second, third = batch.out.read_bytes().splitlines(keepends=True)
    for torn in (b"", first[:3], first[:40], first[:-1], b"\0" * 9):
        batch.out.write_bytes(third + second + torn)
        batch.calls = 0
        assert texts(batch.run()) == ["aHi", "bHi", "cHi"] and batch.calls == 1
        assert batch.out.read_bytes().endswith(second + third)
    assert sorted(batch.out.parent.iterdir()) == [batch.source, batch.out]


def test_an_output_that_is_not_this_runs_is_left_alone(batch):
    batch.run(echoes(*"ab"))
    answers = batch.out.read_bytes()
    for held, source, model, words in [
        (answers, echoes(*"ax"), "m", "Line 2 .* another input"),
        (answers, echoes("a"), "m", "Line 2 .* another input"),
        (answers, echoes(*"ab"), "other", "another model"),
        (b"notes", echoes("a"), "m", "not written by run-batch"),
        (echoes("a").encode(), echoes("a"), "m", "not written by run-batch"),
        (answers, json.dumps([json.loads(echoes("a"))], indent=1), "m", "holds no request. Line 1"),
    ]:
        batch.out.write_bytes(held)
        with pytest.raises(StartupError, match=words):
            batch.run(source, model)
        assert batch.out.read_bytes() == held


@pytest.mark.parametrize(
    "change, words",
    [
        ({"checkpoint": "d"}, "the model's commit"),
        ({"adapter": "a"}, "not the adapter"),
        ({"quantization": "int4"}, "--quantization none, and this run has int4"),
        ({"dtype": "float32"}, "--dtype bfloat16, and this run has float32"),
    ],
)
def test_a_run_does_not_go_on_with_other_weights_unless_its_records_name_none(batch, change, words):
    [record] = batch.run(echoes("a"))
    assert record["weights"] == {"model": "m", **batch.weights}
    held = batch.out.read_bytes()
    batch.weights |= change
    with pytest.raises(StartupError, match=f"Line 1 .*{words}"):
        batch.run(echoes(*"ab"))
    assert batch.out.read_bytes() == held
    del record["weights"]
    batch.out.write_text(json.dumps(record) + "\n")
    assert batch.run()[0] == record and batch.calls == 2


def test_the_weights_of_a_line_that_failed_do_not_count(batch):
    batch.run(line("a", prompt="a", top_p=2))
    batch.weights["checkpoint"] = "d"
    assert batch.run(echoes("a"))[0]["weights"]["checkpoint"] == "d"


def test_replies_that_a_token_limit_cut_are_counted_on_every_route_and_in_a_later_run(batch):
    def lines(limit):
        return (
            line("a", prompt="a", max_tokens=limit, n=2)
            + line("b", CHAT, messages=HELLO, max_tokens=limit)
            + line("c", RESPONSES, input="a", max_output_tokens=limit)
            + line("d", "/v1/messages", messages=HELLO, max_tokens=limit)
        )

    batch.api.recite("A reply of some length, which is more than a few tokens")
    for data in (lines(2), lines(2) + lines(99) + line("e", "/tokenize", prompt="a")):
        assert not any(record["error"] for record in batch.run(data)) and batch.cut == 4


def test_the_input_is_not_taken_for_the_output(batch, monkeypatch):
    monkeypatch.setattr(cli, "start_logging", lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    batch.source.write_text(echoes("a"))
    batch.out.hardlink_to(batch.source)
    for output in (batch.source, batch.out):
        with pytest.raises(StartupError, match="name the same file") as caught:
            cli.main(["-i", str(batch.source), "-o", str(output)])
        assert "remove" not in str(caught.value) and batch.source.read_text() == echoes("a")


def test_two_runs_cannot_share_an_output(batch):
    with contextlib.closing(RecordFile(batch.out, [])) as records:
        records.compact()
        with pytest.raises(StartupError, match="Another run"):
            batch.run(echoes("a"))


@pytest.mark.parametrize(("characters", "expected"), [(2**26, 5), (150, 2)])
def test_only_so_many_lines_are_open_and_a_busy_server_is_asked_again(batch, monkeypatch, characters, expected):
    monkeypatch.setattr(runner, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(runner, "MAX_OPEN_CHARACTERS", characters)
    inside, counts = set(), []

    async def app(scope, receive, send):
        inside.add(id(scope))
        counts.append(len(inside))
        await asyncio.sleep(0.001)
        inside.remove(id(scope))
        await send({"status": 200 if len(counts) > 8 else 429})
        await send({"body": b"{}"})

    batch.app = app
    assert [record["error"] for record in batch.run(echoes(*"a" * 20), most_open=5)] == [None] * 20
    assert max(counts) == expected


def test_the_command_survives_a_lost_engine_and_goes_on_after_a_signal(tmp_path):
    source, out, model = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "model"
    model.mkdir()
    for file in checkpoint("hybrid").iterdir():
        (model / file.name).symlink_to(file)
    patch = f"from pagemill.engine.ipc import process; process.COMMAND[:] = {counting_engine.COMMAND!r}"
    command = [sys.executable, "-c", f"{patch}; import pagemill.server.__main__", "run-batch"]
    command += ["-i", source, "-o", out, "--model", model]

    def write(second):
        modes = [DIE_ONCE_MIDWAY, second, *[COUNT] * 58]
        source.write_text("".join(line(str(at), prompt=[mode], max_tokens=25) for at, mode in enumerate(modes)))

    write(HOLD)
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | {"PAGEMILL_API_KEY": "k"}) as run:
        eventually(lambda: run.poll() is not None or (out.exists() and out.read_bytes().count(b"\n") == 59), 120)
        run.send_signal(signal.SIGTERM)
        said = run.communicate()[1].decode()
    assert run.returncode == 143 and "59 of 60 lines" in said and "Starting a new one" in said, said
    assert "Traceback" not in said and COMPLETIONS not in said
    before = records_in(out)
    write(COUNT)
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "60 reached the token limit" in said
    after = records_in(out)
    assert [(each["custom_id"], each["error"]) for each in after] == [(str(at), None) for at in range(60)]
    assert all(each in after for each in before)
    (model / "config.json").unlink()
    (model / "config.json").write_bytes((checkpoint("hybrid") / "config.json").read_bytes())
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1 and "other weights" in refused.stderr and records_in(out) == after
