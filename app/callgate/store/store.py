"""The store as a whole: its parts, and the background work that keeps them going."""

import asyncio
import contextlib

import structlog

from callgate.config import Config
from callgate.config.policy import BreakerPolicy
from callgate.store.backlog import Backlog
from callgate.store.batch_reader import Batches
from callgate.store.breaker import Breaker
from callgate.store.key_admin import KeyAdmin
from callgate.store.leases import Leases
from callgate.store.limits import Limiter
from callgate.store.link import Link, StoreError
from callgate.store.servers import connect
from callgate.store.shared import Shared
from callgate.store.signals import Signals
from callgate.tasks import spawn, stop, wait_for_event

log = structlog.get_logger()


class Store:
    def __init__(self, config: Config) -> None:
        """Opens no connection yet. Raises `ConfigError`."""
        try:
            self.link = link = Link(connect(config), config.key_prefix)
        except Exception as error:  # each kind of client has errors of its own for a URL that it cannot use
            raise config.source.error(("redis_url",), f"cannot be used: {error}. Correct the URL") from error
        capacity = config.limits.max_open_calls
        self.shared = Shared(
            link,
            Signals(link),
            Leases(config.lease_ms),
            outcomes=Backlog(link, "outcomes", capacity),
            events=Backlog(link, "events", capacity),
            batch_ttl_ms=max(1, round(config.batch_ttl_s * 1000)),
        )
        self.batches = Batches(self.shared)
        self.keys = KeyAdmin(self.shared)
        self.limiter = Limiter(self.shared)
        self._breakers: dict[str, Breaker] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._is_back = asyncio.Event()
        link.on_change = self._catch_up

    @property
    def problem(self) -> str | None:
        """Why Redis, or one of its nodes, cannot be used; None while it can."""
        return self.link.problem

    def breaker(self, tool: str, policy: BreakerPolicy | None) -> Breaker:
        return self._breakers.get(tool) or self._breakers.setdefault(tool, Breaker(self.shared, tool, policy))

    async def start(self) -> None:
        """Returns also when Redis is down: the worker then serves what it can, and recovers by itself."""
        signals = self.shared.signals
        self._tasks = [spawn(work) for work in (self.link.keep_watch(), self.shared.leases.keep(), signals.receive())]
        self._tasks.append(spawn(self.link.server.look_after()))
        with contextlib.suppress(StoreError):
            await self.link.run("probe", [self.shared.key("probe", "start")])
            await wait_for_event(signals.connected, 2)
            await self._warn_of_eviction()

    async def flush(self, seconds: float) -> None:
        """Give a Redis that is away this long to come back and take the outcomes that only this worker knows."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.link.settle()
                while self.shared.outcomes:
                    log.warning("store.waiting", outcomes=len(self.shared.outcomes))
                    self._is_back.clear()
                    await self._is_back.wait()
                    await self.link.settle()

    async def close(self) -> None:
        await self.link.settle()
        self.link.on_change = lambda: None
        await self.link.close()
        await stop(*self._tasks)
        await self.link.server.close()

    def _catch_up(self) -> None:
        self.shared.outcomes.retry()
        self.shared.leases.renew()
        self.shared.events.retry()
        self.shared.signals.notify_all()
        if not self.problem:
            self._is_back.set()
            spawn(self._warn_of_eviction())  # it may be another server now

    async def _warn_of_eviction(self) -> None:
        with contextlib.suppress(Exception):  # a hosted Redis may refuse to tell
            async with asyncio.timeout(2):
                for policy in await self.link.server.eviction_policies() - {"noeviction"}:
                    risk = "Redis may evict keys, and a write whose key is lost can run twice"
                    log.warning("store.evicts", maxmemory_policy=policy, risk=risk, mend="set it to noeviction")
