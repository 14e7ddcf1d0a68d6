"""What the dispatcher tells about its work. Logs, metrics and traces each subscribe."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from callgate.model import Error, Result

if TYPE_CHECKING:
    from callgate.dispatch.batch import Batch
    from callgate.dispatch.run import Run


class Observer:
    """Each method is called on the event loop, on the way of a call: it must be quick, and must not raise."""

    def batch_opened(self, batch: "Batch") -> None: ...

    def calls_added(self, batch: "Batch", runs: "Sequence[Run]") -> None: ...

    def attempt_started(self, run: "Run") -> None: ...

    def retry_planned(self, run: "Run", error: Error, pause_ms: int) -> None: ...

    def breaker_changed(self, run: "Run", is_open: bool) -> None: ...

    def call_answered(self, run: "Run", result: Result) -> None: ...

    def batch_ended(self, batch: "Batch") -> None: ...

    def batch_sealed(self, batch_id: str, client: str, lost: Sequence[Result]) -> None:
        """This worker has answered for one that is gone."""
