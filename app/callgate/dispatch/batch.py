"""One batch: it takes calls until it is closed, starts each in its turn, and answers each once."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from callgate import jsonio
from callgate.dispatch import retention, stops
from callgate.dispatch.options import Options
from callgate.dispatch.order import Order, Step
from callgate.dispatch.outbox import Outbox
from callgate.dispatch.plan import Planner
from callgate.dispatch.progress import Progress
from callgate.dispatch.references import Results
from callgate.dispatch.run import Run
from callgate.dispatch.seats import Seats
from callgate.model import Call, Caller, Error, Event, Kind, Outcome, Refused, Result
from callgate.store.batch_log import BatchLog
from callgate.store.pipeline import Reply

if TYPE_CHECKING:
    from callgate.dispatch.dispatcher import Dispatcher

Summarise = Callable[[list[Result]], Mapping[str, Any]]


class Batch:
    def __init__(self, dispatcher: "Dispatcher", caller: Caller, options: Options) -> None:
        self.id = secrets.token_hex(16)
        self.caller = caller
        self.trace = caller.trace
        """Its own trace context: the caller's, until it is given a span."""
        self.options = options
        self.store = dispatcher.store
        self.lines = dispatcher.lines
        self.scrub = dispatcher.registry.scrub
        self.seats = Seats(options.max_concurrency, options.budget)
        self.results: list[Result] = []
        """In the order of their answers."""
        self.failed = 0
        self.has_ended = False
        self._loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[stops.Stop] = self._loop.create_future()
        self._dispatcher = dispatcher
        self._limits = dispatcher.registry.config.limits
        self._outbox = Outbox()
        self.observers = [*dispatcher.observers, Progress(self._outbox)] if options.progress else dispatcher.observers
        self._planner = Planner(dispatcher.registry.visible_to(caller.client), caller, key_by_index=not options.listed)
        self._order = Order(serial=options.max_concurrency == 1, at_once=options.listed)
        self._runs: dict[Step, Run] = {}
        self._referred = Results(self._limits)
        self._retention_ms: dict[str, int] = {}
        self._result_bytes = 0
        self._log: BatchLog | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._summarise: Summarise | None = None

    def start(self, calls: Sequence[Call]) -> None:
        """Raises OrderError, and has then done nothing."""
        runs, ready = self._plan(calls)
        if self.options.resumable:
            self._log = BatchLog(self.store.context, self.id, self.caller, lambda why: self.stop(stops.STORED[why]))
            self.store.batches.list_soon(self.id, self.caller.arrived)
        if (deadline_ms := self.options.deadline_ms) is not None:
            left_s = (deadline_ms - self.elapsed_ms()) / 1000
            self._deadline = self._loop.call_later(left_s, self.stop, stops.deadline(deadline_ms))
        self._outbox.open(self._log, lambda: self._dispatcher.forget(self))
        self._outbox.put(Event("accepted", jsonio.dumps({"batch_id": self.id})))
        for observer in self.observers:
            observer.batch_opened(self)
        self._take(runs, ready)

    def add(self, calls: Sequence[Call]) -> None:
        """Take more calls, which are ordered among themselves and after all earlier ones."""
        self._take(*self._plan(calls))

    def close(self, summarise: Summarise | None = None) -> None:
        """No more calls will come. `summarise` gives further fields for `done`."""
        if not self._is_closed:
            self._is_closed, self._summarise = True, summarise
            self._dispatcher.load -= 1
            self._end_if_answered()

    def events(self) -> AsyncIterator[list[Event]]:
        return self._outbox.events()

    def stop(self, stop: stops.Stop) -> None:
        """Answer every open call now. A running write is left to finish and to record its outcome."""
        if self.stopped.done():
            return
        self.stopped.set_result(stop)
        self._answer_stopped(list(self._runs.values()), stop)

    def elapsed_ms(self) -> float:
        return round((time.monotonic() - self.caller.arrived) * 10_000) / 10

    def prepare(self, run: Run) -> None:
        """Make a call whose turn has come ready to send. Raises `Refused`."""
        plan = run.plan
        if plan.refusal:
            raise Refused.because(plan.refusal)
        if (need := run.step.failed_need) is not None:
            raise Refused(Kind.DEPENDENCY_FAILED, f"Not run, because call {need[:200]!r}, which it needs, failed.")
        if plan.refers_to:
            self._planner.complete(plan, self._referred.fill(plan.arguments, plan.refers_to))

    async def make_sure_it_is_ours(self) -> None:
        """A worker that has stood still may wake up to a sealed batch, and must then start nothing."""
        if self._log and self._log.is_in_doubt:
            await self._log.save()
            await asyncio.sleep(0)  # if it was sealed, this task has just been cancelled

    def answer(self, run: Run, outcome: Outcome, *, recorded: Reply | None = None) -> None:
        """Only a call's first answer counts."""
        if run.step.is_answered:
            return
        result = self._result(run, self._within_bounds(outcome))
        ok = not result.outcome.error
        self.results.append(result)
        self.failed += not ok
        self._dispatcher.load -= 1
        self._outbox.put(Event("result", result.encode(), answers=result.call.index, ok=ok), after=recorded)
        for observer in self.observers:
            observer.call_answered(run, result)
        if ok and (keep_ms := self._retention_ms.get(run.step.id)):
            self._referred.put(run.step.id, outcome.result)
            run.key.keep(keep_ms)
        self._launch(self._order.answered(run.step, ok=ok))
        self._end_if_answered()

    def _plan(self, calls: Sequence[Call]) -> tuple[list[Run], list[Step]]:
        referable = {call.id for call in calls} if self.options.listed else ()
        runs = [Run(self, self._planner.plan(call, referable)) for call in calls]
        return runs, self._order.add([run.step for run in runs])

    def _take(self, runs: list[Run], ready: list[Step]) -> None:
        self._runs.update((run.step, run) for run in runs)
        self._retention_ms |= retention.spans_ms(runs)
        self._dispatcher.load += len(runs)
        if self._log:
            self._log.announce((run.plan.call, run.plan.key_digest) for run in runs)
            self._outbox.flush()
        for observer in self.observers:
            observer.calls_added(self, runs)
        if self.stopped.done():
            self._answer_stopped(runs, self.stopped.result())
        self._launch(ready)

    def _launch(self, steps: list[Step]) -> None:
        if not self.stopped.done():
            for step in steps:
                run = self._runs[step]
                run.task = self._loop.create_task(run.go())

    def _answer_stopped(self, runs: list[Run], stop: stops.Stop) -> None:
        for run in runs:
            if not run.step.is_answered:
                if run.task:
                    self._dispatcher.adopt(run.task)
                    if not run.is_writing:
                        run.task.cancel()
                self.answer(run, Outcome(error=run.plan.call.refusal or stop.error_for(is_writing=run.is_writing)))

    def _within_bounds(self, outcome: Outcome) -> Outcome:
        if outcome.error and not outcome.content:
            return outcome
        if self._result_bytes + outcome.size <= (limit := self._limits.max_batch_bytes):
            self._result_bytes += outcome.size
            return outcome
        message = f"The call ran, but the batch's results are over {limit} bytes. With a key, send it again alone."
        return Outcome(error=Error(Kind.INTERNAL, message, may_have_run=True))

    def _result(self, run: Run, outcome: Outcome) -> Result:
        if outcome.error and not run.replayed and run.may_have_run:
            outcome = replace(outcome, error=replace(outcome.error, may_have_run=True))
        now = self.elapsed_ms()
        spans = [[*span, now][:2] for span in run.attempts_ms]
        started = spans[0][0] if spans else now if run.ready_ms is None else run.ready_ms
        plan, took = run.plan, round((now - started) * 10) / 10
        cap = plan.tool.policy.max_result_chars if plan.tool else None
        return Result(plan.call, outcome, run.replayed, plan.key_digest, started, took, spans, run.step.waited_for, cap)

    def _end_if_answered(self) -> None:
        if self.has_ended or not self._is_closed or len(self.results) < len(self._runs):
            return
        if self._deadline:
            self._deadline.cancel()
        for run in self._runs.values() if self._retention_ms else ():
            if keep_ms := self._retention_ms.get(run.step.id):  # again, as referrers may have waited long
                run.key.keep(keep_ms)
        self._runs, self.has_ended = {}, True
        self._outbox.put(Event("done", jsonio.dumps(self._summary())))
        for observer in self.observers:
            observer.batch_ended(self)

    def _summary(self) -> dict[str, Any]:
        summary = {
            "batch_id": self.id,
            "succeeded": len(self.results) - self.failed,
            "failed": self.failed,
            "duration_ms": self.elapsed_ms(),
            "budget_left": self.seats.budget_left,
            **(self._summarise(self.results) if self._summarise else {}),
        }
        if self.stopped.done() and (error := self.stopped.result().batch_error):
            summary["error"] = error.fields()
        return summary
