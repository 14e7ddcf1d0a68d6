"""`verify`: ending the doubt about a write by looking it up at its backend. A step beside the way of a call.

    read the key ──> look the write up ──> compare-and-set on what was read

The key is read first, for two reasons. The verdict must not overwrite anything that happens during the lookup, such
as a late answer or an operator's decision. And a lookup that finds nothing proves something only if it began long
enough after the attempt ended, which the read measures by Redis's clock.
"""

import asyncio
import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Protocol

from callgate import jsonio
from callgate.dispatch import aborts
from callgate.dispatch.context import BatchContext
from callgate.dispatch.keys import CallKey
from callgate.dispatch.observer import CallInfo, LookupVerdict
from callgate.dispatch.order import Step
from callgate.dispatch.plan import Plan
from callgate.model import Call, Kind, Outcome, Refused, Result
from callgate.registry import Tool
from callgate.store import KeyRecord, Resolution, StoreError

_BY_LOOKUP = {"by": "verify"}


class Runner(Protocol):
    """A lookup is a call like any other, and takes the same way."""

    def start(self) -> None: ...

    def abort(self, reason: aborts.AbortReason) -> None: ...


NewRunner = Callable[[Plan, Step, BatchContext, Callable[[Any, Result, Any], None]], Runner]


async def run_beside(new_runner: NewRunner, plan: Plan, step: Step, context: BatchContext) -> Outcome:
    """Run a read that a call makes for its own purposes, and that its batch knows nothing of."""
    answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    runner = new_runner(plan, step, context, lambda _, result, __: answer.set_result(result.outcome))
    runner.start()
    try:
        return await asyncio.shield(answer)
    finally:
        runner.abort(aborts.CANCELLED)  # if the call that wanted it was aborted meanwhile


class NextStep(Enum):
    START_OVER = auto()
    """The doubt is gone, and the call is to take its way again: to run, or to meet whoever does."""


class Verifier:
    """Verifies the write of one call."""

    def __init__(self, plan: Plan, step: Step, info: CallInfo, context: BatchContext, new_runner: NewRunner) -> None:
        assert plan.tool is not None
        assert plan.tool.verification is not None
        assert plan.key_digest is not None
        self._plan = plan
        self._tool = plan.tool
        self._rule = plan.tool.verification
        self._digest = plan.key_digest
        self._step = step
        self._info = info
        self._context = context
        self._keys = context.worker.store.keys
        self._new_runner = new_runner

    async def verify(self, key: CallKey, *, is_own_doubt: bool, may_start_over: bool) -> Outcome | NextStep | None:
        """The write's success, or the advice to start over, or None if the doubt remains.

        A call whose own attempt is in doubt starts over only on the verdict "absent". A key that it merely finds
        free may have expired or been lost, which says nothing about that attempt.
        """
        with contextlib.suppress(StoreError, Refused):
            record = await self._keys.inspect(self._digest, with_result=False)
            if record and record.is_uncertain:
                if await self._judge(record, may_free=may_start_over) == "absent":
                    return NextStep.START_OVER
            elif may_start_over and not is_own_doubt:
                return NextStep.START_OVER
            # Whether this verdict stood or something else came first, the key now has the last word.
            if not await key.look(claim=False) and (stored := await key.wait_for_outcome()) and not stored.error:
                return stored
        return None

    async def _judge(self, record: KeyRecord, *, may_free: bool) -> LookupVerdict:
        """Make the lookup, and store its verdict unless the key has changed since `record`."""
        ended_ms_ago = record.read_at_ms - record.attempt_end_ms
        outcome = await self._look_up(is_write_running=ended_ms_ago < 0)
        result = jsonio.load_result(outcome.result)
        verdict: LookupVerdict = "inconclusive"
        if outcome.error:
            verdict = "failed"
        elif self._rule.is_found(result):
            verdict = "found"
            shown = outcome.result if self._context.planner.offers(self._rule.tool) else b"null"
            await self._keys.resolve(record, Resolution(shown, _BY_LOOKUP, self._tool.keep_ms, is_verified=True))
        elif may_free and ended_ms_ago >= self._rule.absent_after_ms and self._rule.is_absent(result):
            verdict = "absent"
            await self._keys.resolve(record, Resolution(None, _BY_LOOKUP, is_verified=True))
        self._context.observers.write_looked_up(self._info, verdict, outcome.error)
        return verdict

    async def _look_up(self, *, is_write_running: bool) -> Outcome:
        try:
            plan = self._plan_lookup(is_write_running)
        except Refused as refused:
            return Outcome(error=refused.error)
        semaphore, observers = self._context.semaphore.for_lookups(), self._context.worker.observers
        context = replace(self._context, semaphore=semaphore, observers=observers, progress=None)  # it sends no events
        return await run_beside(self._new_runner, plan, self._step, context)

    def _plan_lookup(self, is_write_running: bool) -> Plan:
        """It has no key, so it is never answered with an earlier result. Raises `Refused`."""
        tool, context, call = self._context.tools.get(self._rule.tool), self._context.caller.context, self._plan.call
        if not (tool and tool.policy.read_only):
            raise Refused(Kind.NOT_FOUND, "The tool that `verify` names is missing, or is not read-only.")
        if is_write_running and self._shares_slots_with(tool):
            tool = copy.copy(tool)
            tool.policy = tool.policy.model_copy(update={"max_wait_ms": 0})
        given = self._rule.lookup_arguments(self._plan.arguments, context, self._digest)
        arguments = tool.bind(tool.read_arguments(given), context)
        send = tool.prepare(arguments, context)
        return Plan(Call(call.id, call.index, tool.name), tool, arguments=arguments, send=send)

    def _shares_slots_with(self, lookup: Tool) -> bool:
        """A write that has timed out keeps its slots while the backend works, so a lookup could wait for itself."""
        backend = lookup.backend_settings
        has_slots = any(quota.max_concurrency for quota in (backend, *backend.per.values()))
        return has_slots and lookup.backend == self._tool.backend
