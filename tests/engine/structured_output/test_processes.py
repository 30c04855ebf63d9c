"""Whatever a grammar does, it does to a process of its own. Hosts with small limits keep these tests quick."""

import contextlib
import gc
import os
import resource

import pytest
from checkpoints import IM_END, checkpoint
from grammar_states import AMBIGUOUS, ENDLESS, allowed, build, host_command, new_guides, workers
from servers import eventually

from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import RequestError
from pagemill.engine.structured_output.grammars import client, limits

CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(5000)) + 'r5000: "b"'
SIMPLE = "start: /[a-z ]*/"
A = read_tokenizer(checkpoint("hybrid")).token_to_id("a")


@pytest.fixture(scope="module")
def guides():
    return new_guides()


@pytest.fixture
def limited(monkeypatch):
    def limited(**changes):
        monkeypatch.setattr(client, "COMMAND", host_command(**changes))
        return new_guides()

    return limited


def failure(guides, guide):
    with pytest.raises(RequestError) as caught:
        allowed(guides, guide)
    guide.close()
    return caught.value.fault, str(caught.value)


def works(guides, grammar=SIMPLE):
    [guide] = build(guides, grammar=grammar)
    allowed(guides, guide)
    guide.advance([A])
    ends = IM_END in allowed(guides, guide)
    guide.close()
    guides.flush()
    return ends


def soon(guides, condition):
    return eventually(lambda: guides.poll() or condition())


@pytest.mark.parametrize(
    "changes, grammar, words",
    [
        ({"COMPILE_SECONDS": 0.5}, ENDLESS, "more than 0.5 s to compile"),
        ({"COMPILE_BYTES": 2**24}, ENDLESS, "more than 16 MiB to compile"),
        ({"TOTAL_BYTES": 2**25}, ENDLESS, "share 32 MiB"),
        ({}, CHAIN, "stack of 8 MiB"),
    ],
    ids=["time", "memory", "all memory", "stack"],
)
def test_a_grammar_past_a_limit_is_refused_in_words_that_name_it(limited, changes, grammar, words):
    guides = limited(**changes)
    assert works(guides)
    [cached] = workers(guides)
    fault, message = failure(guides, *build(guides, grammar=grammar))
    assert fault == "grammar" and words in message
    assert works(guides) and soon(guides, lambda: workers(guides) == [cached])


def test_equal_grammars_share_a_worker_and_few_are_cached(guides):
    def live():
        return soon(guides, lambda: len(workers(guides)) <= limits.CACHED_WORKERS) and set(workers(guides))

    sharing = [guide for _ in range(50) for guide in build(guides, grammar="".join(SIMPLE), n=2)]
    guides.wait(sharing, 60)
    [worker] = workers(guides)
    for guide in sharing:
        guide.close()
    assert works(guides) and workers(guides) == [worker]
    assert all(works(guides, f"start: /a{{1,{most}}}/") for most in range(1, 3 + limits.CACHED_WORKERS))
    assert worker not in live()


def test_costly_grammars_take_turns_hold_up_no_other_and_end_with_their_requests(limited):
    guides = limited(SHORT_SECONDS=0.2, LONG_QUEUE=1, COMPILE_SECONDS=600, COMPILE_BYTES=2**32)
    costly = [build(guides, grammar=ENDLESS + " " * index)[0] for index in range(3)]
    assert failure(guides, costly.pop())[0] == "busy"
    assert works(guides) and not any(guide.ready() for guide in costly)
    assert soon(guides, lambda: len(workers(guides)) == 2)  # the cached one, and one costly grammar's
    for guide in costly:
        guide.close()
    assert soon(guides, lambda: len(workers(guides)) == 1)


def test_a_long_compilation_that_gave_way_is_started_again(limited):
    guides = limited(SHORT_SECONDS=0, LONG_QUEUE=1, COMPILE_SECONDS=600, COMPILE_BYTES=2**32)
    words = "start: " + " | ".join(f'"{number}"' for number in range(50_000))
    [endless] = build(guides, grammar=ENDLESS)
    [ordinary], [urgent] = build(guides, grammar=words + " "), build(guides, grammar=words, priority=-1)
    assert failure(guides, ordinary)[0] == "busy" and not urgent.ready()
    endless.close()
    assert allowed(guides, urgent)


def compiled_order(guides, requests):
    """Of grammars that all wait for the only worker. Each request is a grammar and a priority."""
    [holder] = build(guides, grammar=ENDLESS, priority=-9)
    assert soon(guides, lambda: workers(guides))
    waiting = {index: build(guides, grammar=text, priority=rank)[0] for index, (text, rank) in enumerate(requests)}
    holder.close()
    order = []
    while waiting:
        assert soon(guides, lambda: any(guide.ready() for guide in waiting.values()))
        for index in [index for index, guide in waiting.items() if guide.ready()]:
            order.append(index)
            guides.grammars().retire(waiting[index]._matcher._grammar)  # or it would keep the worker, in the cache
            waiting.pop(index).close()
    return order


