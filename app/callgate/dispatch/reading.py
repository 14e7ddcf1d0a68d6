"""Following a stored batch from any worker, and sealing it if its own worker is gone."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from callgate import jsonio
from callgate.dispatch.observer import Observer
from callgate.dispatch.stops import WORKER_LOST
from callgate.model import Event, Outcome, Result
from callgate.store import StoreError
from callgate.store.batch_reader import Batches, Page
from callgate.tasks import wait_for_event

_OUTAGE_PAUSE_S = 1
_CALL_LOST = replace(WORKER_LOST, message="The worker running this call was lost, and nobody knows whether it ran.")


class Reader:
    def __init__(self, batches: Batches, batch_id: str, observers: Sequence[Observer]) -> None:
        self._batches = batches
        self._observers = observers
        self._changed = asyncio.Event()
        self._is_stopped = False
        self._id = batch_id
        self._lapse: tuple[Page, Page] | None = None  # the first and the latest sight of one lapsed lease

    async def follow(self, first: int) -> AsyncIterator[list[Event]]:
        """Pages of events from `first`, then live, until `done` or until the batch expires. It outlasts an outage."""
        with self._batches.changes(self._id) as self._changed:
            while not self._is_stopped:
                self._changed.clear()
                try:
                    if not (page := await self._batches.read(self._id, first, watch=True)):
                        return
                    wait_s = 0 if page.events or page.ended else await self._mind_lease(page)
                except StoreError:
                    self._lapse = None
                    await wait_for_event(self._changed, _OUTAGE_PAUSE_S)
                    continue
                if page.events:
                    first += len(page.events)
                    yield page.events
                if page.ended and first >= page.count:
                    return
                if wait_s:
                    await wait_for_event(self._changed, wait_s)

    def stop(self) -> None:
        """End `follow`."""
        self._is_stopped = True
        self._changed.set()

    async def settled(self, page: Page) -> Page | None:
        """The batch's head once its lease is not in doubt: renewed, or sealed within half a lease."""
        while page.is_lapsed:
            await asyncio.sleep(await self._mind_lease(page))
            if not (again := await self._batches.read(self._id)):
                return None
            page = again
        return page

    async def stored(self, page: Page) -> AsyncIterator[Event]:
        """The events that the batch had when `page` was read."""
        first = 0
        while first < page.count:
            if not (part := await self._batches.read(self._id, first)) or not part.events:
                raise StoreError("the batch is gone", sent=True)
            for event in part.events[: page.count - first]:
                yield event
            first += len(part.events)

    async def _mind_lease(self, page: Page) -> float:
        """Seal the batch if that is due. Returns the seconds until the next look.

        The lease must be seen to stay lapsed, with no gap between looks in which Redis may have hung.
        """
        half_ms = self._batches.lease_ms / 2
        if not page.is_lapsed:
            return (page.lease - page.now + 1) / 1000
        since, latest = self._lapse or (page, page)
        if latest.lease != page.lease or page.now - latest.now > half_ms:
            since = page
        self._lapse = since, page
        if page.now - since.now < half_ms:
            return half_ms / 4 / 1000
        await self._seal(page)
        return 0

    async def _seal(self, page: Page) -> None:
        answered = {event.answers async for event in self.stored(page)}
        if not (whole := await self._batches.read(self._id, with_calls=True)):
            return
        age_ms = float(page.now - page.opened)
        lost = [
            Result(call, Outcome(error=_CALL_LOST), key_digest=digest, duration_ms=age_ms)
            for call, digest in whole.calls()
            if call.index not in answered
        ]
        done = {
            "batch_id": self._id,
            "succeeded": page.succeeded,
            "failed": page.failed + len(lost),
            "duration_ms": age_ms,
            "budget_left": None,
            "error": WORKER_LOST.fields(),
        }
        events = [Event("result", result.encode(), answers=result.call.index) for result in lost]
        if await self._batches.seal(page, [*events, Event("done", jsonio.dumps(done))]):
            for observer in self._observers:
                observer.batch_sealed(self._id, page.client, lost)
