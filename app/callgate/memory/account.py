"""What one request holds of the budget, and the room that is set aside for its results."""

import contextlib
from collections.abc import AsyncIterator, Callable

from callgate.memory.budget import FORECAST_PART, MemoryBudget
from callgate.memory.callers import Patience


class Account:
    """What a worker holds for one request."""

    __slots__ = (
        *("_users", "budget", "caller_waits", "client", "copies", "has_batch", "held", "on_request_end"),
        *("reader_patience", "reserved", "serial"),
    )

    def __init__(self, budget: MemoryBudget | None = None, client: str = "") -> None:
        """Without a budget, it has no limit."""
        self.budget = budget = budget or MemoryBudget()
        self.caller_waits = budget.caller_waits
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
        size = self.account.budget.forecasts.of(tool)
        return self.try_for(size, FORECAST_PART if size else 1)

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
        if self._size:
            self.set_to(0)
