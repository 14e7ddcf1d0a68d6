"""What an attempt needs before it may start: a seat and budget, the breaker's leave, and room under every limit."""

import math
import time
from collections.abc import Sequence

from callgate.dispatch.lines import Lines, Waiter
from callgate.dispatch.seats import Seat, Seats
from callgate.model import Kind, Refused
from callgate.registry import Tool
from callgate.store import Store, StoreError
from callgate.store.breaker import BreakerPermit, Verdict
from callgate.store.limits import Limit, LimitExceeded, LimitPermit
from callgate.store.pipeline import Reply
from callgate.tasks import wait_for_event


def store_is_down() -> Refused:
    message = "The gateway's store cannot be reached, so this write was not run. Try again shortly, with the same key."
    return Refused(Kind.TRANSIENT, message)


class Admission:
    """Of one attempt: `apply`, `granted`, `confirmed`, then `begin` and `end`, or `withdraw` at any point."""

    def __init__(
        self,
        tool: Tool,
        limits: Sequence[Limit],
        seats: Seats,
        rank: int,
        store: Store,
        lines: Lines,
        needs_store: bool,
    ) -> None:
        self._tool = tool
        self._limits = limits
        self._seats = seats
        self._rank = rank
        self._store = store
        self._lines = lines
        self._needs_store = needs_store
        self._breaker = store.breaker(tool.name, tool.policy.breaker)
        self._seat: Seat | None = None
        self._hold: LimitPermit | None = None
        self._pass: BreakerPermit | None = None
        self._waiter: Waiter | None = Waiter(lines.ticket()) if limits else None
        self._wait_left_s = tool.policy.max_wait_ms / 1000
        self._is_interrupted = False

    @property
    def has_limits(self) -> bool:
        return bool(self._limits)

    def apply(self) -> bool:
        """Queue for a seat. Returns whether the way is clear, with nothing to wait for and nothing to refuse it."""
        self._seat, self._is_interrupted = self._seats.request(self._rank), False
        self._breaker.refresh()
        return self._seat.is_held and not (self._limits or self._breaker.is_open or self._breaker.paused_ms)

    async def granted(self) -> bool:
        """Wait for a seat and for room under the limits. False if that was `interrupt`ed. Raises `Refused`."""
        while not self._is_interrupted:
            await self._take_seat()
            if not (full := await self._take_room()):
                self._breaker.refresh()
                return True
            await self._wait_in_line(full)
        return False

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._waiter:
            self._waiter.called.set()

    async def confirmed(self) -> bool:
        """The last look, at fresh state. False if the call must apply again. Raises `Refused`."""
        await self._breaker.catch_up()
        if self._breaker.paused_ms or (self._hold and self._hold.has_lapsed):
            return False
        self._pass = BreakerPermit()
        if not await self._breaker.let_through(self._pass):
            raise self._circuit_open()
        return True

    def begin(self) -> LimitPermit | None:
        """The attempt starts. It takes over the hold, as it may outlast its timeout."""
        assert self._seat is not None
        self._seat.spend()
        hold, self._hold = self._hold, None
        if hold:
            hold.begin()
        return hold

    def end(self, verdict: Verdict, pause_ms: int) -> Reply | None:
        """The attempt is over. Returns the breaker's reply, if it had to be asked."""
        if pause_ms:
            self._breaker.pause(pause_ms)
        ticket, self._pass = self._pass, None
        reply = self._breaker.settle(ticket, verdict) if ticket else None
        self._leave_seat()
        return reply

    def withdraw(self) -> None:
        if self._seat or self._pass:
            self.end(Verdict.NONE, 0)
        if self._waiter:
            self._lines.leave(self._waiter)
        if self._hold:
            self._hold.release(used=False)
            self._hold = None

    async def _take_seat(self) -> None:
        seat = self._seat = self._seat or self._seats.request(self._rank)
        if not seat.is_held:
            if self._waiter:
                self._lines.leave(self._waiter)  # its batch is busy, which must not hold up other batches
            if self._seats.budget_left != 0 and self._breaker.is_open:
                await self._check_breaker()
            if not await seat.wait():
                raise Refused(Kind.BUDGET_EXCEEDED, "The batch's budget of attempts is used up; this call was not run.")
        if self._breaker.is_open or self._limits:
            await self._check_breaker()

    async def _check_breaker(self) -> None:
        self._breaker.refresh()
        await self._breaker.catch_up()
        if self._breaker.shut_ms:
            raise self._circuit_open()

    async def _take_room(self) -> LimitExceeded | None:
        waiter = self._waiter
        if waiter:
            waiter.called.clear()
        if paused_ms := self._breaker.paused_ms:
            return LimitExceeded(
                Limit(f"pause:{self._tool.name}", "the pause that its backend asked for", 0, paused_ms), paused_ms
            )
        if waiter is None:
            return None
        if self._limits:
            if full := self._lines.ahead_of(waiter, self._limits):
                return full
            self._hold = LimitPermit(self._store.limiter, self._limits)
            try:
                if full := await self._hold.take(needs_store=self._needs_store):
                    return full
            except StoreError:
                raise store_is_down() from None
        self._lines.leave(waiter, self._hold.room if self._hold else 0)
        return None

    async def _wait_in_line(self, full: LimitExceeded) -> None:
        if self._wait_left_s <= 0:
            message = f"No room under {full.limit.label} within {self._tool.policy.max_wait_ms} ms. Try again later."
            retry_ms = full.retry_ms if full.limit.window_ms else min(full.retry_ms, 1000)
            raise Refused(Kind.RATE_LIMITED, message, retry_after_ms=max(1, retry_ms))
        waiter = self._waiter = self._waiter or Waiter(self._lines.ticket())
        self._lines.join(waiter, full)
        self._leave_seat()
        began = time.monotonic()
        in_time = self._is_interrupted or await wait_for_event(waiter.called, self._wait_left_s)
        self._wait_left_s -= time.monotonic() - began if in_time else math.inf

    def _leave_seat(self) -> None:
        if self._seat:
            self._seat.leave()
            self._seat = None

    def _circuit_open(self) -> Refused:
        wait_ms = max(1, self._breaker.shut_ms)
        message = f"{self._tool.name} has been failing, so it was not called. Try again in {wait_ms / 1000:.1f} s."
        return Refused(Kind.CIRCUIT_OPEN, message, retry_after_ms=wait_ms)
