"""Admission, streams and faults, over a real child process whose engine only counts."""

import asyncio
import fcntl
import resource
import socket
import time

import counting_engine
import pytest
from counting_engine import COMPILE, COUNT, DIE, DIE_ONCE_MIDWAY, HANG, HOLD, SLOW, SPIN

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc import process
from pagemill.engine.ipc.messages import Request
from pagemill.engine.options import Adapter
from pagemill.server.api.common.dialect import OPENAI
from pagemill.server.engine_client import link as link_module
from pagemill.server.engine_client import supervisor
from pagemill.server.engine_client.link import EngineLink, Rerun
from pagemill.server.errors import ApiError
from pagemill.server.settings import Settings


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "COMMAND", counting_engine.COMMAND)
    monkeypatch.setattr(supervisor, "TICK", 0.05)

    def run(scenario, **flags):
        async def main():
            settings = Settings(**flags)
            link = EngineLink(settings.engine_options(tmp_path), settings)
            await link.start()
            try:
                await asyncio.wait_for(scenario(link), 60)
            finally:
                await link.stop()

        asyncio.run(main())

    return run


def submit(link, mode, max_tokens=5, *, prompts=1, length=1, n=1, streamed=True):
    return link.submit([Request(link.new_ids(n), [mode] * length, max_tokens, n=n) for _ in range(prompts)], streamed)


async def tokens(stream):
    return [token async for outputs in stream for output in outputs for token in output.tokens]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def code_of(stream):
    with pytest.raises(ApiError) as caught:
        await tokens(stream)
    return caught.value.code


def test_every_choice_gets_its_own_tokens_and_is_counted(run):
    async def scenario(link):
        seen = {}
        async for outputs in submit(link, COUNT, 3, prompts=2, length=7, n=3):
            for output in outputs:
                seen.setdefault(output.id, []).extend(output.tokens)
        assert seen == {sequence_id: [0, 1, 2] for sequence_id in range(6)}
        metrics = link.metrics
        assert (metrics.prompt_tokens, metrics.generation_tokens, metrics.finished["length"]) == (14, 18, 6)
        assert [sum(each.counts) for each in (metrics.first_token, metrics.inter_token)] == [6, 12]

    run(scenario)


def test_a_completed_sequence_is_in_each_histogram_and_an_aborted_one_in_none(run):
    async def scenario(link):
        submit(link, COUNT, 10**6).close()
        stream = submit(link, COUNT, 9, length=7, n=2)
        await anext(stream)
        shorter = link.metrics.generation_tokens // 2
        stream.finish(1)
        await tokens(stream)
        metrics = link.metrics
        assert list(metrics.prompt_length.latest) == [7, 7] and list(metrics.output_length.latest) == [shorter, 9]
        assert list(metrics.longest_choice.latest) == [9]
        assert metrics.per_token.latest[1] == pytest.approx(metrics.decode.latest[1] / 8)
        assert metrics.step_tokens.total == link.metrics.stats.computed_tokens

    run(scenario)


def test_the_time_of_the_imports_is_the_first_phase_of_the_start(run):
    async def scenario(link):
        assert next(iter(link.info.phases)) == "imports" and link.info.phases["imports"] > 0

    run(scenario)


def test_finish_ends_one_sequence_and_close_the_rest(run):
    async def scenario(link):
        stream = submit(link, COUNT, 10**6, n=2)
        await anext(stream)
        read = link.metrics.generation_tokens
        await until(lambda: link.metrics.generation_tokens > read)
        stream.finish(0)
        await until(lambda: link.metrics.stats.running == 1)
        assert {output.id for output in await anext(stream)} == {1}
        stream.close()
        assert await tokens(stream) == []
        await until(lambda: link.metrics.stats.running == 0)

    run(scenario)


def test_the_queue_is_bounded_in_requests_beyond_the_slots(run):
    async def scenario(link):
        held = submit(link, HOLD, prompts=3)
        with pytest.raises(ApiError) as caught:
            submit(link, HOLD, prompts=4)
        assert caught.value.status == 429 and OPENAI.error_response(caught.value).headers["retry-after"] == "1"
        submit(link, HOLD, prompts=3)
        with pytest.raises(ApiError):
            submit(link, HOLD)
        held.close()
        submit(link, HOLD, prompts=3)

    run(scenario, max_num_seqs=4, max_queued_requests=2)


def test_the_queue_is_bounded_in_tokens_not_yet_computed(run):
    async def scenario(link):
        running = submit(link, COUNT, 10**6, length=90)
        with pytest.raises(ApiError, match="100 tokens"):
            submit(link, HOLD, length=11)
        await anext(running)
        submit(link, HOLD, length=100).close()
        submit(link, HOLD, length=100)

    run(scenario, max_queued_tokens=100)


def test_an_idle_server_takes_a_request_beyond_both_bounds(run):
    async def scenario(link):
        assert len(await tokens(submit(link, COUNT, 1, prompts=20, length=50))) == 20

    run(scenario, max_queued_requests=0, max_queued_tokens=10)


def test_a_value_that_the_wire_cannot_carry_is_refused_alone(run):
    async def scenario(link):
        for extra in ({"priority": 2**70}, {"cache_salt": "\ud800"}):
            with pytest.raises(ApiError) as caught:
                link.submit([Request(link.new_ids(1), [COUNT], 1, **extra)])
            assert caught.value.status == 400 and not link.busy
        assert await tokens(submit(link, COUNT, 2)) == [0, 1]

    run(scenario)


