"""A batch's events on their way out: each is stored, if it can be, before its listener sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from callgate import jsonio
from callgate.clock import Clock
from callgate.dispatch.aborts import as_cancelled
from callgate.dispatch.observer import CallInfo, Observer
from callgate.memory import LARGE_BYTES, Account, Patience
from callgate.model import Error, Event
from callgate.store import BatchLog
from callgate.tasks import report_crash, spawn

_LOG_PART = 0.25
"""The part of the memory budget up to which logs keep large results that Redis already has."""


class _Pending(NamedTuple):
    event: Event
    id: int | None
    """The id that it has once it is stored. None if it is not to be stored."""
    after: asyncio.Future[None] | None
    is_only_record: bool


class EventPublisher:
    """Passes one batch's events, in order, to its log and then to its one listener. No call waits for either.

    Events count against the memory budget until the batch ends, as the log keeps them in case Redis loses its data.
    When memory is getting short, a large result is let go of as soon as it is stored and its listener has had it.
    """

    def __init__(self, log: BatchLog | None, account: Account, on_done: Callable[[], None]) -> None:
        self._log = log
        self._account = account
        self._in_log: dict[int, tuple[Event, bytes]] = {}  # the log's copy of each large result, and its stand-in
        self._has_listener = True
        account.begin_batch()
        account.on_request_end = self._drop_listener
        account.reader_patience = Patience.CAN_RESUME if log else Patience.CANNOT_RESUME
        self._on_done: Callable[[], None] | None = on_done
        self._pending: list[_Pending] = []
        self._is_storing = False
        self._ready: list[Event] = []
        self._has_ready = asyncio.Event()

    def publish(
        self,
        event: Event,
        *,
        store: bool = True,
        after: asyncio.Future[None] | None = None,
        stand_in: bytes | None = None,
        is_only_record: bool = False,
    ) -> None:
        """`after` is the change to a call's key. It goes first, as whoever sees the result may resend that key.

        `stand_in` is stored in place of a large result that was let go of here and then lost by Redis.
        `is_only_record` marks the outcome of a write that has no key to keep it.
        """
        self._account.add(size := len(event.data))
        if after and size > LARGE_BYTES:  # the outcome is held a second time until it is stored under its key
            self._account.add(size)
            after.add_done_callback(lambda _: self._account.add(-size))
        event_id = None
        if store and self._log:
            event_id = self._log.append(copy := replace(event) if stand_in else event)
            if stand_in:
                self._in_log[event_id] = copy, stand_in
        self._pending.append(_Pending(event, event_id, after, is_only_record))
        self.flush()

    def flush(self) -> None:
        if not self._is_storing:
            self._is_storing = True
            spawn(self._store_and_release())

    async def events(self) -> AsyncIterator[list[Event]]:
        """Those that are ready together, until `done`. Each list is emptied when the next is asked for."""
        while True:
            await self._has_ready.wait()
            self._has_ready.clear()
            if not self._ready:
                continue
            events, self._ready = self._ready, []
            yield events
            if events[-1].name == "done":
                return
            self._let_go_of(events)

    def _let_go_of(self, events: list[Event]) -> None:
        """The listener has had these, or is gone."""
        account = self._account
        for event in events:
            if len(event.data) <= LARGE_BYTES:
                continue
            if not self._log:
                account.add(-len(event.data))
            elif event.id in self._in_log and not account.budget.has_room(account.client, _LOG_PART):
                copy, stand_in = self._in_log.pop(event.id)
                account.add(len(stand_in) - len(copy.data))
                copy.data, copy.ok = stand_in, False
        events.clear()

    def _drop_listener(self) -> None:
        self._has_listener = False
        self._drop_large_results()

    def _drop_large_results(self) -> None:
        """The rest stays, since a task of the request may still be waiting for `done`."""
        if large := [event for event in self._ready if event.name == "result" and len(event.data) > LARGE_BYTES]:
            self._ready = [event for event in self._ready if event.name != "result"]
            self._let_go_of(large)

    async def _store_and_release(self) -> None:
        log = self._log
        while self._pending or (log and log.has_new_calls):
            pending, self._pending = self._pending, []
            if log and (log.has_new_calls or any(it.id is not None for it in pending)):
                try:
                    await log.save()
                except Exception:  # the listener must get its answers all the same
                    report_crash("batch_log")
                pending += self._take_stored(log.stored)
            if changes := [it.after for it in pending if it.after and not it.after.done()]:
                await asyncio.wait(changes)
            for event, event_id, _, is_only_record in pending:
                if log and event_id is not None and event_id < log.stored:
                    event.id = event_id
                elif event.name == "result":
                    self._note_unstored_result(is_only_record=is_only_record)
                self._ready.append(as_cancelled(event) if log and log.state.is_cancelled else event)
                self._has_ready.set()
            if not self._has_listener:
                self._drop_large_results()
            if pending and pending[-1].event.name == "done":
                self._close()
        self._is_storing = False

    def _note_unstored_result(self, *, is_only_record: bool) -> None:
        if is_only_record:
            self._account.reader_patience = Patience.WOULD_LOSE_A_WRITE
        elif self._account.reader_patience is Patience.CAN_RESUME:
            self._account.reader_patience = Patience.CANNOT_RESUME

    def _take_stored(self, stored: int) -> list[_Pending]:
        """Those that were published in time to travel with earlier ones."""
        taken = list(takewhile(lambda it: it.id is not None and it.id < stored, self._pending))
        del self._pending[: len(taken)]
        return taken

    def _close(self) -> None:
        on_done, self._on_done = self._on_done, None
        if self._log:
            self._log.close()
        if on_done:
            on_done()
            self._account.end_batch()


class ProgressEvents(Observer):
    """Publishes the `attempt` and `retry` events of a batch that asked for progress."""

    def __init__(self, publisher: EventPublisher, clock: Clock) -> None:
        self._publisher = publisher
        self._clock = clock

    def attempt_started(self, call: CallInfo, number: int, at_ms: float, ready_ms: float, after: str | None) -> None:
        self._publish("attempt", call, number, at_ms, waited_for=after)

    def retry_planned(self, call: CallInfo, attempts: int, error: Error, pause_ms: int) -> None:
        at_ms = round((self._clock.now() - call.batch.arrived) * 1000, 1)
        self._publish("retry", call, attempts, at_ms, error=error.fields() | {"attempts": attempts}, pause_ms=pause_ms)

    def _publish(self, name: str, call: CallInfo, attempt: int, at_ms: float, **more: Any) -> None:
        fields = {"id": call.id, "index": call.position, "name": call.tool, "attempt": attempt, "at_ms": at_ms}
        self._publisher.publish(Event(name, jsonio.dumps(fields | more)), store=False)
