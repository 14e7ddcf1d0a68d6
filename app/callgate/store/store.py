"""The store as a whole: its parts, and the background work that keeps them going."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

import structlog

from callgate.config import Config
from callgate.config.policy import BreakerPolicy
from callgate.model import Caller
from callgate.store.batch_log import BatchLog, LogState
from callgate.store.batch_reader import Batches
from callgate.store.breaker import Breaker
from callgate.store.context import StoreContext
from callgate.store.key_admin import KeyAdmin
from callgate.store.keys import Claim, ClaimTerms
from callgate.store.leases import Leases
from callgate.store.limits import Limiter
from callgate.store.pipeline import RedisPipeline, StoreError, ignore
from callgate.store.retry_queue import RetryQueue
from callgate.store.servers import connect
from callgate.store.signals import Signals
from callgate.tasks import Supervisor, spawn, wait_for_event

log = structlog.get_logger()


class Store:
    """One worker's access to the state that all workers share."""

    def __init__(self, config: Config) -> None:
        """Opens no connection yet. Raises `ConfigError`."""
        try:
            self.pipeline = pipeline = RedisPipeline(connect(config), config.key_prefix)
        except Exception as error:  # each kind of client has errors of its own for a URL that it cannot use
            raise config.source.error(("redis_url",), f"cannot be used: {error}. Correct the URL") from error
        capacity = config.limits.max_open_calls
        self.is_shared = config.has_redis
        """False for the embedded store, which no other worker sees."""
        self.signals = Signals(pipeline)
        self.context = StoreContext(
            pipeline,
            self.signals,
            Leases(config.lease_ms),
            outcomes=RetryQueue(pipeline, "outcomes", capacity),
            events=RetryQueue(pipeline, "events", capacity),
            batch_ttl_ms=max(1, round(config.batch_ttl_s * 1000)),
        )
        self.batches = Batches(self.context)
        self.keys = KeyAdmin(self.context)
        self.limiter = Limiter(self.context)
        self.loops = Supervisor(healthy_after_s=max(1, self.context.leases.length_s))
        self._breakers: dict[str, Breaker] = {}
        self._is_back = asyncio.Event()
        self._changed_at = -math.inf
        pipeline.on_change = self._catch_up

    @property
    def problem(self) -> str | None:
        """Why Redis, or one of its nodes, cannot be used; None while it can."""
        return self.pipeline.problem

    @property
    def errors(self) -> int:
        """How many operations have failed."""
        return self.pipeline.errors

    @property
    def has_just_recovered(self) -> bool:
        """Whether an outage ended so recently that live workers may not have renewed their leases yet."""
        return time.monotonic() - self._changed_at < self.context.leases.length_s

    def claim(self, terms: ClaimTerms) -> Claim:
        return Claim(self.context, terms)

    def batch_log(self, batch_id: str, caller: Caller, on_interrupt: Callable[[LogState], None]) -> BatchLog:
        return BatchLog(self.context, batch_id, caller, on_interrupt)

    def breaker(self, tool: str, policy: BreakerPolicy | None) -> Breaker:
        return self._breakers.get(tool) or self._breakers.setdefault(tool, Breaker(self.context, tool, policy))

    async def start(self) -> None:
        """Returns also when Redis is down: the worker then serves what it can, and recovers by itself."""
        self.loops.start("leases", self.context.leases.renew_forever)
        self.loops.start("signals", self.signals.receive_forever)
        self.loops.start("limits", self.limiter.purge_forever)
        self.loops.start("redis_timeouts", self.pipeline.watch_for_silence)
        self.loops.start("redis_maintenance", self.pipeline.server.maintain)
        with contextlib.suppress(StoreError):
            await self.pipeline.run("probe", [self.context.key("probe", "start")], parse=ignore)
            await wait_for_event(self.signals.connected, 2)
            await self._warn_of_eviction()

    async def flush(self, seconds: float) -> None:
        """Give a Redis that is away this long to come back and take the outcomes that only this worker knows."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.pipeline.flush()
                while self.context.outcomes:
                    log.warning("store.waiting", outcomes=len(self.context.outcomes))
                    self._is_back.clear()
                    await self._is_back.wait()
                    await self.pipeline.flush()

    async def close(self) -> None:
        await self.pipeline.flush()
        self.pipeline.on_change = lambda: None
        await self.pipeline.close()
        await self.loops.stop()
        await self.pipeline.server.close()

    def _catch_up(self) -> None:
        """A node is lost or back. Send again what it missed, and have every waiter look again."""
        self._changed_at = time.monotonic()
        self.context.outcomes.retry_all()
        self.context.leases.renew()
        self.context.events.retry_all()
        self.signals.notify_all()
        if not self.problem:
            self._is_back.set()
            spawn(self._warn_of_eviction())  # it may be another server now

    async def _warn_of_eviction(self) -> None:
        with contextlib.suppress(Exception):  # a hosted Redis may refuse to tell
            async with asyncio.timeout(2):
                for policy in await self.pipeline.server.eviction_policies() - {"noeviction"}:
                    risk = "Redis may evict keys, and a write whose key is lost can run twice"
                    log.warning("store.evicts", maxmemory_policy=policy, risk=risk, mend="set it to noeviction")
