"""A batch's own bounds: how many of its attempts run at once, and how many it may make in all."""

import asyncio
import heapq
import itertools
import math
from collections.abc import Callable


class AttemptBudget:
    """Each slot reserves one unit. It is spent when the attempt starts, and else comes back."""

    __slots__ = ("available", "reserved")

    def __init__(self, units: int | None) -> None:
        self.available = math.inf if units is None else units
        self.reserved = 0

    @property
    def left(self) -> int | None:
        """None if there is no budget."""
        return None if self.available == math.inf else int(self.available) + self.reserved


class Slot:
    """A request for a place among the batch's running attempts, and then that place."""

    __slots__ = ("_is_spent", "_semaphore", "decided", "is_held")

    def __init__(self, semaphore: "BatchSemaphore") -> None:
        self.is_held = False
        self.decided: asyncio.Future[None] | None = None
        """Set if the request had to be queued."""
        self._semaphore = semaphore
        self._is_spent = False

    @property
    def is_pending(self) -> bool:
        return self.decided is not None and not self.decided.done()

    async def wait(self) -> bool:
        """False if the budget is used up."""
        if self.decided:
            await self.decided
        return self.is_held

    def on_decided(self, callback: Callable[["Slot"], None]) -> None:
        assert self.decided is not None
        self.decided.add_done_callback(lambda _: callback(self))

    def spend(self) -> None:
        self._is_spent = True
        self._semaphore.budget.reserved -= 1
        if not self._semaphore.budget.available:  # those that hoped for this unit to come back are now refused
            self._semaphore.serve()

    def release(self) -> None:
        """Also withdraws a request that is still queued."""
        if self.decided:
            self.decided.cancel()
        if self.is_held:
            self.is_held, semaphore = False, self._semaphore
            semaphore.free += 1
            if not self._is_spent:
                semaphore.budget.reserved -= 1
                semaphore.budget.available += 1
            semaphore.serve()


class BatchSemaphore:
    """Hands out slots by rank. A request is refused only when no reserved unit of budget can come back."""

    def __init__(self, concurrency: int, budget: AttemptBudget) -> None:
        self.free = concurrency
        self.budget = budget
        self._queue: list[tuple[int, int, Slot]] = []
        self._serial = itertools.count()

    def request(self, rank: int) -> Slot:
        slot = Slot(self)
        if self._queue or not self._decide(slot):
            slot.decided = asyncio.get_running_loop().create_future()
            heapq.heappush(self._queue, (rank, next(self._serial), slot))
            self.serve()
        return slot

    def serve(self) -> None:
        while self._queue:
            slot = self._queue[0][2]
            assert slot.decided is not None
            if not slot.decided.cancelled():
                if not self._decide(slot):
                    return
                slot.decided.set_result(None)
            heapq.heappop(self._queue)

    def _decide(self, slot: Slot) -> bool:
        """Whether the request is now granted or refused."""
        budget = self.budget
        if self.free and budget.available:
            self.free -= 1
            budget.available -= 1
            budget.reserved += 1
            slot.is_held = True
        return slot.is_held or not (budget.available or budget.reserved)
