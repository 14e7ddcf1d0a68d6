"""The `attempt` and `retry` events of a batch that asked for progress."""

from typing import TYPE_CHECKING, Any

from callgate import jsonio
from callgate.dispatch.observer import Observer
from callgate.dispatch.outbox import Outbox
from callgate.model import Error, Event

if TYPE_CHECKING:
    from callgate.dispatch.run import Run


class Progress(Observer):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def attempt_started(self, run: "Run") -> None:
        self._put("attempt", run, waited_for=run.step.waited_for)

    def retry_planned(self, run: "Run", error: Error, pause_ms: int) -> None:
        self._put("retry", run, error=error.fields() | {"attempts": len(run.attempts_ms)}, pause_ms=pause_ms)

    def _put(self, name: str, run: "Run", **more: Any) -> None:
        call = run.plan.call
        fields = {"id": call.id, "index": call.index, "name": call.name, "attempt": len(run.attempts_ms)}
        self._outbox.put(Event(name, jsonio.dumps(fields | {"at_ms": run.batch.elapsed_ms()} | more)), keep=False)
