"""The way to Redis. Operations of one turn of the loop share a trip, and a silent server is noticed in time."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import structlog
from redis.exceptions import ResponseError

from callgate.store.servers import Invocation, Server
from callgate.tasks import spawn, stop

_TICK_S = 0.25
_TIMEOUT_TICKS = 6
"""Ticks rather than seconds, so that a worker which was itself stalled does not blame Redis."""
_PROBE_PAUSE_S = 0.1
_MAX_TRIPS = 8
_TRIP_OPERATIONS = 256
_TRIP_BYTES = 4 * 1024 * 1024
_CANNOT_WRITE = ("OOM", "READONLY", "MISCONF", "NOREPLICAS")
_END_OF_WORDS = re.compile(r"[^A-Za-z ']|\B'")

log = structlog.get_logger()

Reply = asyncio.Future[Any]
Tail = Callable[[], Sequence[bytes]]
"""Gives an operation's last arguments as its trip leaves, so that it carries all that is known by then."""


class StoreError(Exception):
    """An operation failed. If it was `sent`, it may have taken effect, or may do so yet."""

    def __init__(self, cause: str, *, sent: bool, is_transient: bool = True) -> None:
        super().__init__(cause)
        self.sent = sent
        self.is_transient = is_transient


@dataclass(slots=True)
class _Operation:
    name: str
    keys: Sequence[str]
    arguments: Sequence[Any]
    size: int
    reply: Reply
    tail: Tail | None = None

    def complete(self) -> Self:
        if self.tail:
            last, self.tail = self.tail(), None
            self.arguments, self.size = (*self.arguments, *last), self.size + sum(map(len, last))
        return self


@dataclass(slots=True)
class _RoundTrip:
    operations: list[_Operation]
    ticks: int = 0


class RedisPipeline:
    def __init__(self, server: Server, prefix: str) -> None:
        self.server = server
        self.prefix = prefix
        self.channel = f"{prefix}:signals"
        self.on_error: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        """Called when a node is lost or back."""
        self.recoveries = 0
        """How often a node has come back."""
        self._lanes: dict[str, _NodeQueue] = {}

    @property
    def problem(self) -> str | None:
        return next((lane.problem for lane in self._lanes.values() if lane.problem), None)

    def run(self, name: str, keys: Sequence[str], *arguments: Any, size: int = 0, tail: Tail | None = None) -> Reply:
        """Queue one `op` of the script. The reply may be ignored. While its node is down, it fails at once."""
        node = self.server.node_of(keys[0])
        lane = self._lanes.get(node) or self._lanes.setdefault(node, _NodeQueue(self))
        operation = _Operation(name, keys, arguments, size, asyncio.get_running_loop().create_future(), tail)
        lane.add(operation)
        return operation.reply

    async def keep_watch(self) -> None:
        while self.server.can_hang:
            await asyncio.sleep(_TICK_S)
            for lane in list(self._lanes.values()):
                lane.tick()

    async def flush(self) -> None:
        """Wait until what was queued has been answered or has failed."""
        if replies := [operation.reply for lane in self._lanes.values() for operation in lane.unanswered()]:
            await asyncio.wait(replies)

    async def close(self) -> None:
        for lane in list(self._lanes.values()):
            await lane.close()


