"""A Python backend's `lifespan`: the context manager that holds what its tools share, such as a pool."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Callable
from typing import Any

import structlog

from callgate.backends.imports import pauses
from callgate.backends.python.crashes import describe_stack
from callgate.tasks import stop, wait_for_event

FIRST_TRY_S: float = 10
"""How long start-up waits. A slower lifespan goes on starting while the gateway serves its other tools."""
ENTER_S: float = 300
EXIT_S: float = 5
_STEADY_S = 5
"""A lifespan that lasted this long is not part of a run of failures."""


class Lifespan:
    """Enters the context manager, and does so again whenever it fails.

    One task enters and leaves it, as task groups and cancel scopes inside it require.
    """

    def __init__(self, backend: str, function: Any) -> None:
        """Raises TypeError if `function` is plainly of the wrong kind."""
        if inspect.isasyncgenfunction(function):
            function = contextlib.asynccontextmanager(function)
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(inspect.unwrap(function)):
            raise TypeError("is not an async context manager. Write it with @contextlib.asynccontextmanager")
        try:
            inspect.signature(function).bind()
        except TypeError:
            raise TypeError("has a required parameter, but is called without arguments. Remove that") from None
        self._backend = backend
        self._function: Callable[[], contextlib.AbstractAsyncContextManager[Any]] = function
        self._task: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()
        self._closing = asyncio.Event()
        self.is_entered = False
        self.state: Any = None
        """What it yielded."""
        self.problem: str | None = None

    async def start(self) -> None:
        self.problem = "The lifespan has not finished starting."
        self._task = asyncio.create_task(self._keep_entered(), name=f"lifespan-{self._backend}")
        await wait_for_event(self._tried, FIRST_TRY_S)

    async def close(self) -> None:
        """It is left without an exception, so that code after its `yield` runs even outside a `finally`."""
        if self._task:
            self._closing.set()
            if self.is_entered:
                await asyncio.wait([self._task], timeout=EXIT_S)
            await stop(self._task, again_s=EXIT_S)

    async def _keep_entered(self) -> None:
        waits = pauses()
        while not self._closing.is_set():
            began = time.monotonic()
            try:
                await self._enter_until_closed()
            except BaseException as error:  # a tool's code may also call sys.exit, or await a cancelled task
                if isinstance(error, asyncio.CancelledError) and self._task and self._task.cancelling():
                    raise
                self._note_failure(error)
            if time.monotonic() - began > _STEADY_S:
                waits = pauses()
            await wait_for_event(self._closing, next(waits))

    async def _enter_until_closed(self) -> None:
        async with asyncio.timeout(ENTER_S) as entering, self._function() as state:
            entering.reschedule(None)
            self.is_entered, self.state, self.problem = True, state, None
            self._tried.set()
            try:
                await self._closing.wait()
            finally:  # also when a task group inside it fails
                self.is_entered, self.state, self.problem = False, None, "The lifespan has ended."

    def _note_failure(self, error: BaseException) -> None:
        problem = f"The lifespan failed with {type(error).__name__}."
        if problem != self.problem:  # one line for a run of like failures
            structlog.get_logger().warning(
                "backend.lifespan_failed", backend=self._backend, cause=describe_stack(error)
            )
        self.problem = problem
        self._tried.set()
