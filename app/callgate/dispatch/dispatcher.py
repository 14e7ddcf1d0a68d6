"""All the batches of one worker: opening them, shedding load, and draining."""

import asyncio
from collections.abc import Sequence

from callgate.dispatch import stops
from callgate.dispatch.batch import Batch
from callgate.dispatch.lines import Lines
from callgate.dispatch.observer import Observer
from callgate.dispatch.options import Options
from callgate.model import Call, Caller
from callgate.registry import Registry
from callgate.store import Store
from callgate.tasks import wait_for_event

_LAST_WORDS_S = 3


class Unavailable(Exception):
    """The worker takes no new batch now. Another may, or this one later."""


class Dispatcher:
    def __init__(self, registry: Registry, store: Store, observers: Sequence[Observer] = ()) -> None:
        self.registry = registry
        self.store = store
        self.observers = observers
        self.lines = Lines(store.context.signals)
        self.load = 0
        """Unanswered calls, and batches that may still get more."""
        self.is_draining = False
        self._batches: set[Batch] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_idle = asyncio.Event()

    def check_room(self) -> None:
        if self.is_draining:
            raise Unavailable("This worker is shutting down. Send the request again.")
        if self.load >= (limit := self.registry.config.limits.max_open_calls):
            raise Unavailable(f"This worker has {limit} calls open, which is its limit. Send the request again.")

    def open(self, caller: Caller, options: Options, calls: Sequence[Call] = ()) -> Batch:
        """Start a batch, which must be closed. Raises Unavailable or OrderError, and has then run nothing."""
        self.check_room()
        batch = Batch(self, caller, options)
        batch.start(calls)
        self.load += 1
        self._batches.add(batch)
        return batch

    def adopt(self, task: asyncio.Task[None]) -> None:
        """Look after a call that was answered before its end, and so may outlive its batch."""
        self._tasks.add(task)
        task.add_done_callback(self._run_ended)

    def forget(self, batch: Batch) -> None:
        self._batches.discard(batch)
        self._note_idleness()

    async def drain(self, seconds: float) -> None:
        """Refuse new batches, give running ones this long, then stop what remains."""
        self.is_draining = True
        self._note_idleness()
        if await wait_for_event(self._is_idle, seconds):
            return
        for batch in list(self._batches):
            batch.stop(stops.SHUTDOWN)
        for task in self._tasks:
            task.cancel()
        await wait_for_event(self._is_idle, _LAST_WORDS_S)

    def _run_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._note_idleness()

    def _note_idleness(self) -> None:
        if self.is_draining and not (self._batches or self._tasks):
            self._is_idle.set()
