"""The way to Redis: operations are queued, sent together, and failed in time if Redis stops answering.

An operation is one function of the Lua script (`lua/`). Those that are asked for in the same turn of the event loop
travel in one round trip, as one run of the script, so a busy worker makes far fewer round trips than calls.

Each node has a queue of its own. When a round trip fails, or gets no answer in time, the node counts as down: all its
operations fail at once, and so do new ones, until a probe succeeds. Nothing is sent again here. A caller that must get
its write through uses a `RetryQueue`.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog
from redis.exceptions import ResponseError

from callgate.store.operation import LateArguments, Operation, StoreError, ignore
from callgate.store.servers import Invocation, Server
from callgate.tasks import spawn, stop

T = TypeVar("T")

_TICK_S = 0.25
_TIMEOUT_TICKS = 6
"""The timeout is counted in ticks of a timer, so that a worker which was itself paused does not blame Redis."""
_PROBE_PAUSE_S = 0.1
_MAX_TRIPS = 8
_TRIP_OPERATIONS = 256
_TRIP_BYTES = 4 * 1024 * 1024
_CANNOT_WRITE = ("OOM", "READONLY", "MISCONF", "NOREPLICAS")
_END_OF_WORDS = re.compile(r"[^A-Za-z ']|\B'")

log = structlog.get_logger()

__all__ = ["RedisPipeline", "StoreError", "ignore"]


@dataclass(slots=True)
class _RoundTrip:
    operations: list[Operation]
    ticks: int = 0


class RedisPipeline:
    """Carries all of a worker's operations to Redis."""

    def __init__(self, server: Server, prefix: str) -> None:
        self.server = server
        self.prefix = prefix
        self.channel = f"{prefix}:signals"
        self.errors = 0
        """How many operations have failed."""
        self.skipped = 0
        self.recoveries = 0
        """How often a node has come back."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when a node is lost or back."""
        self._nodes: dict[str, _NodeQueue] = {}

    @property
    def problem(self) -> str | None:
        return next((node.problem for node in self._nodes.values() if node.problem), None)

    def run(
        self,
        name: str,
        keys: Sequence[str],
        *arguments: Any,
        parse: Callable[[Any], T],
        size: int = 0,
        late_arguments: LateArguments | None = None,
    ) -> asyncio.Future[T]:
        """Queue one operation. `parse` turns Redis's reply into the future's value; nobody need wait for that.

        `size` is that of any large argument. The future fails with `StoreError`, at once if the node is down.
        """
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.send(Operation(name, keys, arguments, parse, reply, size, late_arguments))
        return reply

    def send(self, operation: Operation) -> None:
        address = self.server.node_of(operation.keys[0])
        (self._nodes.get(address) or self._nodes.setdefault(address, _NodeQueue(self))).add(operation)

    async def watch_for_silence(self) -> None:
        while self.server.can_hang:
            await asyncio.sleep(_TICK_S)
            for node in list(self._nodes.values()):
                node.tick()

    async def flush(self) -> None:
        """Wait until what was queued has been answered or has failed."""
        if replies := [operation.reply for node in self._nodes.values() for operation in node.unanswered()]:
            await asyncio.wait(replies)

    async def close(self) -> None:
        for node in list(self._nodes.values()):
            await node.close()


