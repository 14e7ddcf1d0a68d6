"""Running one call in a task of its own, and ending it: by its outcome, or by an abort."""

import asyncio
from collections.abc import Callable

from callgate.dispatch import aborts
from callgate.dispatch.aborts import AbortReason
from callgate.dispatch.call import OpenCall
from callgate.dispatch.context import BatchContext
from callgate.dispatch.order import Step
from callgate.dispatch.plan import Plan
from callgate.dispatch.states import AbortAction, CallState
from callgate.dispatch.steps import take_steps
from callgate.dispatch.verify import take_steps_and_verify
from callgate.model import Error, Kind, Outcome, Refused, Result
from callgate.tasks import report_crash, spawn

_CRASHED = Error(Kind.INTERNAL, "The gateway failed while handling this call.")

OnAnswer = Callable[[OpenCall, Result, "asyncio.Future[None] | None"], None]
"""Is given a call's one result, and the change to its key that must be stored before anyone sees that result."""


class CallRunner:
    """Takes one call to its answer. However the call ends, its key is left true to what happened."""

    def __init__(self, plan: Plan, step: Step, context: BatchContext, on_answer: OnAnswer) -> None:
        self.call = OpenCall(plan, step, context, _run_beside)
        self._on_answer = on_answer
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self.call.status.move_to(CallState.READY)
        self._task = asyncio.get_running_loop().create_task(self._run())

    def abort(self, reason: AbortReason) -> None:
        """Answer the call now, unless it has its answer."""
        call, action = self.call, self.call.status.abort_action
        if action is AbortAction.DROP:
            if self._task:
                self._task.cancel()
            if call.attempt:
                call.attempt.abandon()
            self._finish(Outcome(error=call.plan.call.refusal or reason.error))
        elif action is AbortAction.DETACH:
            assert self._task is not None
            assert call.attempt is not None
            call.status.move_to(CallState.DETACHED)
            call.attempt.detach()
            call.context.worker.load.add_task(self._task)
            self._answer(call.result(Outcome(error=reason.running_write_error)), None)

    async def _run(self) -> None:
        call, tool = self.call, self.call.plan.tool
        call.ready_ms = call.context.elapsed_ms()
        try:
            outcome = await (take_steps_and_verify if tool and tool.verification else take_steps)(call)
        except Refused as refused:
            outcome = Outcome(error=refused.error)
        except Exception:
            report_crash("call", batch_id=call.info.batch.id)
            outcome = Outcome(error=_CRASHED)
        self._finish(outcome)

    def _finish(self, outcome: Outcome) -> None:
        """Give back what the call holds, record its outcome or release its key, and answer it."""
        call = self.call
        if call.is_prepared:
            call.admission.release()
        result = call.result(call.conclude_job(outcome) if call.conclude_job else outcome)
        stored = call.leave_key(result.outcome)
        if call.approval:
            stored = spawn(_all_done(stored, call.leave_approval()))
        if call.status.state is not CallState.ANSWERED:
            call.status.move_to(CallState.ANSWERED)
            self._answer(result, stored)

    def _answer(self, result: Result, key_change: asyncio.Future[None] | None) -> None:
        if self.call.progress:
            self.call.progress.close()
        self._on_answer(self.call, result, key_change)


async def _run_beside(plan: Plan, step: Step, context: BatchContext) -> Outcome:
    answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    runner = CallRunner(plan, step, context, lambda _, result, __: answer.set_result(result.outcome))
    runner.start()
    try:
        return await asyncio.shield(answer)
    finally:
        runner.abort(aborts.CANCELLED)  # if the call that wanted it was aborted meanwhile


async def _all_done(*changes: asyncio.Future[None] | None) -> None:
    if pending := [change for change in changes if change]:
        await asyncio.wait(pending)
