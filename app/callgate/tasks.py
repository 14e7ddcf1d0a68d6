"""Background work that outlives whoever started it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()  # the loop holds its tasks only weakly


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.get_running_loop().create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def stop(*tasks: asyncio.Task[Any], again_s: float = 0.25) -> None:
    """Cancel them until they end, as a library can swallow a cancellation that meets an error of its own."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=again_s)


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    """Whether the event was set in time."""
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return False