class _NodeQueue:
    """The traffic to one node."""

    def __init__(self, pipeline: RedisPipeline) -> None:
        self.problem: str | None = None
        self._pipeline = pipeline
        self._queue: deque[Operation] = deque()
        self._trips: dict[asyncio.Task[None], _RoundTrip] = {}
        self._is_flush_scheduled = False
        self._recovery: asyncio.Task[None] | None = None
        self._next_probe_at = 0.0

    def add(self, operation: Operation) -> None:
        if self.problem:
            self._fail(operation, StoreError(self.problem, sent=False))
            return
        self._queue.append(operation)
        self._schedule_flush()

    def unanswered(self) -> list[Operation]:
        return [*self._queue, *(operation for trip in self._trips.values() for operation in trip.operations)]

    def tick(self) -> None:
        for trip in list(self._trips.values()):
            trip.ticks += 1
            if trip.ticks >= _TIMEOUT_TICKS and trip.operations:
                self._mark_down("no answer in time", trip.operations[0].keys[0])

    async def close(self) -> None:
        self._fail_all("closed")
        if self._recovery:
            await stop(self._recovery)

    def _schedule_flush(self) -> None:
        # The round trip leaves two turns of the loop from now, so that tasks which this turn has only scheduled can
        # still add their operations to it.
        if not self._is_flush_scheduled and len(self._trips) < _MAX_TRIPS:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_soon(self._start_trip)

    def _start_trip(self) -> None:
        trip = _RoundTrip([])
        self._trips[spawn(self._run_trip(trip))] = trip

    async def _run_trip(self, trip: _RoundTrip) -> None:
        self._is_flush_scheduled, size = False, 0
        try:
            while self._queue and len(trip.operations) < _TRIP_OPERATIONS and size < _TRIP_BYTES:
                trip.operations.append(operation := self._queue.popleft())
                operation.complete()
                size += operation.size
            if self._queue:
                self._schedule_flush()
            await self._exchange(trip.operations)
        except Exception as error:  # whatever went wrong, callers must hear of it
            self._mark_down(_describe(error), trip.operations[0].keys[0])
        self._trips = {task: other for task, other in self._trips.items() if other is not trip}
        if self._queue:
            self._schedule_flush()

    async def _exchange(self, operations: list[Operation]) -> None:
        server = self._pipeline.server
        groups: dict[str, list[Operation]] = {}
        for operation in operations:
            groups.setdefault(server.slot_of(operation.keys[0]), []).append(operation)
        answers = await server.run([self._invocation(group) for group in groups.values()]) if groups else []
        refusal = None
        for group, (replies, errors) in zip(groups.values(), answers, strict=True):
            for place, text in errors:
                cause = text.decode()
                if is_transient := any(code in cause for code in _CANNOT_WRITE):
                    refusal = cause
                else:
                    log.error("store.refused", operation=group[place].name, cause=cause)
                self._fail(group[place], StoreError(cause, sent=True, is_transient=is_transient))
            for operation, reply in zip(group, replies, strict=False):
                if not operation.reply.done():
                    self._resolve(operation, reply)
            self._queue.extendleft(reversed(group[len(replies) :]))  # the script stops once its reply is large
        if refusal:
            raise StoreError(refusal, sent=True)

    def _invocation(self, operations: list[Operation]) -> Invocation:
        keys: list[str] = []
        arguments: list[Any] = [self._pipeline.channel]
        for operation in operations:
            keys += operation.keys
            arguments += operation.name, len(operation.keys), len(operation.arguments)
            arguments += operation.arguments
        return keys, arguments

    def _resolve(self, operation: Operation, reply: Any) -> None:
        try:
            operation.reply.set_result(operation.parse(reply))
        except Exception as error:  # one damaged record must not fail the other operations of its round trip
            log.error("store.refused", operation=operation.name, cause=f"unreadable reply ({type(error).__name__})")
            self._fail(operation, StoreError("a record is unreadable", sent=True, is_transient=False))

    def _fail(self, operation: Operation, error: StoreError) -> None:
        if not operation.reply.done():
            self._pipeline.errors += 1
            operation.reply.set_exception(error)
            operation.reply.exception()  # marks it as seen, since nobody need wait for it
            if operation.on_failure:
                operation.on_failure(operation, error)

    def _fail_all(self, cause: str) -> None:
        self.problem, self._is_flush_scheduled = cause, False
        trips, self._trips = self._trips, {}
        for task, trip in trips.items():
            task.cancel()
            for operation in trip.operations:
                self._fail(operation, StoreError(cause, sent=True))
        while self._queue:
            self._fail(self._queue.popleft(), StoreError(cause, sent=False))

    def _mark_down(self, cause: str, key: str) -> None:
        if self.problem:
            return
        log.error("store.down", cause=cause)
        self._fail_all(cause)
        pipeline = self._pipeline
        self._recovery = spawn(self._recover(f"{pipeline.prefix}:probe:{{{pipeline.server.slot_of(key)}}}"))
        pipeline.on_change()

    async def _recover(self, key: str) -> None:
        while self.problem:
            await asyncio.sleep(max(0, self._next_probe_at - time.monotonic()))
            try:
                async with asyncio.timeout(5):
                    await self._pipeline.server.reconnect()
                async with asyncio.timeout(_TICK_S * _TIMEOUT_TICKS):
                    await self._exchange([Operation("probe", [key], (), ignore, asyncio.Future())])
            except Exception as error:
                self.problem = _describe(error)
            else:
                self.problem = None
            self._next_probe_at = time.monotonic() + _PROBE_PAUSE_S  # also after a good one: the rest may still fail
        log.info("store.up")
        self._pipeline.recoveries += 1
        self._pipeline.on_change()


def _describe(error: Exception) -> str:
    """A library's error may quote a command and so a result. Of Redis's refusal, only the first words are kept."""
    if isinstance(error, ResponseError):
        return f"{type(error).__name__}: {_END_OF_WORDS.split(str(error))[0].strip()}"
    return str(error)[:100] if isinstance(error, StoreError) else type(error).__name__
