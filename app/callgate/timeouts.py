"""A timeout for the waits that every call makes. Timers are costly, so only a wait that lasts gets one."""

import asyncio
from types import TracebackType

_YOUNG_S = 0.05

_young: dict[asyncio.AbstractEventLoop, set["Timeout"]] = {}


class Timeout:
    """As `asyncio.timeout`, but entered with a plain `with`."""

    __slots__ = ("_cancellations", "_has_expired", "_peers", "_seconds", "_task", "_timer", "_when")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._has_expired = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        loop = task.get_loop()
        self._task, self._cancellations, self._when = task, task.cancelling(), loop.time() + self._seconds
        if loop not in _young:
            _young[loop] = set()
            loop.call_later(_YOUNG_S, _come_of_age, loop)
        self._peers = _young[loop]
        if self._seconds > _YOUNG_S:
            self._peers.add(self)
        else:
            self.set_timer()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._peers.discard(self)
        if self._timer:
            self._timer.cancel()
        if self._has_expired and self._task.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def set_timer(self) -> None:
        self._timer = self._task.get_loop().call_at(self._when, self._expire)

    def _expire(self) -> None:
        self._has_expired = True
        self._task.cancel()


def _come_of_age(loop: asyncio.AbstractEventLoop) -> None:
    timeouts = _young.pop(loop)
    while timeouts:
        timeouts.pop().set_timer()