@pytest.mark.parametrize(
    "requests, order",
    [
        ([(SIMPLE + "  ", 0), (SIMPLE + " ", 0), (SIMPLE, 0)], [0, 1, 2]),
        ([(SIMPLE, 1), (SIMPLE + " ", 0), (SIMPLE + "  ", -1)], [2, 1, 0]),
        ([(SIMPLE, 0), (SIMPLE + " ", 1), (SIMPLE + " ", -1)], [1, 2, 0]),
        ([(SIMPLE + " " * index, -bool(index)) for index in range(9)], [1, 2, 3, 4, 5, 6, 0, 7, 8]),
    ],
    ids=["age and not length", "priority", "a shared grammar's highest priority", "the oldest gets a turn"],
)
def test_grammars_are_compiled_by_priority_and_age(limited, monkeypatch, requests, order):
    monkeypatch.setattr(limits, "SPARE_WORKERS", -3)
    assert compiled_order(limited(PRIORITY_WORKERS=0), requests) == order


def test_grammars_beyond_the_number_of_workers_wait_for_one_unless_their_priority_is_higher(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_WORKERS", 1)
    guides = new_guides()
    held = [build(guides, grammar=SIMPLE + " " * index)[0] for index in range(6)]
    guides.wait(held[:5], 60)
    guides.wait(held, 0.2)
    [urgent] = build(guides, grammar="start: /b/", priority=-1)
    assert allowed(guides, urgent)
    assert [guide.ready() for guide in held] == [True] * 5 + [False]
    urgent.close()
    for guide in held[:5]:
        guide.close()
    assert allowed(guides, held[5])


def test_a_sequence_that_stays_slow_ends_alone(limited):
    guides = limited(MASK_SECONDS=0.002, OVERDRAFT_SECONDS=0.05)
    slow, idle = build(guides, grammar=AMBIGUOUS, n=2)
    with pytest.raises(RequestError, match="too slow, having exceeded 2 ms a token"):
        for _ in range(1000):
            allowed(guides, slow)
            slow.advance([A])
    idle.advance([A])
    assert A in allowed(guides, idle)


def test_a_stuck_worker_ends_its_sequence_and_is_not_used_again(guides, monkeypatch):
    monkeypatch.setattr(limits, "ANSWER_SECONDS", 0.1)
    before = set(workers(guides))
    [guide] = build(guides, grammar="start: /a*/")
    allowed(guides, guide)
    [worker] = set(workers(guides)) - before
    worker.suspend()
    guide.advance([A])
    with pytest.raises(RequestError, match=r"took over 0\.1 s"):
        soon(guides, guide.ready)
    guide.close()
    monkeypatch.undo()
    assert works(guides, "start: /a*/") and soon(guides, lambda: not worker.is_running())


@pytest.mark.parametrize("victim", ["worker", "host"])
def test_a_lost_process_fails_its_sequences_and_is_replaced(victim):
    guides = new_guides()
    [guide] = build(guides, grammar=SIMPLE)
    allowed(guides, guide)
    [worker] = workers(guides)
    (worker if victim == "worker" else worker.parent()).kill()
    with pytest.raises(RequestError, match="Send the request again") as caught:
        soon(guides, lambda: not guide.ready())
    guide.close()
    assert caught.value.fault == "engine" and works(guides)


def test_a_hung_host_fails_what_waits_for_it_and_is_replaced(limited, monkeypatch):
    guides = limited(HEARTBEAT_SECONDS=0.02)
    assert works(guides)
    [worker] = workers(guides)
    host = worker.parent()
    host.suspend()
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.1)  # for a heartbeat that is still unread
    guides.grammars()._patience = 0.1
    fault, message = failure(guides, *build(guides, grammar="start: /a*/"))
    monkeypatch.undo()
    assert fault == "engine" and "stopped answering" in message
    assert not host.is_running() and works(guides)


def test_a_host_that_hangs_before_its_first_word_is_noticed(monkeypatch):
    monkeypatch.setattr(client, "COMMAND", [client.COMMAND[0], "-c", "import signal; signal.pause()"])
    monkeypatch.setattr(limits, "INDEX_SECONDS", 0.1)
    guides = new_guides()
    assert "stopped answering" in failure(guides, *build(guides, grammar=SIMPLE))[1]


def test_a_host_with_nothing_to_report_still_sends_heartbeats(limited):
    grammars = limited(HEARTBEAT_SECONDS=0.02).grammars()
    for _ in range(3):
        grammars._patience = 1000
        assert soon(grammars, lambda: grammars._patience <= limits.SILENT_SECONDS) and not grammars.lost


def test_grammars_work_with_descriptors_above_1023():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert works(new_guides())


def test_no_process_outlives_the_guides():
    guides = new_guides()
    assert works(guides)
    [worker] = workers(guides)
    host = worker.parent()
    del guides
    gc.collect()
    assert not host.is_running() and eventually(lambda: not worker.is_running() or worker.status() == "zombie")
