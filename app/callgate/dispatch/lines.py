"""Where a worker's calls wait for a limit: one line for each, in order of arrival. Only the front asks Redis."""

import asyncio
import bisect
import itertools
from collections.abc import Sequence

from callgate.store.limits import Limit, LimitExceeded
from callgate.store.signals import Signals


class Waiter:
    __slots__ = ("called", "line", "ticket")

    def __init__(self, ticket: int) -> None:
        self.ticket = ticket
        self.called = asyncio.Event()
        self.line: _Line | None = None


class _Line:
    def __init__(self, full: LimitExceeded) -> None:
        self.full = full
        self.waiters: list[Waiter] = []
        self.timer: asyncio.TimerHandle | None = None

    def call(self, count: int = 1) -> None:
        for waiter in self.waiters[:count]:
            waiter.called.set()

    def call_in(self, ms: int | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = None if ms is None else asyncio.get_running_loop().call_later((ms + 1) / 1000, self.call)


class Lines:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._lines: dict[str, _Line] = {}
        self._tickets = itertools.count()

    def ticket(self) -> int:
        return next(self._tickets)

    def ahead_of(self, waiter: Waiter, limits: Sequence[Limit]) -> LimitExceeded | None:
        """A limit for which an earlier call is waiting. Not the one from whose line this one was just called."""
        for limit in limits:
            line = self._lines.get(limit.key)
            if line and line is not waiter.line and line.waiters[0].ticket < waiter.ticket:
                return line.full
        return None

    def join(self, waiter: Waiter, full: LimitExceeded) -> None:
        key = full.limit.key
        if not (line := self._lines.get(key)):
            line = self._lines[key] = _Line(full)
            self._signals.listen(key, line.call)
            line.call_in(0)  # a place may have come free before anyone here was listening
        elif full is not line.full:
            line.full = full
            line.call_in(full.retry_ms)
        if waiter.line is not line:
            self.leave(waiter)
            waiter.line = line
            bisect.insort(line.waiters, waiter, key=_ticket)

    def leave(self, waiter: Waiter, room: int = 0) -> None:
        """The next is called even if there is no `room`, to learn when there will be."""
        if not (line := waiter.line):
            return
        waiter.line = None
        place = bisect.bisect_left(line.waiters, waiter.ticket, key=_ticket)
        del line.waiters[place]
        if not line.waiters:
            line.call_in(None)
            self._signals.forget(line.full.limit.key, line.call)
            del self._lines[line.full.limit.key]
        elif place == 0 or room:
            line.call(max(1, room))


def _ticket(waiter: Waiter) -> int:
    return waiter.ticket