class _NodeQueue:
    """The traffic to one node."""

    def __init__(self, pipeline: RedisPipeline) -> None:
        self.problem: str | None = None
        self._pipeline = pipeline
        self._queue: deque[_Operation] = deque()
        self._trips: dict[asyncio.Task[None], _RoundTrip] = {}
        self._is_boarding = False
        self._recovery: asyncio.Task[None] | None = None
        self._next_probe_at = 0.0

    def add(self, operation: _Operation) -> None:
        if self.problem:
            self._fail(operation, StoreError(self.problem, sent=False))
            return
        self._queue.append(operation)
        self._board_soon()

    def unanswered(self) -> list[_Operation]:
        return [*self._queue, *(operation for trip in self._trips.values() for operation in trip.operations)]

    def tick(self) -> None:
        for trip in list(self._trips.values()):
            trip.ticks += 1
            if trip.ticks >= _TIMEOUT_TICKS and trip.operations:
                self._go_down("no answer in time", trip.operations[0].keys[0])

    async def close(self) -> None:
        self._abandon("closed")
        if self._recovery:
            await stop(self._recovery)

    def _board_soon(self) -> None:
        # Two turns of the loop, so that work which this turn has only scheduled can still get on.
        if not self._is_boarding and len(self._trips) < _MAX_TRIPS:
            self._is_boarding = True
            asyncio.get_running_loop().call_soon(self._board)

    def _board(self) -> None:
        trip = _RoundTrip([])
        self._trips[spawn(self._travel(trip))] = trip

    async def _travel(self, trip: _RoundTrip) -> None:
        self._is_boarding, size = False, 0
        while self._queue and len(trip.operations) < _TRIP_OPERATIONS and size < _TRIP_BYTES:
            trip.operations.append(self._queue.popleft().complete())
            size += trip.operations[-1].size
        if self._queue:
            self._board_soon()
        try:
            await self._exchange(trip.operations)
        except Exception as error:  # whatever went wrong, callers must hear of it
            self._go_down(_describe(error), trip.operations[0].keys[0])
        self._trips = {task: other for task, other in self._trips.items() if other is not trip}
        if self._queue:
            self._board_soon()

    async def _exchange(self, operations: list[_Operation]) -> None:
        server = self._pipeline.server
        groups: dict[str, list[_Operation]] = {}
        for operation in operations:
            groups.setdefault(server.slot_of(operation.keys[0]), []).append(operation)
        answers = await server.run([self._invocation(group) for group in groups.values()]) if groups else []
        refusal = None
        for group, (replies, errors) in zip(groups.values(), answers, strict=True):
            for place, text in errors:
                cause = text.decode()
                if passing := any(code in cause for code in _CANNOT_WRITE):
                    refusal = cause
                else:
                    log.error("store.refused", operation=group[place].name, cause=cause)
                self._fail(group[place], StoreError(cause, sent=True, is_transient=passing))
            for operation, reply in zip(group, replies, strict=False):
                if not operation.reply.done():
                    operation.reply.set_result(reply)
            self._queue.extendleft(reversed(group[len(replies) :]))
        if refusal:
            raise StoreError(refusal, sent=True)

    def _invocation(self, operations: list[_Operation]) -> Invocation:
        keys: list[str] = []
        arguments: list[Any] = [self._pipeline.channel]
        for operation in operations:
            keys += operation.keys
            arguments += operation.name, len(operation.keys), len(operation.arguments)
            arguments += operation.arguments
        return keys, arguments

    def _fail(self, operation: _Operation, error: StoreError) -> None:
        if not operation.reply.done():
            self._pipeline.on_error()
            operation.reply.set_exception(error)
            operation.reply.exception()  # marks it as seen, since nobody need wait for it

    def _abandon(self, cause: str) -> None:
        self.problem, self._is_boarding = cause, False
        trips, self._trips = self._trips, {}
        for task, trip in trips.items():
            task.cancel()
            for operation in trip.operations:
                self._fail(operation, StoreError(cause, sent=True))
        while self._queue:
            self._fail(self._queue.popleft(), StoreError(cause, sent=False))

    def _go_down(self, cause: str, key: str) -> None:
        if self.problem:
            return
        log.error("store.down", cause=cause)
        self._abandon(cause)
        self._recovery = spawn(self._recover(f"{self._pipeline.prefix}:probe:{{{self._pipeline.server.slot_of(key)}}}"))
        self._pipeline.on_change()

    async def _recover(self, key: str) -> None:
        while self.problem:
            await asyncio.sleep(max(0, self._next_probe_at - time.monotonic()))
            try:
                async with asyncio.timeout(5):
                    await self._pipeline.server.reconnect()
                async with asyncio.timeout(_TICK_S * _TIMEOUT_TICKS):
                    await self._exchange([_Operation("probe", [key], (), 0, asyncio.Future())])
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
