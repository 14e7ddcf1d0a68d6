"""Holding an async tool back while the worker is short of memory.

An HTTP answer can be left in its socket, but a function's answer is in memory the moment it returns. Hundreds of calls
that wake together could each bring a large one. So a call that wakes when there is no room goes on only once there is.
This is not for writes: a timeout of the tool's own could fire meanwhile, and leave the write uncertain.
"""

import types
from collections.abc import Coroutine, Generator
from typing import Any

from callgate.backends.base import Attempt


@types.coroutine
def paced(coroutine: Coroutine[Any, Any, Any], attempt: Attempt) -> Generator[Any, None, Any]:
    """Await the coroutine, as `await` does, but wait for room before each of its steps."""
    error: BaseException | None = None
    while True:
        try:
            while error is None and (room := attempt.make_room(0, 0)):
                yield from room
        except BaseException as raised:
            error = raised
        try:
            awaited = coroutine.send(None) if error is None else coroutine.throw(error)
        except StopIteration as stop:
            return stop.value
        try:
            error = None
            yield awaited
        except BaseException as raised:
            error = raised
