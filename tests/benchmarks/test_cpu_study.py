import pytest
from checkpoints import CONFIG_4B, checkpoint

from pagemill.benchmarks.studies import cpu
from pagemill.engine.checkpoint.config import parse_config

LIMITS = cpu.Limits(bandwidth=42e9, arithmetic=400e9)


@pytest.mark.parametrize(
    ("work", "seconds", "bound"),
    [
        (cpu.Work(1, 8, 32, decode_only=True), 8.41 / 42, "bandwidth"),
        (cpu.Work(1, 512, 1), 7.14 / 400, "arithmetic"),
        (cpu.Work(16, 2, 32, decode_only=True), 8.41 / 400, "arithmetic"),
        (cpu.Work(2, 256, 128), 8.41 / 42 / 2 + 2 * 7.14 / 400, "both"),
    ],
)
def test_a_token_at_the_limit_takes_the_time_of_the_4bs_bytes_or_operations(work, seconds, bound):
    share = cpu.share_of_limit(1 / seconds, work, parse_config(CONFIG_4B), "bfloat16", LIMITS)
    assert share == (pytest.approx(1, abs=0.005), bound)


def test_the_study_prints_a_row_for_each_piece_of_work(monkeypatch, capsys):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    flags = ["--weights", "int4", "--work", "stream", "flood", "--rounds", "1", "--shorten", "8"]
    monkeypatch.setattr("sys.argv", ["cpu", str(checkpoint("hybrid")), *flags])
    cpu.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| int4")]
    assert [row[1] for row in rows] == ["one stream", "16 requests, 32 in and 16 out"]
    assert all(float(row[2]) > 0 for row in rows)
