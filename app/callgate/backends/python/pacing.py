"""Holding an async tool back while the worker is short of memory.

An HTTP answer can be left in its socket, but a function's answer is in memory the moment it returns. Hundreds of calls
that wake together could each bring a large one. So a call that wakes when there is no room goes on only once there is.

A timeout of the tool's own could fire meanwhile, and leave a write uncertain. So a write is held back only if its tool
has just given a large answer. And a cancellation does not undo the wake-up that came before it: the write still takes
that step, and is cancelled at its next `await`, unless it has left its timeout's block by then.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from callgate.backends.base import Attempt


@types.coroutine
def paced(
    coroutine: Coroutine[Any, Any, Any], attempt: Attempt, has_large_answers: Callable[[], bool]
) -> Generator[Any, None, Any]:
    """Await the coroutine, as `await` does, but wait for room before each of its steps."""
    is_repeatable = attempt.policy.read_only or attempt.policy.idempotent
    error: BaseException | None = None
    has_begun = False
    while True:
        is_cancel_put_off = False
        try:
            while error is None and (is_repeatable or has_large_answers()) and (room := attempt.make_room(0, 0)):
                yield from room
        except BaseException as raised:
            is_cancel_put_off = isinstance(raised, asyncio.CancelledError) and has_begun and not is_repeatable
            error = None if is_cancel_put_off else raised
        try:
            awaited = coroutine.send(None) if error is None else coroutine.throw(error)
        except StopIteration as stop:
            return stop.value
        has_begun, error = True, None
        if is_cancel_put_off:
            _cancel_again()
        try:
            yield awaited
        except BaseException as raised:
            error = raised


def _cancel_again() -> None:
    """Unless the request has been withdrawn. The task's count of requests stays as it is."""
    if (task := asyncio.current_task()) and task.cancelling():
        task.uncancel()
        task.cancel()
