"""The way of one call, from its turn in the batch to its answer. `CallRunner._steps` is all of it on one screen."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from callgate.backends.base import Attempt
from callgate.dispatch import retry
from callgate.dispatch.aborts import AbortReason
from callgate.dispatch.admission import Admission, StartOver
from callgate.dispatch.approval import ApprovalStep, held_back
from callgate.dispatch.attempt import RunningAttempt, time_limits
from callgate.dispatch.context import BatchContext
from callgate.dispatch.jobs import JobFollower, JobKey
from callgate.dispatch.keys import CallKey, open_key
from callgate.dispatch.observer import CallInfo
from callgate.dispatch.order import Step
from callgate.dispatch.plan import Plan
from callgate.dispatch.states import AbortAction, CallState, CallStatus, KeyAction
from callgate.dispatch.verify import NextStep, Verifier
from callgate.model import Error, JobState, Kind, Outcome, Refused, Result
from callgate.registry import Tool
from callgate.store import StoreError
from callgate.tasks import report_crash, spawn

_MAX_MESSAGE_CHARS = 4000
_CLAIM_LAPSED = "The worker was held up for longer than its claim on this write, which was not run. Send it again."
_CRASHED = Error(Kind.INTERNAL, "The gateway failed while handling this call.")

OnAnswer = Callable[["CallRunner", Result, "asyncio.Future[None] | None"], None]
"""Is given a call's one result, and the change to its key that must be stored before anyone sees that result."""


async def _all_done(*changes: asyncio.Future[None] | None) -> None:
    if pending := [change for change in changes if change]:
        await asyncio.wait(pending)


