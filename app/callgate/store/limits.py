"""Slots, rates and resources over all workers. Each worker also counts its own share, to go on without Redis."""

import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from callgate.store.context import StoreContext
from callgate.store.leases import Lease
from callgate.store.pipeline import StoreError

_RATE_MARGIN_MS = 75
"""Attempts take uneven times to reach a backend, which must not see two windows' worth within one."""


@dataclass(frozen=True, slots=True)
class Limit:
    key: str
    label: str
    capacity: int
    window_ms: int = 0
    """For a rate, how long a place stays taken. 0 for a place that is given back."""


@dataclass(slots=True)
class LimitExceeded:
    limit: Limit
    retry_ms: int
    """When there will be room at the latest, if no holder renews."""


class Limiter:
    def __init__(self, context: StoreContext) -> None:
        self.context = context
        self._own: dict[str, OrderedDict[str, float]] = {}

    def slots(self, backend: str, name: str, label: str, capacity: int) -> Limit:
        return Limit(self.context.key("slots", backend, f":{name}:v1"), label, capacity)

    def rate(self, backend: str, name: str, label: str, count: int, window_ms: int) -> Limit:
        return Limit(self.context.key("rate", backend, f":{name}:v1"), label, count, window_ms + _RATE_MARGIN_MS)

    async def used(self, limit: Limit) -> int:
        return int(await self.context.pipeline.run("limits_used", [limit.key]))

    def full_here(self, limits: Sequence[Limit]) -> LimitExceeded | None:
        now = time.monotonic()
        for limit in limits:
            places = self._own.get(limit.key)
            while places and next(iter(places.values())) <= now:
                places.popitem(last=False)
            if places and len(places) >= limit.capacity:
                wait_ms = (next(iter(places.values())) - now) * 1000
                return LimitExceeded(limit, math.ceil(wait_ms) if limit.window_ms else self.context.leases.length_ms)
        return None

    def holds(self, limit: Limit, token: str) -> bool:
        return token in self._own.get(limit.key, ())

    def count_in(self, limits: Sequence[Limit], token: str) -> None:
        for limit in limits:
            until = time.monotonic() + limit.window_ms / 1000 if limit.window_ms else math.inf
            self._own.setdefault(limit.key, OrderedDict())[token] = until

    def count_out(self, limits: Sequence[Limit], token: str) -> None:
        for limit in limits:
            if (places := self._own.get(limit.key)) and places.pop(token, None):
                if not places:
                    del self._own[limit.key]
                self.context.signals.notify(limit.key)


class LimitPermit:
    """One attempt's places under its limits, taken all at once or not at all."""

    def __init__(self, limiter: Limiter, limits: Sequence[Limit]) -> None:
        self.room = 0
        """How many more would have fitted when this was taken."""
        self._limiter = limiter
        self._context = limiter.context
        self._limits = limits
        self._slots = [limit for limit in limits if not limit.window_ms]
        self._token = self._context.leases.token()
        self._lease: Lease | None = None
        self._is_in_redis = False
        self._is_granted = False
        self._asked_at = time.monotonic()

    @property
    def has_lapsed(self) -> bool:
        """Whether Redis may have given the places to another."""
        if not (self._is_granted and self._lease):
            return False
        age_ms = self._age_ms
        return not self._lease.is_unbroken or any(0 < it.window_ms - _RATE_MARGIN_MS < age_ms for it in self._limits)

    async def take(self, *, needs_store: bool) -> LimitExceeded | None:
        """Unless it returns what is full, `release` is due. Raises StoreError only if it `needs_store`."""
        if full := self._limiter.full_here(self._limits):
            return full
        lease_ms = self._context.leases.length_ms
        terms = (term for limit in self._limits for term in (limit.capacity, limit.window_ms or lease_ms))
        self._lease, self._is_in_redis = Lease(self._context.leases, self._renew), True
        try:
            blocked, amount = await self._context.pipeline.run("limits_take", _keys(self._limits), self._token, *terms)
            self._is_granted = not blocked
        except StoreError as error:
            self._is_in_redis = error.sent
            if needs_store:
                raise
            blocked, amount, full = 0, 1, self._limiter.full_here(self._limits)
        if blocked:
            self._is_in_redis, full = False, LimitExceeded(self._limits[blocked - 1], amount)
        if full:
            self.release(used=False)
            return full
        self._limiter.count_in(self._limits, self._token)
        self.room = amount
        return None

    def begin(self) -> None:
        """The attempt starts. If it was held up on the way, its places under a rate count from now."""
        if self._is_granted and self._age_ms > _RATE_MARGIN_MS / 2:
            for rate in (limit for limit in self._limits if limit.window_ms):
                self._context.pipeline.run("limits_renew", [rate.key], self._token, rate.window_ms)

    def release(self, *, used: bool) -> None:
        """A place under a rate is given back only if no attempt `used` it."""
        if self._lease:
            self._lease.drop()
            self._lease = None
            limits = self._slots if used else self._limits
            self._give_back(limits)
            self._limiter.count_out(limits, self._token)

    @property
    def _age_ms(self) -> float:
        return (time.monotonic() - self._asked_at) * 1000

    def _give_back(self, limits: Sequence[Limit]) -> None:
        if limits and self._is_in_redis:
            arguments = self._token, *(limit.capacity for limit in limits)
            self._context.events.write(lambda: self._context.pipeline.run("limits_release", _keys(limits), *arguments))

    def _renew(self) -> None:
        # Until `take` is answered there may be nothing to renew, and a renewal would force its way in.
        if self._lease and self._slots and self._limiter.holds(self._slots[0], self._token):
            reply = self._context.pipeline.run(
                "limits_renew", _keys(self._slots), self._token, self._context.leases.length_ms
            )
            self._is_in_redis = True
            self._lease.extend_on(reply)
            reply.add_done_callback(self._undo_if_released)

    def _undo_if_released(self, _: object) -> None:
        if not self._lease:  # the release may have overtaken the renewal
            self._give_back(self._slots)


def _keys(limits: Sequence[Limit]) -> list[str]:
    return [limit.key for limit in limits]
