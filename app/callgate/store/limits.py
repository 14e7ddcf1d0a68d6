"""Limits over all workers: slots (`max_concurrency`, a `resource`) and rates.

Redis decides who gets a place (`lua/limits.lua`). Each worker also counts the places that it holds itself. That spares
a round trip when the worker alone fills a limit, and lets it apply the whole limit by itself while Redis is down.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from callgate.store.context import StoreContext
from callgate.store.leases import Lease
from callgate.store.pipeline import StoreError, ignore

_RATE_MARGIN_MS = 75
"""Attempts take uneven times to reach a backend, which must not see two windows' worth within one."""
_PURGE_S = 5


class Limit(NamedTuple):
    key: str
    label: str
    """Completes "No room under …" in a message."""
    capacity: int
    window_ms: int = 0
    """For a rate, how long a place stays taken. 0 for a slot, which is given back."""

    @property
    def waiters_key(self) -> str:
        """Where Redis lists the workers that wait for it."""
        return f"{self.key}:waiting"


@dataclass(frozen=True, slots=True)
class LimitExceeded:
    limit: Limit
    retry_ms: int
    """When there will be room at the latest, if no holder renews."""


class Limiter:
    """Names limits, hands out permits, and keeps this worker's own count."""

    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._own = _OwnPlaces(context)

    def slots(self, backend: str, name: str, label: str, capacity: int) -> Limit:
        return Limit(self._context.key("slots", backend, f":{name}:v1"), label, capacity)

    def rate(self, backend: str, name: str, label: str, count: int, window_ms: int) -> Limit:
        return Limit(self._context.key("rate", backend, f":{name}:v1"), label, count, window_ms + _RATE_MARGIN_MS)

    def permit(self, limits: Sequence[Limit]) -> "LimitPermit":
        """A permit that has yet to be acquired. All of `limits` must be of one backend."""
        return LimitPermit(self._context, self._own, limits)

    def stop_waiting(self, limit: Limit) -> None:
        """Give up this worker's turn at a limit, so that others need not wait for it to come."""
        keys = limit.key, limit.waiters_key
        self._context.pipeline.run("limits_leave", keys, self._context.leases.worker, parse=ignore)

    async def used(self, limit: Limit) -> int:
        return await self._context.pipeline.run("limits_used", [limit.key], parse=int)

    async def purge_forever(self) -> None:
        """Forget the rates that have not been used for a window, such as those of tenants that have left."""
        while True:
            await asyncio.sleep(_PURGE_S)
            self._own.purge()


class _OwnPlaces:
    """For each limit, the tokens of this worker's places and when each ends, earliest first."""

    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._places: dict[str, OrderedDict[str, float]] = {}

    def exceeded(self, limits: Sequence[Limit]) -> LimitExceeded | None:
        now = time.monotonic()
        for limit in limits:
            places = self._places.get(limit.key)
            while places and next(iter(places.values())) <= now:
                places.popitem(last=False)
            if places and len(places) >= limit.capacity:
                wait_ms = (next(iter(places.values())) - now) * 1000
                return LimitExceeded(limit, math.ceil(wait_ms) if limit.window_ms else self._context.leases.length_ms)
        return None

    def add(self, limits: Sequence[Limit], token: str) -> None:
        """For a rate, the window starts now, also if the token has a place already."""
        for limit in limits:
            places = self._places.get(limit.key) or self._places.setdefault(limit.key, OrderedDict())
            places[token] = time.monotonic() + limit.window_ms / 1000 if limit.window_ms else math.inf
            places.move_to_end(token)

    def remove(self, limits: Sequence[Limit], token: str) -> None:
        for limit in limits:
            if (places := self._places.get(limit.key)) and places.pop(token, None):
                if not places:
                    del self._places[limit.key]
                self._context.signals.notify(limit.key)

    def purge(self) -> None:
        now = time.monotonic()
        self._places = {key: it for key, it in self._places.items() if next(reversed(it.values()), 0) > now}