class CallRunner:
    """Takes one call to its answer. However the call ends, its key is left true to what happened."""

    _admission: Admission
    """Set once the call has been prepared."""
    _approval: ApprovalStep | None = None
    """Set then too, if the call needs approval."""

    def __init__(self, plan: Plan, step: Step, context: BatchContext, on_answer: OnAnswer) -> None:
        self.plan = plan
        self.step = step
        self.info = CallInfo.of(context.info, plan.call, plan.tool, plan.key_digest)
        self.key = CallKey()
        self._context = context
        self._on_answer = on_answer
        self._status = CallStatus(is_write=bool(plan.tool and plan.tool.keeps_doubt))
        self._task: asyncio.Task[None] | None = None
        self._is_prepared = self._is_replay = self._batch_lease_was_live = False
        self._attempt: RunningAttempt | None = None
        self._ready_ms: float | None = None
        self._attempts_ms: list[list[float]] = []  # the start of each attempt and, once it is over, its end
        self._random_key: str | None = None
        self._follower: JobFollower | None = None
        self._progress = context.progress.of_call(plan) if context.progress else None

    def start(self) -> None:
        self._status.move_to(CallState.READY)
        self._task = asyncio.get_running_loop().create_task(self._run())

    def abort(self, reason: AbortReason) -> None:
        """Answer the call now, unless it has its answer."""
        action = self._status.abort_action
        if action is AbortAction.DROP:
            if self._task:
                self._task.cancel()
            if self._attempt:
                self._attempt.abandon()
            self._finish(Outcome(error=self.plan.call.refusal or reason.error))
        elif action is AbortAction.DETACH:
            assert self._task is not None
            assert self._attempt is not None
            self._status.move_to(CallState.DETACHED)
            self._attempt.detach()
            self._context.worker.load.add_task(self._task)
            self._answer(self._result(Outcome(error=reason.running_write_error)), None)

    # The way of a call

    async def _run(self) -> None:
        self._ready_ms = self._context.elapsed_ms()
        try:
            outcome = await (
                self._verified_steps() if self.plan.tool and self.plan.tool.verification else self._steps()
            )
        except Refused as refused:
            outcome = Outcome(error=refused.error)
        except Exception:
            report_crash("call", batch_id=self.info.batch.id)
            outcome = Outcome(error=_CRASHED)
        self._finish(outcome)

    async def _steps(self) -> Outcome:
        """Each step may raise `Refused`, which ends the call."""
        if refusal := self._prepare():
            return await self._refuse(refusal)
        while True:
            if stored := await self._replay():
                return await self._follow_job(stored) if stored.job else stored
            if self._approval and not await self._approval.reserve(self._status, self._admission.release):
                continue
            try:
                await self._admit()
                await self._claim()
                await self._confirm()
            except StartOver:
                self._admission.release()
                self.key.release()
                self._status.move_to(CallState.READY)
            else:
                outcome = await self._attempt_with_retries()
                return await self._follow_job(outcome) if outcome.job else outcome

    def _finish(self, outcome: Outcome) -> None:
        """Give back what the call holds, record its outcome or release its key, and answer it."""
        if self._is_prepared:
            self._admission.release()
        result = self._result(self._follower.conclude(outcome) if self._follower else outcome)
        stored = self._leave_key(result.outcome)
        if self._approval:
            stored = spawn(_all_done(stored, self._leave_approval()))
        if self._status.state is not CallState.ANSWERED:
            self._status.move_to(CallState.ANSWERED)
            self._answer(result, stored)

    def _answer(self, result: Result, key_change: asyncio.Future[None] | None) -> None:
        if self._progress:
            self._progress.close()
        self._on_answer(self, result, key_change)

    def _leave_key(self, outcome: Outcome) -> asyncio.Future[None] | None:
        attempt, self._attempt = self._attempt, None  # it would keep the outcome in memory
        if self._status.key_action is KeyAction.RELEASE:
            return self.key.release(outcome.error)
        return self.key.record(outcome, attempt.unfinished_work if attempt and outcome.error else None)

    def _leave_approval(self) -> asyncio.Future[None] | None:
        may_have_run = bool(self._attempts_ms) and self._status.may_have_run
        return self._approval.release(may_have_run=may_have_run) if self._approval else None

    # The way of a call whose tool has `verify`

    async def _verified_steps(self) -> Outcome:
        """The steps, and a lookup if they end in doubt. If that frees the key, both are taken a second time."""
        for may_start_over in True, False:
            try:
                outcome = await self._steps()
            except Refused as refused:
                outcome = Outcome(error=refused.error)
            if not self._is_in_doubt(outcome):
                break
            if isinstance(verified := await self._verify(outcome, may_start_over), Outcome):
                return verified
            self._become_a_resend()
        return outcome

    def _is_in_doubt(self, outcome: Outcome) -> bool:
        """Whether the key is uncertain, by this call's attempt or as it was found, and a caller still waits."""
        if not (outcome.error and self._is_prepared and self.plan.key_digest) or self._status.is_answered:
            return False
        if self._follower or (outcome.job and outcome.job.state is not JobState.LOST):
            return False
        was_found_so = self._is_replay or outcome.error.kind is Kind.OUTCOME_UNKNOWN
        return was_found_so or self._status.key_action is KeyAction.RECORD

    async def _verify(self, doubt: Outcome, may_start_over: bool) -> Outcome | NextStep:
        is_own_doubt = self._status.key_action is KeyAction.RECORD
        if is_own_doubt and not await self._record_doubt(doubt):
            return doubt
        was_replay, self._is_replay = self._is_replay, False  # an abort during the lookup is no replay
        verifier = Verifier(self.plan, self.step, self.info, self._context, CallRunner)
        found = await verifier.verify(self.key, is_own_doubt=is_own_doubt, may_start_over=may_start_over)
        if found is not NextStep.START_OVER:
            self._is_replay = not is_own_doubt if found else was_replay
        return found or doubt

    async def _record_doubt(self, outcome: Outcome) -> bool:
        """Before the lookup, so that the doubt survives this worker. Returns whether the store has it."""
        stored = self._leave_key(self._result(outcome).outcome)
        self._leave_approval()
        self._become_a_resend()
        assert stored is not None
        try:
            await asyncio.shield(stored)
        except StoreError:
            return False
        return True

    def _become_a_resend(self) -> None:
        """From here on, the call stands to its key as a later one would: it holds nothing, and has met another run."""
        self._admission.release()
        self._admission.start_over()
        self._status = CallStatus(is_write=True)
        self._status.move_to(CallState.READY)
        self._status.met_another_run = True
        self._open_key()

    # The steps

    def _prepare(self) -> Error | None:
        """Fill in references, and open the key. Returns why the call is not to run, if another call is the reason."""
        if self._is_prepared:
            return None
        plan, context = self.plan, self._context
        if self.step.held_by and not self.step.is_doomed:
            plan.call.skip = held_back(self.step.held_by)
        refusal = context.planner.complete(plan, self.step.failed_need)
        if plan.key_digest != self.info.key_digest:
            self.info = self.info._replace(key_digest=plan.key_digest)
        self._open_key()
        if not refusal:
            self._admission, self._is_prepared = Admission(plan, self.step.rank, context), True
            if self._tool.needs_approval(plan.arguments):
                self._approval = ApprovalStep(plan, self.info, context)
        return refusal

    def _open_key(self) -> None:
        context = self._context
        new_key = JobKey if self.plan.key_digest and self._tool.policy.job else open_key
        self.key = new_key(self.plan, self._status, context.worker.store, context.caller, context.info.id)

    async def _refuse(self, refusal: Error) -> Outcome:
        """A write may have run in an earlier request, so it is never answered "not run" without a look at its key."""
        stored = await self.key.peek()
        self._is_replay = stored is not None
        return stored or Outcome(error=refusal)

    async def _replay(self) -> Outcome | None:
        """The outcome of another call under the same key, waited for if need be. None if this call is to run.

        A replay needs no budget, no slot and no healthy backend, so the key is looked at first. If nothing is in the
        call's way, the same round trip claims the key. Not so for an audited call: it may yet have to give the key
        back and queue, and the trail would then show a start that was none. Nor for one that needs approval first.
        """
        may_claim = not (self._tool.policy.audit or self._approval)
        while True:
            self._admission.enqueue()
            if await self.key.look(claim=may_claim and self._admission.is_clear):
                return None
            self._admission.release()
            self._status.move_to(CallState.WAITING_FOR_DUPLICATE)
            if stored := await self.key.wait_for_outcome():
                self._is_replay = True
                return stored
            self._status.move_to(CallState.READY)

    async def _admit(self) -> None:
        """Get a slot of the batch and room under all limits. A call that has to wait does so without its key."""
        self._status.move_to(CallState.ADMITTING)
        try:
            await self._admission.acquire(before_waiting=self._let_go_of_key)
        except Refused:
            self._admission.release()
            if self.key.is_claimed or await self.key.look(claim=False):
                raise
            raise StartOver from None  # a duplicate has run meanwhile, and its outcome is better than a refusal

    def _let_go_of_key(self) -> None:
        self.key.release()
        self.key.on_claimed_elsewhere(self._admission.interrupt)

    async def _claim(self) -> None:
        if not (self.key.is_claimed or await self.key.look(claim=True, announce=self._admission.has_limits)):
            raise StartOver

    async def _confirm(self) -> None:
        """The worker may have been paused at any `await` so far, so check that all it was granted still holds."""
        if (log := self._context.log) and log.has_lapsed:
            # In a task of its own: finding the batch cancelled or finalized aborts this one.
            await asyncio.shield(spawn(log.save()))
        await self._admission.confirm()
        if not self._allows_sending:
            raise Refused(Kind.TRANSIENT, _CLAIM_LAPSED)

    async def _attempt_with_retries(self) -> Outcome:
        while True:
            outcome = await self._attempt_once()
            if not outcome.error or (pause_ms := self._pause_before_retry(outcome.error)) is None:
                return outcome
            self._status.move_to(CallState.BACKING_OFF)
            self._context.observers.retry_planned(self.info, len(self._attempts_ms), outcome.error, pause_ms)
            await self._context.worker.clock.sleep(pause_ms / 1000)
            try:
                await self._admit_retry()
            except Refused:
                return outcome  # the backend's own error says more than the reason for not trying again

    async def _admit_retry(self) -> None:
        """Unlike the first attempt, a retry keeps the key while it waits."""
        self._status.move_to(CallState.ADMITTING)
        self._admission.start_over()
        while True:
            try:
                self._admission.enqueue()
                await self._admission.acquire()
                return await self._confirm()
            except StartOver:
                self._admission.release()

    async def _attempt_once(self) -> Outcome:
        context, tool, number = self._context, self._tool, len(self._attempts_ms) + 1
        assert self.plan.send is not None
        self._status.move_to(CallState.STARTING)
        self._attempts_ms.append(span := [context.elapsed_ms()])
        context.observers.attempt_started(self.info, number, span[0], self._ready_ms or 0, self.step.waited_for)

        trace, permit = context.observers.trace_of_call(self.info), self._admission.begin_attempt()
        terms = Attempt(number, tool.policy, self._backend_key(), trace, context.caller.client.name)
        if self._progress:
            terms.report_progress = self._progress.report
        attempt = self._attempt = RunningAttempt(
            terms,
            time_limits(tool, self.plan.timeout_ms, holds_limits=permit is not None),
            permit,
            self._admission.hand_over_memory(),
            context.worker,
            self._mark_sent,
            partial(self._record_late_answer, self.key),
        )
        self._batch_lease_was_live = not (context.log and context.log.has_lapsed)
        outcome = await attempt.start(self.plan.send)

        span.append(context.elapsed_ms())
        context.caller.account.budget.note_result(tool.name, outcome.size)
        if error := outcome.error:
            outcome = self._scrubbed(outcome)
        self._status.end_attempt(
            succeeded=not error or outcome.job is not None, may_have_run=not error or error.may_have_run
        )
        self._admission.end_attempt(attempt.verdict, retry.tool_pause_ms(error, tool.policy), self._note_breaker)
        return outcome

    async def _follow_job(self, outcome: Outcome) -> Outcome:
        """Poll a job that is running, unless the call was aborted while it submitted it. A resend then does."""
        job = outcome.job
        if not (job and job.is_running and self._tool.policy.job) or self._status.is_answered:
            return outcome
        self._status.move_to(CallState.POLLING)
        self._attempt = None
        self._leave_approval()
        self._follower = JobFollower(job, self.plan, self.step, self.info, self.key, self._context, CallRunner)
        return await self._follower.follow(self._progress, is_resumed=self._is_replay)

    def _mark_sent(self) -> bool:
        """The last check, just before the first byte. Connecting may have taken long, and the worker been paused."""
        batch_lease_ran_out = self._batch_lease_was_live and self._context.log and self._context.log.has_lapsed
        if self._status.state is not CallState.STARTING or batch_lease_ran_out or not self._allows_sending:
            return False
        self._status.move_to(CallState.SENT)
        return True

    def _record_late_answer(self, key: CallKey, outcome: Outcome) -> None:
        key.record_late_answer(self._scrubbed(outcome))
        self._context.observers.late_answer(self.info, outcome.error)

    # What the steps need

    @property
    def _tool(self) -> Tool:
        assert self.plan.tool is not None
        return self.plan.tool

    @property
    def _allows_sending(self) -> bool:
        """Whether its claim on the key and its reservation of an approval still stand, as far as it has them."""
        return self.key.allows_sending and (not self._approval or self._approval.allows_sending)

    def _scrubbed(self, outcome: Outcome) -> Outcome:
        """A backend's error without the configuration's secrets and the call's redacted values."""
        if outcome.error and (redaction := self.plan.redaction()):
            outcome = redaction.scrub_failure(outcome)
        if not (error := outcome.error):
            return outcome
        return replace(outcome, error=replace(error, message=self._context.scrub(error.message)[:_MAX_MESSAGE_CHARS]))

    def _pause_before_retry(self, error: Error) -> int | None:
        if self._status.is_answered or self._context.semaphore.budget.left == 0:
            return None
        tool, chance = self._tool, self._context.worker.clock.random()
        return retry.pause_ms(error, len(self._attempts_ms), tool.policy, is_write=tool.is_write, chance=chance)

    def _backend_key(self) -> str | None:
        """A backend that dedupes needs the same key on each attempt, even if the call has none."""
        if self._tool.policy.backend_dedupes and not self.plan.key_digest:
            self._random_key = self._random_key or secrets.token_hex(32)
        return self.plan.key_digest or self._random_key

    def _note_breaker(self, is_open: bool) -> None:
        self._context.observers.breaker_changed(self.info, is_open)

    def _result(self, outcome: Outcome) -> Result:
        if outcome.error and outcome.error.kind is Kind.SCHEMA and (redaction := self.plan.redaction()):
            outcome = redaction.scrub_failure(outcome)
        if outcome.error and not self._is_replay and self._status.may_have_run:
            outcome = replace(outcome, error=replace(outcome.error, may_have_run=True))
        plan, now = self.plan, self._context.elapsed_ms()
        spans = [[*span, now][:2] for span in self._attempts_ms]
        started = spans[0][0] if spans else now if self._ready_ms is None else self._ready_ms
        return Result(
            plan.call,
            outcome,
            self._is_replay,
            plan.key_digest,
            started,
            round((now - started) * 10) / 10,
            spans,
            self.step.waited_for,
            plan.tool.policy.max_result_chars if plan.tool else None,
        )
