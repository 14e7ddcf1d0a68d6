"""A worker's view of one tool's breaker, and of the pause that its backend may have asked for."""

import asyncio
import math
import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from callgate.config.policy import BreakerPolicy
from callgate.store.context import StoreContext
from callgate.store.leases import Lease
from callgate.store.pipeline import Reply

_FRESH_S = 0.1
_REFRESH_S = 0.05  # early, so that a busy tool never waits for it
_PROBING_RETRY_MS = 1000


class Verdict(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    NONE = "none"


@dataclass(slots=True)
class _Probe:
    token: str
    lease: Lease


@dataclass(slots=True)
class BreakerPermit:
    """Lets one attempt through."""

    changed: int = -1
    """The state in which it began."""
    probe: _Probe | None = None


class Breaker:
    def __init__(self, context: StoreContext, tool: str, policy: BreakerPolicy | None) -> None:
        self._context = context
        self._keys = [context.key("breaker", tool)]
        self._policy = policy
        self._changed = 0
        self._open_until: float | None = None
        self._probing_until = 0.0
        self._paused_until = 0.0
        self._successes = 0
        self._seen_at = self._asked_at = self._doubted_at = -math.inf
        self._asking: Reply | None = None
        context.signals.listen(self._keys[0], self._doubt)

    @property
    def is_open(self) -> bool:
        return self._policy is not None and self._open_until is not None

    @property
    def shut_ms(self) -> int:
        """How long calls will be turned away, as far as is known. 0 if one may go, if only as the probe."""
        if self._policy is None or self._open_until is None:
            return 0
        now = time.monotonic()
        if now < self._probing_until:
            return min(self._policy.cooldown_ms, _PROBING_RETRY_MS)
        return max(0, math.ceil((self._open_until - now) * 1000))

    @property
    def paused_ms(self) -> int:
        return max(0, math.ceil((self._paused_until - time.monotonic()) * 1000)) if self._paused_until else 0

    def refresh(self) -> None:
        """Ask Redis if the view is getting old. The question shares its trip with whatever the call asks next."""
        if self._asked_at < max(time.monotonic() - _REFRESH_S, self._doubted_at):
            self._report()

    async def catch_up(self) -> None:
        """Wait for the answer to `refresh`, if the view is too old to act on."""
        if self._asking and self._seen_at < max(time.monotonic() - _FRESH_S, self._doubted_at):
            await asyncio.wait([self._asking])

    async def let_through(self, ticket: BreakerPermit) -> bool:
        """Fill in the pass, taking the probe's place if need be. `settle` is due for it in any case."""
        if self.is_open and not self.shut_ms:
            token = self._context.leases.token()
            ticket.probe = _Probe(token, Lease(self._context.leases, lambda: self._probe(token, renew=True)))
            await asyncio.wait([reply := self._probe(token, renew=False)])
            if reply.exception() or reply.result()[0] == b"probe":  # without Redis, a cooldown just ends
                return True
            ticket.probe.lease.drop()
            ticket.probe = None
        ticket.changed = self._changed
        return not self.is_open

    def settle(self, ticket: BreakerPermit, verdict: Verdict) -> Reply | None:
        """Count an attempt. The reply, if there is one, starts with `opened` or `closed` when it had that effect."""
        if self._policy is None:
            return None
        if probe := ticket.probe:
            probe.lease.drop()
            self._doubt()
            return self._ask("breaker_probed", probe.token, verdict.value, self._policy.cooldown_ms)
        if verdict is Verdict.NONE or ticket.changed != self._changed:
            return None
        if verdict is Verdict.FAILURE:
            self._doubt()
            return self._report(failures=1)
        self._successes += 1
        if self._successes == 1:
            asyncio.get_running_loop().call_later(_REFRESH_S, self._report_successes)
        return None

    def pause(self, ms: int) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + ms / 1000)
        self._ask("breaker_pause", ms)

    def _doubt(self) -> None:
        self._doubted_at = time.monotonic()

    def _probe(self, token: str, *, renew: bool) -> Reply:
        return self._ask("breaker_probe", token, self._context.leases.length_ms, int(renew))

    def _report_successes(self) -> None:
        if self._successes:
            self._report()

    def _report(self, failures: int = 0) -> Reply:
        successes, self._successes = self._successes, 0
        if not (policy := self._policy) or not (successes or failures):
            return self._ask("breaker_read")
        terms = policy.failures, policy.failure_ratio, policy.window_ms, policy.cooldown_ms
        return self._ask("breaker_report", self._changed, successes, failures, *terms)

    def _ask(self, operation: str, *arguments: Any) -> Reply:
        asked_at = self._asked_at = time.monotonic()
        reply = self._asking = self._context.pipeline.run(operation, self._keys, *arguments)
        reply.add_done_callback(lambda _: self._learn(reply, asked_at))
        return reply

    def _learn(self, reply: Reply, asked_at: float) -> None:
        if reply is self._asking:
            self._asking = None
        if reply.exception():
            self._probing_until = 0.0
        elif asked_at >= self._seen_at:
            _, changed, shut_ms, probing_ms, paused_ms = reply.result()
            now = time.monotonic()
            if changed != self._changed:
                self._changed, self._successes = changed, 0
            self._seen_at = asked_at
            self._open_until = now + shut_ms / 1000 if shut_ms >= 0 else None
            self._probing_until = now + probing_ms / 1000
            if paused_ms:
                self._paused_until = max(self._paused_until, asked_at + paused_ms / 1000)
