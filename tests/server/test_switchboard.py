"""The switchboard and its replicas in one loop, without Ray."""

import asyncio
from types import SimpleNamespace

import pytest

from pagemill.server.cluster import switchboard
from pagemill.server.cluster.switchboard import Switchboard, attend


async def connected(**ready):
    board, tasks = Switchboard(), {}
    handle = SimpleNamespace(next_query=SimpleNamespace(remote=board.next_query))
    for name, answer in ready.items():
        replica = SimpleNamespace(ready=lambda answer=answer: answer, name=lambda name=name: name)
        tasks[name] = asyncio.create_task(attend(handle, name, replica))
    await asyncio.sleep(0)
    return board, tasks


@pytest.mark.parametrize("ready", [{}, {"a": False}, {"a": False, "b": True}])
def test_queries_at_once_each_get_their_own_answers(ready):
    async def main():
        board, _ = await connected(**ready)
        return await asyncio.gather(board.ask_all("name"), board.ask_any("ready"), board.ask_all("ready"))

    assert asyncio.run(main()) == [{name: name for name in ready}, any(ready.values()), ready]


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_silent_replica_is_waited_for_once_and_never_by_a_probe(monkeypatch, hangs_up):
    async def main():
        board, _ = await connected(a=True)
        silent = asyncio.create_task(board.next_query("b", None))
        await asyncio.sleep(0)
        if hangs_up:
            silent.cancel()
        monkeypatch.setattr(switchboard, "ANSWER_SECONDS", 0.1)
        assert await board.ask_all("name") == {"a": "a"}
        await asyncio.sleep(0.02)
        monkeypatch.setattr(switchboard, "ANSWER_SECONDS", 3600)
        assert await board.ask_all("name") == {"a": "a"}

        silent = asyncio.create_task(board.next_query("b", "late"))
        await asyncio.sleep(0)
        assert await board.ask_any("ready") and await silent

    asyncio.run(asyncio.wait_for(main(), 20))
