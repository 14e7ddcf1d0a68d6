"""`max_buffered_bytes`: one budget for all that a worker holds for its callers. No I/O.

Theory of operation
===================

Each request has an `Account`. Whatever takes memory for the request adds it there: its body, parsed arguments, results
and the response. Whatever is left in the account is given back when both the request and its batch have ended.

Counting never fails and never waits, since bytes that have arrived cannot be sent back. The bound comes from asking
*before* the next bytes are let in: before more of a body is read, before an attempt starts, before a large answer is
read from a backend or from Redis. There is room while the budget is not used up. If there is none, a request that has
run nothing yet is refused, and any other waits. The oldest request is the first to go on.

Waiting alone would deadlock, as the memory is held by requests that need more of it to finish. So one request at a
time, the oldest that waits, has the *overdraft*: it goes on although there is no room, until it has finished or there
is room again. A worker thus holds at most the budget and one request, which the other limits bound.

Waiting does not help against a caller that stops reading or uploading. Each wait for a caller is a `CallerWait`. If
memory is short and such waits last too long, they are cut off, those that lose the least by it first.

A client that has used up its share finds no room. To other clients it counts with no more than that share, so not even
its overdraft takes the part that is kept for them.
"""

import asyncio
import contextlib
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from enum import Enum
from types import TracebackType
from typing import NamedTuple

LARGE_BYTES = 32 * 1024
"""A result up to this size is let in without asking. `max_open_calls` bounds how many can come at once."""

_TICK_S = 0.25
"""Patience is counted in ticks of a timer, so that a worker which was itself held up does not blame its callers."""
_STUCK_TICKS = 8
_FORECAST_S = 10
_FORECAST_PART = 0.75
"""Results that are only expected may take this part of the budget. The rest is for those that are arriving."""
_MINOR_PART = 1 / 8

_OBJECT_BYTES = ((b"{", 160), (b"[", 80), (b",", 32), (b":", 32), (b'"', 24), (b"\\u00", 40))


def parsed_size(text: bytes) -> int:
    """About how much memory JSON takes once it is parsed and prepared for sending. `{}` takes 70 bytes, not two."""
    if len(text) < 1024:
        return 8 * len(text)
    return 2 * len(text) + sum(size * text.count(mark) for mark, size in _OBJECT_BYTES)


class Patience(Enum):
    """For how many seconds a caller may make no progress while memory is short."""

    CAN_RESUME = 3
    CAN_RESEND = 5
    CANNOT_RESUME = 30
    WOULD_LOSE_A_WRITE = math.inf


class CutOff(Exception):
    """The caller made no progress while others needed the memory that it holds."""


class _Waiter(NamedTuple):
    try_now: Callable[[], bool]
    done: asyncio.Future[None]
    force: Callable[[], None] | None


