import gzip
import json

import pytest

from pagemill.benchmarks.client import Call
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.replay import read_replay

USER = {"role": "user", "content": "Café?\u2028冀"}
SYSTEM = {"role": "system", "content": "Be brief."}
HUMAN = {"from": "human", "value": USER["content"]}
NATURAL = {"ignore_eos": None}
ITEM = {"type": "function_call_output", "call_id": "1", "output": "4"}
ASKED = {"instructions": "Be brief.", "text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "none"}}
RECORDS = [{"prompt": "one", "max_tokens": 12}, {"messages": [USER]}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSONL = "\n".join(LINES)


@pytest.fixture
def read(tmp_path):
    def read(content, limit=None):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_replay(tmp_path / "file", 99, limit)

    return read


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.encode("utf-16-le"),
        gzip.compress(JSONL.encode(), mtime=0),
        "\r\n\r\n".join(LINES) + "\r\n\x1a",
        "\ufeff" + "\n\ufeff".join(LINES),
        f"// saved by hand\n{LINES[0]},\n# another\n{LINES[1]},\n",
        f"```json\n{JSONL}\n```\n",
        json.dumps(RECORDS, indent=2),
        json.dumps({"version": 2, "data": RECORDS}),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
        JSONL.replace("12", '"12"'),
        JSONL.replace("12", '12.0, "temperature": NaN, "messages": null'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content).calls == [Call("one", 12, NATURAL), Call([USER], 99, NATURAL)]


@pytest.mark.parametrize(
    ("record", "call"),
    [
        ("just text", Call("just text", 99, NATURAL)),
        ([SYSTEM, USER], Call([SYSTEM, USER], 99, NATURAL)),
        ({"prompt": [1, 2], "output_tokens": 7}, Call([1, 2], 7)),
        ({"prompt": "a", "max_tokens": 5, "ignore_eos": True}, Call("a", 5, {"ignore_eos": True})),
        ({"instruction": "Sum", "input": "1 2", "output": "12345"}, Call("Sum\n\n1 2", 2)),
        ({"question": "2+2?", "answer": "4"}, Call("2+2?", 99, NATURAL)),
        ({"prompt": "2+2?", "answer": "4"}, Call("2+2?", 99, NATURAL)),
        ({"input": "2+2?", "output": "It is 4."}, Call("2+2?", 2)),
        ({"url": "/v1/responses", "body": {"input": "hi"}}, Call("hi", 99, NATURAL, responses=True)),
        ({"input": [USER, ITEM]}, Call([USER, ITEM], 99, NATURAL, responses=True)),
        ({"input": [USER], "max_output_tokens": 5, **ASKED}, Call([USER], 5, ASKED | NATURAL, responses=True)),
        (
            {"custom_id": "1", "body": {"model": "m", "messages": [USER], "temperature": "0.5", "tools": [{}]}},
            Call([USER], 99, {"temperature": 0.5, "tools": [{}]} | NATURAL),
        ),
        (
            {
                "system": "Be brief.",
                "conversations": [
                    {"from": "gpt", "value": "the end of an earlier part"},
                    HUMAN,
                    {"from": "GPT", "value": "yes"},
                    HUMAN,
                    {"from": "gpt", "value": "x" * 40},
                ],
            },
            Call([SYSTEM, USER, {"role": "assistant", "content": "yes"}, USER], 10),
        ),
    ],
)
def test_each_kind_of_record(read, record, call):
    assert read(json.dumps(record) + "\n" + json.dumps(record)).calls == [call, call]
    assert read(json.dumps([record])).calls == [call]


def test_records_that_ask_nothing_are_counted(read):
    empty = [[], [{"from": "gpt", "value": "hi"}], [{"from": "human", "value": None}], None]
    replay = read(json.dumps([{"conversations": turns} for turns in [*empty, [HUMAN]]]))
    assert (len(replay.calls), replay.skipped) == (1, 4)


def test_reading_stops_at_the_limit(read):
    assert len(read(f"[{LINES[0]}, {LINES[1]}, broken", limit=2).calls) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        (f"{LINES[0]}\n{{'prompt': 1}}", "line 2, column 2: not JSON"),
        (f"[{LINES[0]},", "ends inside its array"),
        (f'{LINES[0]}\n\n{{"qestion": "a"}}', 'line 3: expected "messages".*qestion'),
        ('{"prompt": "a", "max_tokens": "1,200"}', '"max_tokens" must be a number, not "1,200"'),
        ('{"prompt": "a", "max_tokens": 1.2}', "whole number"),
        ('{"prompt": {"a": 1}}', "must be text or token ids"),
        ('{"conversations": [{"from": "Bob", "value": "a"}]}', 'the speaker "Bob"'),
        ('{"url": "/v1/embeddings", "body": {"input": "a"}}', 'not one to "/v1/embeddings"'),
        ('{"model": "m", "input": 3}', "text or a list of items"),
        ('{"messages": ["a"]}', "a turn needs"),
        ('{"prompt": "a"}\n{"prompt": "é"}'.encode("cp1252"), "line 2: this is not UTF-8"),
        (gzip.compress(JSONL.encode(), mtime=0)[:20], "Cannot read"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(BenchError, match=message):
        read(content)
