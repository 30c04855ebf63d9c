"""Each finding's sentence must match its figures, including when they show a loss."""

import pytest

from pagemill.benchmarks.client import Record
from pagemill.benchmarks.load import Run
from pagemill.benchmarks.results import Point
from pagemill.benchmarks.summary import Limits, summarise
from pagemill.benchmarks.wall import findings

SETUP = {"pace": {"flood": {"summary": {"requests_per_second": 5}}}, "engine": {"weight_bytes": 8, "bandwidth": 1000}}


def point(gap=0.01, first=0.0, measures=None, **fields):
    """Returns a point with one request of eleven tokens."""
    record = Record(0, 0, first + 10 * gap, [(first + gap * n, 1) for n in range(11)], 100, counted=True)
    return Point(summarise(Run([record]), Limits(1, 0.05)), measures=measures or {}, **fields)


@pytest.mark.parametrize(
    ("waits", "words"),
    [
        ([0.1, 0.2, 3], "The knee lies between 2 and 3 requests/s. At 3, 0 of 1 requests stay within a TTFT of 1 s"),
        ([0.1, 3, 0.2], "The knee lies between 1 and 2 requests/s"),
        ([3, 3, 3], "The knee lies below 1 requests/s"),
        ([0.1, 0.1, 0.1], "No knee was reached: up to 3 requests/s"),
    ],
)
def test_the_knee(waits, words):
    assert words in findings.load([point(first=wait, rate=n) for n, wait in enumerate(waits, 1)], SETUP).sentence


def test_the_cost_of_a_step():
    sentence = findings.steps([point(0.009 + 0.001 * n, concurrency=n) for n in (1, 4, 11)], SETUP).sentence
    assert sentence == (
        "A step for one stream takes 10 ms, against a computed 8 ms to read the weights. "
        "Each further stream adds 1 ms, so 11 give 5.5 times the tokens."
    )


def test_a_gain_a_loss_and_neither():
    gaps = {"bfloat16": (0.02, 0.02), "int8": (0.01, 0.0205), "int4": (0.04, 0.01)}
    points = [point(gap, variant=name, measures={"weight_bytes": 1}) for name in gaps for gap in gaps[name]]
    assert (
        "int8 gives 2.0 times the speed for one stream and no clear gain (-2%) offline; "
        "int4 gives a loss of 50% for one stream and 2.0 times the speed offline."
    ) in findings.quantization(points, SETUP).sentence


def test_the_fewest_slots_that_are_enough():
    points = [point(gap, measures={"max_num_seqs": n}) for n, gap in ((1, 0.04), (4, 0.0105), (16, 0.01))]
    sentence = findings.slots(points, SETUP).sentence
    assert sentence.startswith("--max-num-seqs 4 gives 105 tokens/s")
    assert "More slots gain little or nothing" in sentence