class MemoryBudget:
    """Counts what one worker holds, and decides who may add to it."""

    def __init__(self, limit: int = sys.maxsize, share: int = sys.maxsize) -> None:
        """`share` is how much of `limit` one client may use."""
        self.limit = limit
        self.share = share
        self.used = 0
        self.cut_offs = 0
        self._backlog = 0
        self.by_client = Counter[str]()
        self.overdraft: Account | None = None
        self.caller_waits: set[CallerWait] = set()
        self.blind_reads = asyncio.Semaphore(8)
        self.serials = itertools.count()
        self._waiters: dict[Account, list[_Waiter]] = {}
        self._short_of_room: set[str] = set()  # the clients that found no room since the last tick
        self._forecasts: dict[str, tuple[int, float]] = {}
        self._is_wake_scheduled = self._is_ticking = False
        self._overdraft_held = self._stuck_ticks = 0

    def add(self, client: str, size: int) -> None:
        self.used += size
        self.by_client[client] += size
        if size < 0 and self._waiters:
            self._schedule_wake()
        elif self.used >= self.share and not self._is_ticking:
            self._start_ticking()

    async def count_backlog_forever(self, backlog: Callable[[], int]) -> None:
        """Outcomes that wait for Redis outlive their requests. They are never dropped, and leave less room."""
        while True:
            if change := backlog() - self._backlog:
                self._backlog += change
                self.used += change
                self._schedule_wake()
            await asyncio.sleep(_TICK_S)

    def has_room(self, client: str, part: float = 1, *, besides: int = 0) -> bool:
        """Whether this part of the budget, and of the client's share, is not used up, even with `besides` more."""
        if self.used + besides < self.share * part:
            return True
        used = self._backlog + sum(min(size, self.share) for size in self.by_client.values())
        return used + besides < self.limit * part and self.by_client[client] + besides < self.share * part

    def note_shortage(self, client: str) -> None:
        self._short_of_room.add(client)
        if not self._is_ticking:
            self._start_ticking()

    def may_add(self, account: "Account", part: float = 1) -> bool:
        """Whether the account may let more in now, because there is room or because it has the overdraft."""
        if self.has_room(account.client, part):
            return True
        self.note_shortage(account.client)
        if self.overdraft is None and not self._waiters:
            self.overdraft = account
        return self.overdraft is account and account.reserved <= self.limit * _MINOR_PART

    def wait(
        self, account: "Account", try_now: Callable[[], bool], force: Callable[[], None] | None = None
    ) -> asyncio.Future[None]:
        """Done once `try_now` succeeds, which is called whenever memory has been freed.

        A waiter that holds what others may need, such as a key, gives `force`, which takes its room regardless.
        """
        waiter = _Waiter(try_now, asyncio.get_running_loop().create_future(), force)
        self._waiters.setdefault(account, []).append(waiter)
        self._schedule_wake()
        return waiter.done

    def end_overdraft(self) -> None:
        self.overdraft = None
        self._schedule_wake()

    def forecast(self, tool: str) -> int:
        """How large the tool's next result is likely to be, going by its latest ones. 0 for small or unknown."""
        size, until = self._forecasts.get(tool, (0, 0))
        return size if size and time.monotonic() < until else 0

    def note_result(self, tool: str, size: int) -> None:
        if size > LARGE_BYTES or tool in self._forecasts:
            if (size := max(size, self.forecast(tool) // 2)) > LARGE_BYTES:
                self._forecasts[tool] = size, time.monotonic() + _FORECAST_S
            else:
                del self._forecasts[tool]

    def _schedule_wake(self) -> None:
        # Not at once: a reservation is given back just before the result that it was for is counted.
        if not self._is_wake_scheduled:
            self._is_wake_scheduled = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        self._is_wake_scheduled = False
        if self.overdraft and self.has_room(self.overdraft.client, _FORECAST_PART):
            self.overdraft = None
        for account in self._oldest_first():
            if self.overdraft in (None, account) or self.has_room(account.client):
                self._wake_waiters_of(account)

    def _wake_waiters_of(self, account: "Account") -> None:
        waiters = self._waiters[account]
        for waiter in waiters:
            if waiter.done.done():
                continue
            if self.overdraft is None and not self.has_room(account.client, _FORECAST_PART):
                self.overdraft = account
            if waiter.try_now():
                waiter.done.set_result(None)
        waiters[:] = (waiter for waiter in waiters if not waiter.done.done())
        if not waiters:
            del self._waiters[account]

    def _oldest_first(self) -> list["Account"]:
        return sorted(self._waiters, key=lambda account: account.serial)

    def _start_ticking(self) -> None:
        self._is_ticking = True
        asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        """Runs from the first shortage until the budget is half empty again."""
        for account, waiters in list(self._waiters.items()):
            if all(waiter.done.done() for waiter in waiters):  # they were cancelled
                del self._waiters[account]
        short, self._short_of_room = self._short_of_room | {it.client for it in self._waiters}, set()
        short |= {client for client, size in self.by_client.items() if size and not self.has_room(client)}
        self._cut_off_laggards(short)
        self._break_deadlock()
        self._is_ticking = False
        if short or self.used > self.share / 2:
            self._start_ticking()

    def _cut_off_laggards(self, short: set[str]) -> None:
        """Only while they hold enough to matter: a model that thinks before its next token is in nobody's way."""
        for wait in self.caller_waits:
            wait.lag_s += _TICK_S
        all_are_short = any(self.by_client[client] < self.share * _FORECAST_PART for client in short)
        overdue = [it for it in self.caller_waits if it.is_overdue and (all_are_short or it.account.client in short)]
        held = sum(wait.account.held for wait in overdue)
        for wait in sorted(overdue, key=lambda it: (it.patience.value, -it.account.held)):
            if held > self.share * _MINOR_PART:
                held -= wait.account.held
                self.cut_offs += 1
                wait.cut_off()
            elif wait.account is self.overdraft:
                self.end_overdraft()

    def _break_deadlock(self) -> None:
        """The request with the overdraft may be waiting for a key or a limit that a paused attempt holds.

        So for as long as that request stands still through no fault of its caller, those attempts go on, one by one.
        """
        account = self.overdraft
        is_stuck = account and account.held == self._overdraft_held
        is_stuck = is_stuck and not any(wait.account is account for wait in self.caller_waits)
        self._overdraft_held = account.held if account else 0
        self._stuck_ticks = self._stuck_ticks + 1 if is_stuck else 0
        if self._stuck_ticks >= _STUCK_TICKS:
            self._stuck_ticks = 0
            for waiter in (waiter for it in self._oldest_first() for waiter in self._waiters[it]):
                if waiter.force and not waiter.done.done():
                    waiter.force()
                    waiter.done.set_result(None)
                    return


class Account:
    """What a worker holds for one request."""

    __slots__ = (
        *("_users", "budget", "client", "copies", "has_batch", "held", "on_request_end", "reader_patience"),
        *("reserved", "serial"),
    )

    def __init__(self, budget: MemoryBudget | None = None, client: str = "") -> None:
        """Without a budget, it has no limit."""
        self.budget = budget = budget or MemoryBudget()
        self.client = client
        self.serial = next(budget.serials)
        self.held = 0
        """All of it, including what is `reserved`."""
        self.reserved = 0
        self.copies = 2
        """How many times over a result will be held, such as in its outcome and in its event."""
        self.has_batch = False
        """Whether calls may have run, so that it is too late to refuse the request."""
        self.reader_patience = Patience.CAN_RESEND
        self.on_request_end: Callable[[], None] | None = None
        self._users = 1

    def add(self, size: int) -> None:
        """Count memory that is in use. With a negative size, it has been freed."""
        if self._users:
            self.held += size
            self.budget.add(self.client, size)

    def may_add(self) -> bool:
        return self.budget.may_add(self)

    async def wait_for_room(self) -> None:
        while not self.may_add():
            await self.budget.wait(self, self.may_add)

    @contextlib.asynccontextmanager
    async def turn_to_read(self) -> AsyncIterator[None]:
        """For a read from Redis whose size is not known beforehand. Few run at once, and each only if there is room."""
        while True:
            await self.wait_for_room()
            async with self.budget.blind_reads:
                if self.may_add():
                    yield
                    return

    def begin_batch(self) -> None:
        self.has_batch = True
        self._users += 1

    def end_batch(self) -> None:
        self._leave()

    def end_request(self) -> None:
        on_end, self.on_request_end = self.on_request_end, None
        if on_end:
            on_end()
        self._leave()

    def reserve(self, size: int) -> None:
        """Like `add`, but it also counts after the end: a write may outlive its batch, and still get an answer."""
        self.held += size
        self.reserved += size
        self.budget.add(self.client, size)
        if not (self._users or self.reserved) and self.budget.overdraft is self:
            self.budget.end_overdraft()

    def _leave(self) -> None:
        if self._users == 1:
            self.add(self.reserved - self.held)
            if self.budget.overdraft is self:
                self.budget.end_overdraft()
        self._users -= 1


class Reservation:
    """Room for one result that is on its way, from a backend or from Redis."""

    __slots__ = ("_size", "account")

    def __init__(self, account: Account) -> None:
        self.account = account
        self._size = 0

    def try_for_forecast(self, tool: str) -> bool:
        """Before an attempt starts. A tool with small results reserves nothing, so any number can run together."""
        size = self.account.budget.forecast(tool)
        return self.try_for(size, _FORECAST_PART if size else 1)

    def try_for(self, size: int, part: float = 1) -> bool:
        """Reserve room for a result of this size, in place of what was reserved before."""
        if self._size and size * self.account.copies <= self._size:
            return True
        self.release()
        if not self.account.budget.may_add(self.account, part):
            return False
        self.set_to(size)
        return True

    async def wait_for(self, size: int) -> None:
        if not self.try_for(size):
            await self.account.budget.wait(self.account, lambda: self.try_for(size))

    def set_to(self, size: int) -> None:
        """Without asking for room."""
        if change := size * self.account.copies - self._size:
            self._size += change
            self.account.reserve(change)

    def release(self) -> None:
        self.set_to(0)


class CallerWait:
    """Enter it around each wait for a caller to send or to read. It raises `CutOff` there if the budget so decides."""

    __slots__ = ("_is_cut_off", "_task", "account", "lag_s", "patience")

    def __init__(self, account: Account, patience: Patience) -> None:
        self.account = account
        self.patience = patience
        self.lag_s = 0.0
        """It adds up over all waits. Set it to 0 when the caller has made real progress."""
        self._is_cut_off = False

    @property
    def is_overdue(self) -> bool:
        return bool(self.lag_s >= self.patience.value)

    def cut_off(self) -> None:
        self._is_cut_off = True
        self._task.cancel()

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task: asyncio.Task[object] = task
        self.account.budget.caller_waits.add(self)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.account.budget.caller_waits.discard(self)
        if self._is_cut_off and not self._task.uncancel():
            raise CutOff from None
