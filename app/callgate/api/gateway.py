"""The parts of one worker, and their life from start to drain."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Request

from callgate.clock import Clock
from callgate.config import Config
from callgate.dispatch import Dispatcher
from callgate.dispatch.orphans import Orphans
from callgate.memory import MemoryBudget
from callgate.registry import Registry
from callgate.store import Store
from callgate.telemetry.logs import Logs
from callgate.telemetry.metrics import Metrics
from callgate.telemetry.otel import tracing
from callgate.telemetry.webhook import Webhook

_LAST_READ_S = 0.3


class Gateway:
    """Builds a worker's parts and connects them. The routes reach everything through it."""

    def __init__(self, config: Config) -> None:
        """Reaches nothing. Raises `ConfigError`."""
        self.config = config
        self.registry = Registry(config)
        self.store = Store(config)
        max_bytes = config.limits.max_buffered_bytes
        self.memory = MemoryBudget(max_bytes, config.share_of_one_client(max_bytes))
        self.dispatcher = Dispatcher(self.store, Clock())
        self.orphans = Orphans(self.store, lambda: self.registry.tools, self.dispatcher.observers)
        self.metrics = Metrics(self.registry, self.store, self.dispatcher.load, self.memory)
        self.dispatcher.observers.add(self.metrics)
        self.dispatcher.observers.add(Logs(config))
        self.closing = asyncio.Event()
        """Set once it has drained. Streams that follow other workers' batches then end, to be resumed elsewhere."""
        self._drain_ends: float | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises `ConfigError` for a fault that shows only once the backends have been asked for their tools."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(tracing(self.dispatcher.observers))
            stack.push_async_callback(self.store.close)
            stack.push_async_callback(self.registry.close)
            if self.config.approval_webhook:
                self.dispatcher.observers.add(
                    webhook := Webhook(self.config.approval_webhook, self.metrics.webhook_ended)
                )
                stack.push_async_callback(webhook.close)
            await self.store.start()
            await self.registry.start()
            self.store.loops.start("metrics", self.metrics.update_forever)
            self.store.loops.start("orphans", self.orphans.sweep_forever)
            outcomes = self.store.context.outcomes
            self.store.loops.start("memory", lambda: self.memory.count_backlog_forever(lambda: outcomes.bytes))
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
