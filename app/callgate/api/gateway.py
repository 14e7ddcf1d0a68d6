"""The parts of one worker, and their life from start to drain."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Request

from callgate.config import Config
from callgate.dispatch import Dispatcher
from callgate.registry import Registry
from callgate.store import Store
from callgate.tasks import spawn
from callgate.telemetry.logs import Logs
from callgate.telemetry.metrics import Metrics
from callgate.telemetry.otel import tracing

_LAST_READ_S = 0.3


class Gateway:
    def __init__(self, config: Config) -> None:
        """Reaches nothing. Raises `ConfigError`."""
        self.config = config
        self.registry = Registry(config)
        self.store = Store(config)
        self.metrics = Metrics(self.registry, self.store)
        self.dispatcher = Dispatcher(self.registry, self.store, [self.metrics, Logs(config)])
        self.closing = asyncio.Event()
        """Set once it has drained. Streams that follow other workers' batches then end, to be resumed elsewhere."""
        self._drain_ends: float | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises `ConfigError` for a fault that shows only once the backends have been asked for their tools."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(tracing(self.dispatcher))
            stack.push_async_callback(self.store.close)
            stack.push_async_callback(self.registry.close)
            await self.store.start()
            await self.registry.start()
            stack.callback(spawn(self.metrics.watch_backends()).cancel)
            stack.push_async_callback(self.drain)
            yield

    async def drain(self) -> None:
        loop = asyncio.get_running_loop()
        self._drain_ends = self._drain_ends or loop.time() + self.config.drain_s
        await self.dispatcher.drain(self._drain_ends - loop.time())
        await self.store.flush(self._drain_ends - loop.time())
        loop.call_later(_LAST_READ_S, self.closing.set)


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway
