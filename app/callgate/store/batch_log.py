"""The stored side of a batch, as its own worker writes it."""

import time
from collections.abc import Callable, Iterable
from typing import Literal

from callgate import jsonio
from callgate.model import Call, Caller, Event
from callgate.store.context import StoreContext
from callgate.store.leases import Lease
from callgate.store.pipeline import StoreError
from callgate.store.records import pack_event
from callgate.tasks import spawn

_APPEND_EVENTS = 500
_APPEND_BYTES = 1024 * 1024

Stop = Literal["cancelled", "sealed"]


class BatchLog:
    """Keeps its events until the batch has ended and all are stored, to make up for what Redis missed or lost."""

    def __init__(self, context: StoreContext, batch_id: str, caller: Caller, on_stop: Callable[[Stop], None]) -> None:
        self.stored = 0
        """How many events Redis has."""
        self.has_new_calls = False
        """Whether calls were announced since the last try to save."""
        self._context = context
        self._keys = [context.key("batch", batch_id)]
        self._caller = caller
        self._on_stop: Callable[[Stop], None] | None = on_stop
        self._events: list[Event] = []
        self._calls = bytearray()
        self._calls_stored = 0
        self._is_sealed = False
        self._recoveries = context.pipeline.recoveries
        self._lease = Lease(context.leases, self._renew)
        context.signals.listen(f"owner:{self._keys[0]}", self._renew)

    def announce(self, calls: Iterable[tuple[Call, str | None]]) -> None:
        """Name calls and their key digests, so that another worker can answer for them."""
        for call, digest in calls:
            self._calls += jsonio.dumps((call.index, call.id, call.name, digest)) + b"\n"
            self.has_new_calls = True

    def append(self, event: Event) -> int:
        """Returns the id that the event has once it is stored."""
        self._events.append(event)
        return len(self._events) - 1

    @property
    def is_in_doubt(self) -> bool:
        """Whether another worker may have sealed the batch without this one knowing."""
        return not self._lease.is_live

    async def save(self) -> None:
        """Store what has been appended so far and renew the lease, if Redis is there."""
        count, self.has_new_calls = len(self._events), False
        self._recoveries = self._context.pipeline.recoveries
        try:
            while await self._send() and self.stored < count:
                pass
        except StoreError:
            pass  # the next renewal tries again

    def close(self) -> None:
        """After `done` has had its chance to be saved."""
        self._lease.drop()
        self._context.signals.forget(f"owner:{self._keys[0]}", self._renew)
        self._on_stop = None
        if self.stored < len(self._events) and not self._is_sealed:
            size = sum(len(event.data) for event in self._events)
            self._context.events.keep(lambda: spawn(self._save_and_close()), self._recoveries, size=size)

    async def _save_and_close(self) -> None:
        await self.save()
        self.close()

    def _renew(self) -> None:
        spawn(self.save())

    def _page(self, first: int) -> list[bytes]:
        entries, size = [], 0
        for event in self._events[first : first + _APPEND_EVENTS]:
            if size < _APPEND_BYTES:
                entries.append(pack_event(event))
                size += len(event.data)
        return entries

    async def _send(self) -> bool:
        """One trip. Returns whether the batch is still this worker's to write."""
        if self._is_sealed:
            return False
        first, calls_size, asked_at = self.stored, len(self._calls), time.monotonic()
        context, age_ms = self._context, int((asked_at - self._caller.arrived) * 1000)
        state, count = await context.pipeline.run(
            "batch_append",
            self._keys,
            *(self._caller.client.name, age_ms, context.leases.length_ms, context.batch_ttl_ms),
            *(self._calls_stored, bytes(self._calls[self._calls_stored :]), first),
            tail=lambda: self._page(first),
        )
        if state == b"behind":
            self.stored, self._calls_stored = count, 0
            return await self._send()
        self._is_sealed = state == b"sealed"
        if not self._is_sealed:
            self.stored, self._calls_stored = max(self.stored, count), calls_size
            self._lease.extend(asked_at)
        if state != b"ok" and self._on_stop:
            self._on_stop(state.decode())
        return not self._is_sealed
