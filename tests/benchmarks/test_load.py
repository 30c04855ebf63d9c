import asyncio
import itertools
import statistics

import pytest
from fake_openai import fake_server

from pagemill.benchmarks.client import Call, Client, Record
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.load import Run, arrivals, drive, run
from pagemill.benchmarks.summary import Limits, summarise
from pagemill.benchmarks.workloads import text_calls, token_calls

CHAT = [{"role": "user", "content": "one two"}]


@pytest.fixture
def fake():
    with fake_server() as server:
        yield server


def one(fake, prompt="one two", **how):
    return run(fake.url, [Call(prompt, 3, {"fake": how})]).records[0]


@pytest.mark.parametrize("prompt", ["one two", [5, 6], CHAT])
@pytest.mark.parametrize(
    ("usage", "counts"), [("running", [1, 4, 1]), ("last", [2, 2, 2]), ("with_finish", [2, 2, 2]), ("none", [1, 1, 1])]
)
def test_tokens_are_counted_when_a_chunk_carries_several(fake, prompt, usage, counts):
    record = one(fake, prompt, sizes=[1, 4, 1], usage=usage)
    assert record.error is None
    assert [count for _, count in record.chunks] == counts
    assert (record.text, len(record.token_times), record.counted) == ("xxxxxx", sum(counts), usage != "none")


def test_a_responses_call_is_sent_and_read_as_one(fake):
    usage = {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": 6}
    events = [
        {"type": "response.created", "response": {"error": None}},
        {"type": "response.output_item.added", "item": {"type": "reasoning"}},
        {"type": "response.reasoning_text.delta", "delta": "hm"},
        {"type": "response.output_text.delta", "delta": "yes"},
        {"type": "response.output_item.added", "item": {"type": "shell_call"}},
    ]
    cut = {"type": "response.incomplete", "response": {"usage": usage}}
    failed = {"type": "response.failed", "response": {"error": {"message": "engine died"}}}
    calls = [Call("hi", 6, {"fake": events + end}, responses=True) for end in ([cut], [failed], [])]
    good, *_ = records = run(fake.url, calls, concurrency=1).records
    assert [record.error for record in records] == [None, "engine died", "the stream ended early"]
    assert [count for _, count in good.chunks] == [2, 2, 2]
    assert (good.text, good.prompt_tokens, good.cached_tokens) == ("yes", 9, 4)
    assert (fake.bodies[0]["input"], fake.bodies[0]["max_output_tokens"]) == ("hi", 6)
    assert not {"prompt", "max_tokens", "stream_options"} & fake.bodies[0].keys()


def test_a_role_chunk_is_not_the_first_token_but_reasoning_is(fake):
    record = one(fake, CHAT, field="reasoning_content", usage="last", cached=7)
    assert (len(record.chunks), record.text, record.prompt_tokens, record.cached_tokens) == (3, "", 12, 7)


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ({"status": 429}, "HTTP 429: the queue is full"),
        ({"instead_of_end": []}, "the stream ended early"),
        ({"instead_of_end": [{"error": {"message": "engine died"}}, "[DONE]"]}, "engine died"),
        ({"instead_of_end": ["{oops"]}, "a malformed event"),
        ({"instead_of_end": ["[1]"]}, "a malformed event"),
        ({"sizes": []}, "the reply had no tokens"),
    ],
)
def test_a_failure_is_counted_and_adds_no_throughput(fake, how, error):
    result = run(fake.url, [Call("a", 3), Call("b", 3, {"fake": how})])
    summary = summarise(result, Limits(60, 60))
    assert result.records[1].error.startswith(error)
    assert (summary.requests, summary.failed, summary.good, summary.output_tokens) == (2, 1, 1, 3)


def test_a_request_that_hangs_times_out(fake):
    async def hang():
        async with Client(fake.url, model="fake", timeout=0.05) as client:
            return await client.send(Call("a", 1, {"fake": {"hold_until": 2}}))

    assert asyncio.run(hang()).error == "no end after 0.05 s"


@pytest.mark.parametrize("rate", [None, 2000])
def test_arrivals_do_not_wait_for_replies(fake, rate):
    # The server replies only once all 120 have arrived, which is more than a connection pool would allow.
    result = run(fake.url, [Call("a", 1, {"fake": {"hold_until": 120}})] * 120, rate=rate)
    assert (fake.most_active, summarise(result).failed) == (120, 0)


def test_concurrency_is_reached_and_never_passed(fake):
    result = run(fake.url, [Call("a", n, {"fake": {"hold_until": 3}}) for n in range(1, 11)], concurrency=3)
    assert fake.most_active == 3
    assert [record.output_tokens for record in result.records] == list(range(1, 11))


def test_arrivals_are_poisson_at_exactly_the_rate():
    times = arrivals(4001, 8, seed=1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(1 / 8)
    assert statistics.stdev(gaps) == pytest.approx(1 / 8, rel=0.1)


def test_latency_counts_from_the_due_time_when_the_generator_stalls(fake):
    async def stalled():
        async with Client(fake.url) as client:
            # The clock jumps by a minute, once the arrival times have been fixed.
            now = client.now
            asyncio.get_running_loop().call_soon(setattr, client, "now", lambda: now() + 60)
            return await drive(client, [Call("a", 1)] * 2, rate=100)

    first, second = asyncio.run(stalled()).records
    assert second.due - first.due == pytest.approx(0.01)
    assert second.ttft > second.sent - second.due > 59


def record(due, times, late=0.0):
    return Record(due, due + late, times[-1], [(at, 2) for at in times], 10, counted=True)


def test_summary_of_known_records():
    records = [record(0, [1, 1.1, 1.2]), record(1, [4, 4.1, 4.2]), record(2, [3, 4, 5])]
    summary = summarise(Run([*records, Record(3, 3, 10, error="HTTP 500")]), Limits(ttft=2, tpot=0.1))
    assert (summary.seconds, summary.requests_per_second, summary.output_tokens_per_second) == (10, 0.3, 1.8)
    assert (summary.good, summary.goodput, summary.errors, summary.warnings) == (1, 0.1, {"HTTP 500": 1}, [])
    assert (summary.ttft.p50, summary.itl.max, summary.e2e.p50) == (1, 1, 3)
    assert (summary.itl.p50, summary.tpot.p50) == pytest.approx((0.1, 0.05))


def test_a_late_or_busy_generator_is_reported():
    assert "500 ms late" in summarise(Run([record(0, [1, 2], late=0.5)])).warnings[0]
    assert "95% of a core" in summarise(Run([record(0, [1, 2])], cpu_seconds=1.9)).warnings[0]


def test_prompts_differ_within_a_run_and_between_runs():
    for make in (text_calls, token_calls):
        assert len({str(call.prompt[:40]) for call in make(200, 32, 1) + make(200, 32, 1)}) == 400
        assert make(2, 32, 1, seed=3) == make(2, 32, 1, seed=3)


def test_a_refused_key_is_named():
    with fake_server(key="k") as fake, pytest.raises(BenchError, match="HTTP 401: wrong key"):
        run(fake.url, [Call("a", 1)])
