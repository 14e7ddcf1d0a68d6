"""The way of one call, from its turn to its answer:

read its key → admission (budget, breaker, limits) → claim its key → attempt → retry or record → answer
"""

import asyncio
import random
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import structlog

from callgate.backends.base import Attempt
from callgate.dispatch import retry
from callgate.dispatch.admission import Admission
from callgate.dispatch.attempt import make_attempt
from callgate.dispatch.keys import Key, NoKey, fingerprint
from callgate.dispatch.plan import Plan
from callgate.dispatch.quotas import limits_of, resource_limit
from callgate.model import Error, Kind, Outcome, Refused
from callgate.registry import Tool
from callgate.store.keys import Claim, Terms
from callgate.store.pipeline import Reply

if TYPE_CHECKING:
    from callgate.dispatch.batch import Batch

_MAX_MESSAGE_CHARS = 4000
_LEASE_LOST = "The worker was held up for longer than its claim on this write, which was not run. Send it again."
_BROKEN = Error(Kind.INTERNAL, "The gateway failed while handling this call.")
_ABANDONED = Error(
    Kind.OUTCOME_UNKNOWN, "The worker shut down while this write was running. Check before repeating it."
)

log = structlog.get_logger()


class Run:
    def __init__(self, batch: "Batch", plan: Plan) -> None:
        self.batch = batch
        self.plan = plan
        self.step = plan.step()
        self.key: NoKey = NoKey()
        self.trace: Mapping[str, str] = batch.caller.trace
        """The trace context that its backend is sent."""
        self.ready_ms: float | None = None
        self.attempts_ms: list[list[float]] = []
        """The start of each attempt and, once it is over, its end."""
        self.replayed = False
        self.task: asyncio.Task[None] | None = None
        self._acted = False  # whether a finished attempt may have run
        self._stand_in_key: str | None = None

    @property
    def is_attempting(self) -> bool:
        return bool(self.attempts_ms) and len(self.attempts_ms[-1]) == 1

    @property
    def is_writing(self) -> bool:
        return self.is_attempting and self._tool.is_write

    @property
    def may_have_run(self) -> bool:
        return self._acted or self.is_attempting or self.key.met_another

    async def go(self) -> None:
        """Take the call to its answer. However it is stopped, its key is left true to what happened."""
        self.ready_ms = self.batch.elapsed_ms()
        try:
            outcome = await self._outcome()
        except Refused as refused:
            outcome = Outcome(error=refused.error)
        except asyncio.CancelledError:  # whoever stopped the call has answered it
            self._settle_key(Outcome(error=_ABANDONED))
            raise
        except Exception:
            log.exception("dispatch.crash", batch_id=self.batch.id)
            outcome = Outcome(error=_BROKEN)
        self.batch.answer(self, outcome, recorded=self._settle_key(outcome))

    async def _outcome(self) -> Outcome:
        self.batch.prepare(self)
        self.key = self._key()
        admission = self._admission()
        try:
            while not await self._admit_and_claim(admission):
                if shared := await self.key.shared_outcome():
                    self.replayed = True
                    return shared
            while True:
                outcome = await self._attempt(admission)
                if not (outcome.error and await self._pause_for_retry(outcome.error)):
                    return outcome
                admission = self._admission()
                if not await self._admit_again(admission):
                    return outcome
        finally:
            admission.withdraw()

    async def _admit_and_claim(self, admission: Admission) -> bool:
        """False if the call has to look at its key again. It then holds nothing."""
        key, is_clear = self.key, admission.apply()
        if admission.has_limits:
            key.tell_of_rivals(admission.interrupt)
        try:
            # A call that would wait or be refused reads its key first, as a replay owes nobody anything.
            if (is_clear or await key.is_free()) and await admission.granted() and await key.claim():  # noqa: SIM102
                if await self._confirmed(admission):
                    return True
        except Refused:
            admission.withdraw()
            if await key.is_free():
                raise
        admission.withdraw()
        key.release()
        return False

    async def _admit_again(self, admission: Admission) -> bool:
        """False if the retry is refused. The call then ends with its last real error."""
        try:
            while True:
                admission.apply()
                if await admission.granted() and await self._confirmed(admission):
                    return True
                admission.withdraw()
        except Refused:
            return False

    async def _confirmed(self, admission: Admission) -> bool:
        """The worker may have stood still at any `await` so far. Nothing is awaited between this and the attempt."""
        if not await admission.confirmed():
            return False
        await self.batch.make_sure_it_is_ours()
        if not self.key.is_held:
            raise Refused(Kind.TRANSIENT, _LEASE_LOST)
        return True

    async def _attempt(self, admission: Admission) -> Outcome:
        batch, policy, send = self.batch, self._tool.policy, self.plan.send
        assert send is not None
        hold = admission.begin()
        self.attempts_ms.append(span := [batch.elapsed_ms()])
        for observer in batch.observers:
            observer.attempt_started(self)
        attempt = Attempt(len(self.attempts_ms), policy, self._backend_key(), self.trace)
        outcome = await make_attempt(send, attempt, self._timeout_ms, hold)
        span.append(batch.elapsed_ms())
        if error := outcome.error:
            self._acted |= error.may_have_run
            outcome.error = replace(error, message=batch.scrub(error.message)[:_MAX_MESSAGE_CHARS])
        verdict = retry.verdict(error, timeout_shortened=self._timeout_ms < policy.timeout_ms)
        if reply := admission.end(verdict, retry.tool_pause_ms(error, policy)):
            reply.add_done_callback(self._note_breaker)
        return outcome

    async def _pause_for_retry(self, error: Error) -> bool:
        """False if there is to be no retry."""
        tool, attempts = self._tool, len(self.attempts_ms)
        pause_ms = retry.pause_ms(error, attempts, tool.policy, is_write=tool.is_write, chance=random.random())
        if pause_ms is None or self.step.is_answered or self.batch.seats.budget_left == 0:
            return False
        for observer in self.batch.observers:
            observer.retry_planned(self, error, pause_ms)
        await asyncio.sleep(pause_ms / 1000)
        return True

    def _settle_key(self, outcome: Outcome) -> Reply | None:
        """Keep `ok`, and any error of a write that may have run. After anything else the key is free again."""
        if self.attempts_ms and not outcome.error:
            return self.key.record(outcome)
        if outcome.error and (self._acted or self.is_attempting) and self._tool.is_write:
            return self.key.record(replace(outcome, error=replace(outcome.error, may_have_run=True)))
        return self.key.release()

    @property
    def _tool(self) -> Tool:
        assert self.plan.tool is not None
        return self.plan.tool

    @property
    def _timeout_ms(self) -> int:
        return self.plan.call.timeout_ms or self._tool.policy.timeout_ms

    def _key(self) -> NoKey:
        if not (digest := self.plan.key_digest):
            return self.key
        tool, shared, client = self._tool, self.batch.store.context, self.batch.caller.client.name
        keep_ms = max(1, round(tool.policy.idempotency_ttl_s * 1000))
        timeout_ms = self._timeout_ms
        terms = Terms(
            digest, fingerprint(self.plan.arguments), tool.name, client, not tool.is_write, timeout_ms, keep_ms
        )
        return Key(Claim(shared, terms), shared.signals, tool, timeout_ms)

    def _admission(self) -> Admission:
        batch, tool, resource = self.batch, self._tool, self.plan.resource
        limits = limits_of(tool, batch.store.limiter)
        if resource is not None and not tool.policy.read_only:
            limits = resource_limit(tool, resource, batch.store.limiter), *limits
        needs_store = tool.is_write and (resource is not None or self.plan.key_digest is not None)
        return Admission(tool, limits, batch.seats, self.step.rank, batch.store, batch.lines, needs_store)

    def _backend_key(self) -> str | None:
        if self._tool.policy.backend_dedupes and not self.plan.key_digest:
            self._stand_in_key = self._stand_in_key or secrets.token_hex(32)
        return self.plan.key_digest or self._stand_in_key

    def _note_breaker(self, reply: Reply) -> None:
        if not reply.exception() and (news := reply.result()[0]) in (b"opened", b"closed"):
            for observer in self.batch.observers:
                observer.breaker_changed(self, is_open=news == b"opened")
