"""A batch's own bounds: how many attempts run at once, and how many it may make in all."""

import asyncio
import heapq
import itertools
import math


class Seat:
    """One place among the running attempts, with one unit of budget set aside for it."""

    __slots__ = ("_seats", "decided", "is_held", "is_spent")

    def __init__(self, seats: "Seats") -> None:
        self._seats = seats
        self.decided: asyncio.Future[None] | None = None
        """Set while the request is queued."""
        self.is_held = False
        self.is_spent = False

    async def wait(self) -> bool:
        """False if the budget is used up."""
        if self.decided:
            await self.decided
        return self.is_held

    def spend(self) -> None:
        self.is_spent = True
        self._seats.settle(self)

    def leave(self) -> None:
        """Also withdraws a request that is still queued. A unit that was not spent goes back."""
        if self.decided:
            self.decided.cancel()
        if self.is_held:
            self.is_held = False
            self._seats.settle(self)


class Seats:
    def __init__(self, concurrency: int, budget: int | None) -> None:
        self._free = concurrency
        self._units = math.inf if budget is None else budget
        self._set_aside = 0
        self._queue: list[tuple[int, int, Seat]] = []
        self._serial = itertools.count()

    @property
    def budget_left(self) -> int | None:
        return None if self._units == math.inf else int(self._units) + self._set_aside

    def request(self, rank: int) -> Seat:
        """Requests are served by rank. One is refused only when no unit that is set aside can come back."""
        seat = Seat(self)
        if self._queue or not self._decide(seat):
            seat.decided = asyncio.get_running_loop().create_future()
            heapq.heappush(self._queue, (rank, next(self._serial), seat))
            self._serve()
        return seat

    def settle(self, seat: Seat) -> None:
        if seat.is_held or not seat.is_spent:
            self._set_aside -= 1
            self._units += not seat.is_spent
        self._free += not seat.is_held
        self._serve()

    def _serve(self) -> None:
        while self._queue:
            seat = self._queue[0][2]
            assert seat.decided is not None
            if not seat.decided.cancelled():
                if not self._decide(seat):
                    return
                seat.decided.set_result(None)
            heapq.heappop(self._queue)

    def _decide(self, seat: Seat) -> bool:
        if self._free and self._units:
            self._free -= 1
            self._units -= 1
            self._set_aside += 1
            seat.is_held = True
        return seat.is_held or not (self._units or self._set_aside)
