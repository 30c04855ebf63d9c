"""Whatever a grammar does, it does to a process of its own. Hosts with small limits keep these tests quick."""

import contextlib
import gc
import os
import resource

import pytest
from checkpoints import IM_END, checkpoint
from grammar_states import AMBIGUOUS, ENDLESS, allowed, build, host_command, new_manager, workers
from servers import eventually

from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import RequestError
from pagemill.engine.structured_output.grammars import client, limits

CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(5000)) + 'r5000: "b"'
SIMPLE = "start: /[a-z ]*/"
A = read_tokenizer(checkpoint("hybrid")).token_to_id("a")


@pytest.fixture(scope="module")
def manager():
    return new_manager()


@pytest.fixture
def limited(monkeypatch):
    def limited(**changes):
        monkeypatch.setattr(client, "COMMAND", host_command(**changes))
        return new_manager()

    return limited


def failure(manager, state):
    with pytest.raises(RequestError) as caught:
        allowed(manager, state)
    state.close()
    return caught.value.fault, str(caught.value)


def works(manager, grammar=SIMPLE):
    [state] = build(manager, grammar=grammar)
    allowed(manager, state)
    state.advance([A])
    ends = IM_END in allowed(manager, state)
    state.close()
    manager.flush()
    return ends


def soon(manager, condition):
    return eventually(lambda: manager.poll() or condition())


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
    manager = limited(**changes)
    assert works(manager)
    [cached] = workers(manager)
    fault, message = failure(manager, *build(manager, grammar=grammar))
    assert fault == "grammar" and words in message
    assert works(manager) and soon(manager, lambda: workers(manager) == [cached])


def test_equal_grammars_share_a_worker_and_few_are_cached(manager):
    def live():
        return soon(manager, lambda: len(workers(manager)) <= limits.CACHED_WORKERS) and set(workers(manager))

    sharing = [state for _ in range(50) for state in build(manager, grammar="".join(SIMPLE), n=2)]
    manager.wait(sharing, 60)
    [worker] = workers(manager)
    for state in sharing:
        state.close()
    assert works(manager) and workers(manager) == [worker]
    assert all(works(manager, f"start: /a{{1,{most}}}/") for most in range(1, 3 + limits.CACHED_WORKERS))
    assert worker not in live()


def test_costly_grammars_take_turns_hold_up_no_other_and_end_with_their_requests(limited):
    manager = limited(SHORT_SECONDS=0.2, LONG_QUEUE=1, COMPILE_SECONDS=600, COMPILE_BYTES=2**32)
    costly = [build(manager, grammar=ENDLESS + " " * index)[0] for index in range(3)]
    assert failure(manager, costly.pop())[0] == "busy"
    assert works(manager) and not any(state.ready() for state in costly)
    assert soon(manager, lambda: len(workers(manager)) == 2)  # One is cached, and one compiles a costly grammar.
    for state in costly:
        state.close()
    assert soon(manager, lambda: len(workers(manager)) == 1)


def test_a_long_compilation_that_was_interrupted_is_started_again(limited):
    manager = limited(SHORT_SECONDS=0, LONG_QUEUE=1, COMPILE_SECONDS=600, COMPILE_BYTES=2**32)
    words = "start: " + " | ".join(f'"{number}"' for number in range(50_000))
    [endless] = build(manager, grammar=ENDLESS)
    [ordinary], [urgent] = build(manager, grammar=words + " "), build(manager, grammar=words, priority=-1)
    assert failure(manager, ordinary)[0] == "busy" and not urgent.ready()
    endless.close()
    assert allowed(manager, urgent)


