"""The stored side of a batch, as the worker that runs it writes it. `lua/batches.lua` has the record."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from callgate import jsonio
from callgate.model import Call, Caller, Event
from callgate.store.context import StoreContext
from callgate.store.leases import Lease
from callgate.store.pipeline import StoreError
from callgate.store.records import pack_event
from callgate.tasks import spawn

_APPEND_EVENTS = 500
_APPEND_BYTES = 1024 * 1024


class LogState(NamedTuple):
    """What others have done to a batch."""

    is_cancelled: bool = False
    is_finalized: bool = False
    """Another worker took this one for dead, and has answered the open calls. Nothing more can be stored."""


class _Reply(NamedTuple):
    stored: int
    has_gap: bool
    """Redis has lost some of what it had confirmed, so this append was not made."""
    state: LogState


class BatchLog:
    """Stores a batch's calls and events, and renews its lease.

    It keeps all events until the batch has ended and all are stored, to make up for what Redis missed or lost.
    """

    def __init__(
        self, context: StoreContext, batch_id: str, caller: Caller, on_interrupt: Callable[[LogState], None]
    ) -> None:
        """`on_interrupt` is called on learning that the batch was cancelled or finalized."""
        self.stored = 0
        """How many events Redis has."""
        self.has_new_calls = False
        """Whether calls were added since the last try to save."""
        self.state = LogState()
        self._context = context
        self._keys = [context.key("batch", batch_id)]
        self._caller = caller
        self._on_interrupt: Callable[[LogState], None] | None = on_interrupt
        self._events: list[Event] = []
        self._calls = bytearray()
        self._calls_stored = 0
        self._recoveries = context.pipeline.recoveries
        self._lease = Lease(context.leases, self._renew)
        context.signals.listen(f"owner:{self._keys[0]}", self._renew)

    def add_calls(self, calls: Iterable[tuple[Call, str | None]]) -> None:
        """Name calls and their key digests, so that another worker can answer for them if this one dies."""
        for call, digest in calls:
            self._calls += jsonio.dumps((call.index, call.id, call.name, digest)) + b"\n"
            self.has_new_calls = True

    def append(self, event: Event) -> int:
        """Returns the id that the event has once it is stored."""
        self._events.append(event)
        return len(self._events) - 1

    @property
    def has_lapsed(self) -> bool:
        """Whether the lease has run out, so that the batch may be cancelled or finalized without this one knowing."""
        return not self._lease.is_live

    async def save(self) -> None:
        """Store what has been appended so far and renew the lease, if Redis is there."""
        count, self.has_new_calls = len(self._events), False
        self._recoveries = self._context.pipeline.recoveries
        try:
            while not self.state.is_finalized and (not await self._send_page() or self.stored < count):
                pass
        except StoreError:
            pass  # the next renewal tries again

    def close(self) -> None:
        """Call this after `done` has had its chance to be saved."""
        self._lease.drop()
        self._context.signals.forget(f"owner:{self._keys[0]}", self._renew)
        self._on_interrupt = None
        if self.stored < len(self._events) and not self.state.is_finalized:
            size = sum(len(event.data) for event in self._events)
            self._context.events.add(
                lambda: spawn(self._save_and_close()), None, self._recoveries, size, is_vital=False
            )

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

    async def _send_page(self) -> bool:
        """One round trip. Returns False if Redis turned out to have less than was thought."""
        first, calls_size, asked_at = self.stored, len(self._calls), time.monotonic()
        context, age_ms = self._context, int((asked_at - self._caller.arrived) * 1000)
        reply = await context.pipeline.run(
            "batch_append",
            self._keys,
            *(self._caller.client.name, age_ms, context.leases.length_ms, context.batch_ttl_ms),
            *(self._calls_stored, bytes(self._calls[self._calls_stored :]), first),
            parse=_parse_reply,
            late_arguments=lambda: self._page(first),
        )
        if reply.has_gap:
            self.stored, self._calls_stored = reply.stored, 0
        elif not reply.state.is_finalized:
            self.stored, self._calls_stored = max(self.stored, reply.stored), calls_size
            self._lease.extend(asked_at)
        if any(reply.state):
            self.state = reply.state
            if self._on_interrupt:
                self._on_interrupt(reply.state)
        return not reply.has_gap


def _parse_reply(reply: Any) -> _Reply:
    stored, has_gap, is_cancelled, is_finalized = reply
    return _Reply(stored, bool(has_gap), LogState(bool(is_cancelled), bool(is_finalized)))