def test_a_client_that_does_not_read_is_cut_off_and_slows_no_other(run, monkeypatch):
    monkeypatch.setattr(link_module, "MAX_UNREAD", 20)

    async def scenario(link):
        deaf = submit(link, COUNT, 10**6)
        assert await tokens(submit(link, COUNT, 60)) == list(range(60))
        assert not link.busy and await code_of(deaf) == "slow_client"

    run(scenario)


def test_a_crash_ends_begun_streams_and_reruns_the_others(run):
    async def scenario(link):
        begun = submit(link, DIE_ONCE_MIDWAY, 100)
        whole = submit(link, COUNT, 100, streamed=False)
        waiting = submit(link, COUNT, 3)
        await anext(whole)
        assert await code_of(begun) == "engine_lost"
        with pytest.raises(ApiError, match="starting"):
            link.check_health()
        with pytest.raises(Rerun):
            await tokens(whole)
        assert await tokens(whole) == list(range(100)) and await tokens(waiting) == [0, 1, 2]
        link.check_health()
        assert link.metrics.restarts == 1 and not link.busy

    run(scenario, max_num_seqs=2)


def test_a_request_that_kills_engines_is_run_only_twice(run):
    async def scenario(link):
        assert await code_of(submit(link, DIE)) == "engine_lost"
        await until(lambda: link.engine.ready)
        assert await tokens(submit(link, COUNT, 2)) == [0, 1] and link.metrics.restarts == 2

    run(scenario)


@pytest.mark.parametrize("mode", [HANG, SPIN])
def test_an_engine_without_progress_is_replaced(run, caplog, mode):
    async def scenario(link):
        stream = submit(link, mode)
        await until(lambda: link.metrics.restarts)
        stream.close()
        await until(lambda: link.engine.ready)
        assert await tokens(submit(link, COUNT, 2)) == [0, 1] and "no progress" in caplog.text

    run(scenario, stall_timeout=0.5)


@pytest.mark.parametrize("hung, beside_steps", [("engine", False), ("thread", False), ("thread", True)])
def test_an_engine_that_hangs_in_an_adapters_load_is_replaced(run, caplog, hung, beside_steps):
    async def scenario(link):
        if beside_steps:
            submit(link, HOLD)
        with pytest.raises(ApiError, match="engine was lost"):
            await link.engine.load_adapter(Adapter(0, hung))
        await until(lambda: link.engine.ready)
        assert await tokens(submit(link, COUNT, 2)) == [0, 1] and "no progress" in caplog.text

    run(scenario, stall_timeout=0.5)


def test_an_engines_socket_may_have_a_descriptor_above_1023(run, monkeypatch):
    def high_pair(*arguments, real=socket.socketpair):
        ours, low = real(*arguments)
        with low:
            return ours, socket.socket(fileno=fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, 1100))

    async def scenario(link):
        assert int(started[0].child.args[-1]) >= 1100 and await tokens(submit(link, COUNT, 2)) == [0, 1]

    started, limits = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(socket, "socketpair", high_pair)
    monkeypatch.setattr(supervisor, "EngineProcess", lambda: started.append(process.EngineProcess()) or started[-1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    try:
        run(scenario)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_new_engine_does_not_serve_a_checkpoint_that_has_changed(run, tmp_path):
    (tmp_path / "model.safetensors").write_text("old")

    async def scenario(link):
        (tmp_path / "model.safetensors").write_text("newer")
        assert await code_of(submit(link, DIE)) == "shutting_down"
        with pytest.raises(StartupError, match="has changed since the start"):
            await link.engine.task

    run(scenario)


def test_loading_idling_and_a_sleeping_machine_are_not_stalls(run, tmp_path):
    (tmp_path / "slow").touch()

    async def scenario(link):
        await asyncio.sleep(0.6)
        stream = submit(link, HANG)
        # This blocks the event loop while the clock runs on, as when the machine sleeps.
        time.sleep(0.6)
        await asyncio.sleep(0.06)
        assert link.metrics.restarts == 0
        stream.close()

    run(scenario, stall_timeout=0.5)


def test_slow_steps_that_make_progress_are_not_a_stall(run):
    async def scenario(link):
        assert await tokens(submit(link, SLOW, 12)) == list(range(12)) and link.metrics.restarts == 0

    run(scenario, stall_timeout=1)


def test_waiting_for_a_grammar_is_not_a_stall(run):
    async def scenario(link):
        submit(link, COMPILE)
        # A step takes at least 2 ms, so these outlast the stall timeout.
        await until(lambda: link.metrics.stats.grammar_waits > 400 or link.metrics.restarts)
        assert link.metrics.restarts == 0

    run(scenario, stall_timeout=0.5)


def test_the_supervisor_gives_up_after_repeated_deaths(run, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_DEATHS", 3)

    async def scenario(link):
        (tmp_path / "broken").touch()
        assert await code_of(submit(link, DIE)) == "shutting_down"
        with pytest.raises(StartupError, match=r"Giving up after 3 .* is broken"):
            await link.engine.task

    run(scenario)


def test_a_failed_first_start_gives_the_engines_own_words(run, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(StartupError, match=r"^The checkpoint is broken\.$"):
        run(None)


def test_a_first_start_that_a_kernel_crashed_is_tried_again(run, tmp_path, caplog):
    async def scenario(link):
        assert await tokens(submit(link, COUNT, 2)) == [0, 1]

    (tmp_path / "kernel fault").touch()
    run(scenario)
    assert "A kernel made the GPU fault. Starting a new one." in caplog.text


def test_a_new_engine_gets_the_form_that_the_first_one_chose(run):
    async def scenario(link):
        assert (link.engine.options.quantization, link.engine.options.quantize_to_fit) == ("int8", False)

    run(scenario)
