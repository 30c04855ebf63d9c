import asyncio
import contextlib
import gc
import threading
import weakref

import pytest

from pagemill.server.threads import in_thread

# Only one job of this size runs at a time.
HUGE = 2**23


def blocked(scenario, size=HUGE, count=1):
    """Runs a scenario while `count` jobs of that size are blocked, and then awaits what the scenario returns."""

    async def main():
        release = threading.Event()
        slow = [asyncio.create_task(in_thread(size, release.wait)) for _ in range(count)]
        try:
            await asyncio.sleep(0)
            later = await asyncio.wait_for(scenario(), 30)
        finally:
            release.set()
        await asyncio.gather(*slow, *later)

    asyncio.run(main())


@pytest.mark.parametrize(("slow", "others"), [(HUGE, [100, 2**18, 2**21]), (2**18, [100, 2**21, HUGE])])
def test_slow_work_holds_up_no_work_of_another_size(slow, others):
    async def scenario():
        assert [await in_thread(size, lambda: "done") for size in others] == ["done"] * 3
        return []

    blocked(scenario, slow, 20)


def test_smaller_work_goes_first_and_equal_work_in_order():
    order = []

    async def scenario():
        sizes = {"largest": 3 * HUGE, "first": 2 * HUGE, "second": 2 * HUGE}
        tasks = [asyncio.create_task(in_thread(size, lambda n=name: order.append(n))) for name, size in sizes.items()]
        await asyncio.sleep(0)
        return tasks

    blocked(scenario)
    assert order == ["first", "second", "largest"]


def test_work_whose_client_has_left_is_neither_done_nor_kept():
    done = []

    async def scenario():
        def work():
            done.append(True)

        task, kept = asyncio.create_task(in_thread(2 * HUGE, work)), weakref.ref(work)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        del task, work
        await asyncio.sleep(0)
        gc.collect()
        assert kept() is None
        return [in_thread(3 * HUGE, list)]

    blocked(scenario)
    assert not done


def test_a_panic_reaches_the_caller_as_an_exception():
    def panic():
        raise BaseException("out of bounds")

    with pytest.raises(RuntimeError, match="out of bounds"):
        asyncio.run(in_thread(1, panic))


def test_refused_work_is_freed_without_a_collection():
    kept = []

    def refuse():
        kept.append(weakref.ref(body := {"large"}))
        raise ValueError(len(body))

    async def main():
        with contextlib.suppress(ValueError):
            await in_thread(HUGE, refuse)
        # This runs on the same thread, which has therefore released the first job.
        await in_thread(HUGE, list)

    gc.disable()
    try:
        asyncio.run(main())
        assert kept[0]() is None
    finally:
        gc.enable()