def compiled_order(manager, requests):
    """Returns the order in which (grammar, priority) pairs compile when they all wait for a single worker."""
    [holder] = build(manager, grammar=ENDLESS, priority=-9)
    assert soon(manager, lambda: workers(manager))
    waiting = {index: build(manager, grammar=text, priority=rank)[0] for index, (text, rank) in enumerate(requests)}
    holder.close()
    order = []
    while waiting:
        assert soon(manager, lambda: any(state.ready() for state in waiting.values()))
        for index in [index for index, state in waiting.items() if state.ready()]:
            order.append(index)
            manager.grammars().retire(waiting[index]._matcher._grammar)  # A cached grammar would keep the worker.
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
    manager = new_manager()
    held = [build(manager, grammar=SIMPLE + " " * index)[0] for index in range(6)]
    manager.wait(held[:5], 60)
    manager.wait(held, 0.2)
    [urgent] = build(manager, grammar="start: /b/", priority=-1)
    assert allowed(manager, urgent)
    assert [state.ready() for state in held] == [True] * 5 + [False]
    urgent.close()
    for state in held[:5]:
        state.close()
    assert allowed(manager, held[5])


def test_a_sequence_that_stays_slow_ends_alone(limited):
    manager = limited(MASK_SECONDS=0.002, MAX_EXCESS_SECONDS=0.05)
    slow, idle = build(manager, grammar=AMBIGUOUS, n=2)
    with pytest.raises(RequestError, match="too slow, having exceeded 2 ms a token"):
        for _ in range(1000):
            allowed(manager, slow)
            slow.advance([A])
    idle.advance([A])
    assert A in allowed(manager, idle)


def test_a_stuck_worker_ends_its_sequence_and_is_not_used_again(manager, monkeypatch):
    monkeypatch.setattr(limits, "ANSWER_SECONDS", 0.1)
    before = set(workers(manager))
    [state] = build(manager, grammar="start: /a*/")
    allowed(manager, state)
    [worker] = set(workers(manager)) - before
    worker.suspend()
    state.advance([A])
    with pytest.raises(RequestError, match=r"took over 0\.1 s"):
        soon(manager, state.ready)
    state.close()
    monkeypatch.undo()
    assert works(manager, "start: /a*/") and soon(manager, lambda: not worker.is_running())


@pytest.mark.parametrize("victim", ["worker", "host"])
def test_a_lost_process_fails_its_sequences_and_is_replaced(victim):
    manager = new_manager()
    [state] = build(manager, grammar=SIMPLE)
    allowed(manager, state)
    [worker] = workers(manager)
    (worker if victim == "worker" else worker.parent()).kill()
    with pytest.raises(RequestError, match="Send the request again") as caught:
        soon(manager, lambda: not state.ready())
    state.close()
    assert caught.value.fault == "engine" and works(manager)


def test_a_hung_host_fails_what_waits_for_it_and_is_replaced(limited, monkeypatch):
    manager = limited(HEARTBEAT_SECONDS=0.02)
    assert works(manager)
    [worker] = workers(manager)
    host = worker.parent()
    host.suspend()
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.1)  # A heartbeat may still be unread.
    manager.grammars()._seconds_left = 0.1
    fault, message = failure(manager, *build(manager, grammar="start: /a*/"))
    monkeypatch.undo()
    assert fault == "engine" and "stopped answering" in message
    assert not host.is_running() and works(manager)


def test_a_host_that_hangs_before_its_first_heartbeat_is_noticed(monkeypatch):
    monkeypatch.setattr(client, "COMMAND", [client.COMMAND[0], "-c", "import signal; signal.pause()"])
    monkeypatch.setattr(limits, "INDEX_SECONDS", 0.1)
    manager = new_manager()
    assert "stopped answering" in failure(manager, *build(manager, grammar=SIMPLE))[1]


def test_a_host_with_nothing_to_report_still_sends_heartbeats(limited):
    grammars = limited(HEARTBEAT_SECONDS=0.02).grammars()
    for _ in range(3):
        grammars._seconds_left = 1000
        assert soon(grammars, lambda: grammars._seconds_left <= limits.SILENT_SECONDS) and not grammars.lost


def test_grammars_work_with_descriptors_above_1023():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert works(new_manager())


def test_no_process_outlives_the_manager():
    manager = new_manager()
    assert works(manager)
    [worker] = workers(manager)
    host = worker.parent()
    del manager
    gc.collect()
    assert not host.is_running() and eventually(lambda: not worker.is_running() or worker.status() == "zombie")
