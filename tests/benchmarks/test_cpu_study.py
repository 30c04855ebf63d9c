import re

from checkpoints import checkpoint

from pagemill.benchmarks.studies import common, cpu


def test_variants_are_interleaved_and_are_compared_round_by_round():
    # The second round runs the variants in reverse order.
    clock = iter([10, 20, 60, 20, 30, 120])
    line = common.compare(3, {"theirs": clock.__next__, "ours": clock.__next__})
    assert line == "theirs 20.0, ours 60.0 tokens/s; 3.00 times (2.00 to 4.00)"


def test_the_study_prints_a_line_for_each_piece_of_work(monkeypatch, capsys):
    flags = ["--quantization", "int4", "--work", "stream", "prompt", "bandwidth", "--rounds", "1"]
    monkeypatch.setattr("sys.argv", ["cpu", str(checkpoint("hybrid")), *flags])
    cpu.main()
    printed = capsys.readouterr().out
    assert re.search(r"bandwidth: bare loop [\d.]+, pagemill [\d.]+ GB/s", printed)
    speeds = dict(re.findall(r"(\w+): pagemill ([\d.]+) tokens/s", printed))
    assert list(speeds) == ["stream", "prompt"] and all(float(speed) > 0 for speed in speeds.values())
