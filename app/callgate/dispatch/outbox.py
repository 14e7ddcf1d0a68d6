"""A batch's events on their way out: each is stored, if it can be, before its listener sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import takewhile

from callgate.model import Event
from callgate.store.batch_log import BatchLog
from callgate.store.pipeline import Reply
from callgate.tasks import spawn

_Pending = tuple[Event, int | None, Reply | None]
"""An event, the id that it has once it is stored, and what must be settled before it is sent."""


class Outbox:
    def __init__(self) -> None:
        self._log: BatchLog | None = None
        self._on_done: Callable[[], None] | None = None
        self._pending: list[_Pending] = []
        self._is_storing = False
        self._ready: list[Event] = []
        self._has_news = asyncio.Event()

    def open(self, log: BatchLog | None, on_done: Callable[[], None]) -> None:
        self._log, self._on_done = log, on_done

    def put(self, event: Event, *, keep: bool = True, after: Reply | None = None) -> None:
        """`after` is the settling of the call's key: whoever sees the result may send that key again at once."""
        self._pending.append((event, self._log.append(event) if keep and self._log else None, after))
        self.flush()

    def flush(self) -> None:
        if not self._is_storing:
            self._is_storing = True
            spawn(self._store_and_release())

    async def events(self) -> AsyncIterator[list[Event]]:
        """For the batch's one listener: those that are ready together, until `done`. No call waits for it."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            events, self._ready = self._ready, []
            yield events
            if events[-1].name == "done":
                return

    async def _store_and_release(self) -> None:
        log = self._log
        while self._pending or (log and log.has_new_calls):
            pending, self._pending = self._pending, []
            if log and (log.has_new_calls or any(event_id is not None for _, event_id, _ in pending)):
                await log.save()
                pending += self._take_stored(log.stored)
            if unsettled := [after for _, _, after in pending if after and not after.done()]:
                await asyncio.wait(unsettled)
            for event, event_id, _ in pending:
                if log and event_id is not None and event_id < log.stored:
                    event.id = event_id
                self._ready.append(event)
                self._has_news.set()
            if pending and pending[-1][0].name == "done":
                self._close()
        self._is_storing = False

    def _take_stored(self, stored: int) -> list[_Pending]:
        """Those that came in time for the trip of earlier ones."""
        taken = list(takewhile(lambda it: it[1] is not None and it[1] < stored, self._pending))
        del self._pending[: len(taken)]
        return taken

    def _close(self) -> None:
        on_done, self._on_done = self._on_done, None
        if self._log:
            self._log.close()
        if on_done:
            on_done()
