import asyncio

import pytest

from callgate.clock import Timeout


@pytest.mark.parametrize("seconds", [0.001, 0.08], ids=["with a timer at once", "with one later"])
async def test_a_wait_that_lasts_is_ended_and_leaves_its_task_usable(seconds):
    with pytest.raises(TimeoutError), Timeout(seconds):
        await asyncio.Event().wait()
    assert asyncio.current_task().cancelling() == 0


async def test_a_wait_that_has_ended_is_not_struck_later():
    for seconds in (0.001, 0.06):
        with Timeout(seconds):
            pass
    with pytest.raises(TimeoutError), Timeout(0.1):
        await asyncio.Event().wait()


async def test_a_cancel_from_outside_is_no_timeout():
    async def wait():
        with Timeout(0.001):
            try:
                await asyncio.Event().wait()
            finally:
                task.cancel()

    await asyncio.wait([task := asyncio.create_task(wait())])
    assert task.cancelled()