class LimitPermit:
    """One attempt's places under its limits, taken all at once or not at all."""

    def __init__(self, context: StoreContext, own: _OwnPlaces, limits: Sequence[Limit]) -> None:
        self.room = 0
        """How many more would have fitted when this was acquired."""
        self._context = context
        self._own = own
        self._limits = limits
        self._slots = [limit for limit in limits if not limit.window_ms]
        self._rates = [limit for limit in limits if limit.window_ms]
        self._token = context.leases.token()
        self._lease: Lease | None = None
        self._is_held = False
        self._may_be_in_redis = False
        self._is_from_redis = False  # and not from this worker's own count, in an outage
        self._windows_began = time.monotonic()
        self._window_timer: asyncio.TimerHandle | None = None

    @property
    def has_lapsed(self) -> bool:
        """Whether Redis may have given the places to another attempt."""
        if not (self._is_from_redis and self._lease):
            return False
        age_ms = self._window_age_ms
        return not self._lease.is_unbroken or any(age_ms > it.window_ms - _RATE_MARGIN_MS for it in self._rates)

    async def acquire(self, *, needs_store: bool) -> LimitExceeded | None:
        """Unless it returns what is exceeded, `release` is due. Raises `StoreError` only if it `needs_store`."""
        exceeded = self._own.exceeded(self._limits) or await self._ask_redis(needs_store)
        if exceeded:
            self.release(was_used=False)
        else:
            self._is_held = True
            self._own.add(self._limits, self._token)
        return exceeded

    def hold_until_sent(self) -> None:
        """For an attempt that has to connect or to wait for a thread: its rates' windows must not run out meanwhile."""
        if self._rates and not self.has_lapsed:
            self._restart_windows()
            pause_s = min(rate.window_ms for rate in self._rates) / 3000
            self._window_timer = asyncio.get_running_loop().call_later(pause_s, self.hold_until_sent)

    def mark_sent(self) -> None:
        """A rate counts an attempt from when it is sent, which may be well after the place was taken."""
        if self._window_timer:
            self._window_timer.cancel()
        self._restart_windows()

    def release(self, *, was_used: bool) -> None:
        """A place under a rate is given back only if the attempt was not sent."""
        if self._window_timer:
            self._window_timer.cancel()
        if self._lease:
            self._lease.drop()
            self._lease, self._is_held = None, False
            limits = self._slots if was_used else self._limits
            self._release_in_redis(limits)
            self._own.remove(limits, self._token)

    async def _ask_redis(self, needs_store: bool) -> LimitExceeded | None:
        leases = self._context.leases
        terms = (term for limit in self._limits for term in (limit.capacity, limit.window_ms or leases.length_ms))
        self._lease, self._may_be_in_redis = Lease(leases, self._renew), True
        try:
            exceeded = await self._context.pipeline.run(
                "limits_take", _keys(self._limits), self._token, leases.worker, *terms, parse=self._parse_answer
            )
        except StoreError as error:
            self._may_be_in_redis = error.sent
            if needs_store:
                raise
            exceeded, self.room = None, 1
        else:
            self._may_be_in_redis = self._is_from_redis = not exceeded
        # Redis does not know of the places that were taken while it was down, so this worker's count has the last word.
        return exceeded or self._own.exceeded(self._limits)

    def _parse_answer(self, reply: list[int]) -> LimitExceeded | None:
        full_limit, amount = reply
        if full_limit:
            return LimitExceeded(self._limits[full_limit - 1], retry_ms=amount)
        self.room = amount
        return None

    @property
    def _window_age_ms(self) -> float:
        return (time.monotonic() - self._windows_began) * 1000

    def _restart_windows(self) -> None:
        if self._rates and self._window_age_ms > _RATE_MARGIN_MS / 2:
            self._windows_began = time.monotonic()
            self._own.add(self._rates, self._token)
            for rate in self._rates if self._is_from_redis else ():
                self._context.pipeline.run("limits_renew", [rate.key], self._token, rate.window_ms, parse=ignore)

    def _release_in_redis(self, limits: Sequence[Limit]) -> None:
        if limits and self._may_be_in_redis:
            capacities = (limit.capacity for limit in limits)
            self._context.events.run("limits_release", _keys(limits), self._token, *capacities)

    def _renew(self) -> None:
        # A renewal also adds a place that Redis does not have, so none may be sent before the permit is granted.
        if self._lease and self._slots and self._is_held:
            keys, lease_ms = [slot.key for slot in self._slots], self._context.leases.length_ms
            renewed = self._context.pipeline.run("limits_renew", keys, self._token, lease_ms, parse=bool)
            self._may_be_in_redis = True
            self._lease.extend_on(renewed)
            renewed.add_done_callback(self._undo_if_released)

    def _undo_if_released(self, _: object) -> None:
        if not self._lease:  # the release may have overtaken the renewal
            self._release_in_redis(self._slots)


def _keys(limits: Sequence[Limit]) -> list[str]:
    return [key for limit in limits for key in (limit.key, limit.waiters_key)]
