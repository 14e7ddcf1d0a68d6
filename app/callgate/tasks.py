"""Background work: starting it, keeping it running, stopping it, and reporting when it crashes."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import structlog

T = TypeVar("T")

_RESTART_PAUSE_S = 0.1
_LONGEST_RESTART_PAUSE_S = 2
_CRASHES_IN_A_ROW = 3

log = structlog.get_logger()

_running: set[asyncio.Task[Any]] = set()  # the event loop holds its tasks only weakly

crashes = Counter[str]()
"""How often each part of this process has raised an unexpected exception. Metrics export the sum."""


def report_crash(part: str, **facts: Any) -> None:
    """Log and count the exception that is being handled. The caller then carries on."""
    crashes[part] += 1
    log.exception("dispatch.crash", part=part, **facts)


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that may outlive whoever started it."""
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


class Supervisor:
    """Runs the loops that a worker depends on, such as the renewal of leases, and restarts any that crashes."""

    def __init__(self, healthy_after_s: float) -> None:
        """A loop that has run for `healthy_after_s` since its last crash counts as healthy again."""
        self._healthy_after_s = healthy_after_s
        self._tasks: list[asyncio.Task[None]] = []
        self._failing_until: dict[str, float] = {}

    @property
    def failing(self) -> list[str]:
        """The loops that crash again and again. A worker that has one should get no new requests."""
        now = time.monotonic()
        return [name for name, until in self._failing_until.items() if now < until]

    def start(self, name: str, loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._tasks.append(spawn(self._keep_running(name, loop)))

    async def stop(self) -> None:
        await stop(*self._tasks)

    async def _keep_running(self, name: str, loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        in_a_row = 0
        while True:
            began = time.monotonic()
            try:
                return await loop()
            except Exception:
                report_crash(name)
            in_a_row = in_a_row + 1 if time.monotonic() - began < self._healthy_after_s else 1
            pause_s = min(_RESTART_PAUSE_S * in_a_row, _LONGEST_RESTART_PAUSE_S)
            if in_a_row >= _CRASHES_IN_A_ROW:
                self._failing_until[name] = time.monotonic() + pause_s + self._healthy_after_s
            await asyncio.sleep(pause_s)
