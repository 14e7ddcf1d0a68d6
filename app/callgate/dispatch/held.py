"""What a batch does about its calls that wait for approval."""

from collections.abc import Callable

from callgate import jsonio
from callgate.clock import Clock
from callgate.dispatch.keys import CallKey
from callgate.dispatch.observer import CallInfo
from callgate.model import Error, Event, Kind

_MARGIN_MS = 10_000
"""Outcomes are kept this much longer, so that many requests of one batch extend them once, and not once each."""


class HeldCalls:
    """Lists a batch's requests for approval, and keeps its keyed outcomes until those expire.

    The batch will be sent again after the decision. If a read's outcome had expired by then, it would run again, and
    could fill in other arguments than those that were approved.
    """

    __slots__ = ("_clock", "_keep_until", "_keys", "_publish", "approval_ids", "wait_ms")

    def __init__(self, wait_ms: int, clock: Clock, publish: Callable[[Event], None]) -> None:
        self.wait_ms = wait_ms
        """How long a call stays open for a decision."""
        self.approval_ids: dict[str, None] = {}
        """Of the calls that were answered `approval_required`, in order."""
        self._clock = clock
        self._publish = publish
        self._keys: list[CallKey] = []  # of the answered calls that may have an outcome
        self._keep_until = 0.0

    def announce_wait(self, call: CallInfo, approval_id: str) -> None:
        fields = {"id": call.id, "index": call.position, "name": call.tool, "approval_id": approval_id}
        self._publish(Event("approval", jsonio.dumps(fields)))

    def keep_outcomes_for(self, ms: int) -> None:
        """Those that there are, and those to come."""
        if (until := self._clock.now() + ms / 1000) > self._keep_until:
            self._keep_until = until + _MARGIN_MS / 1000
            for key in self._keys:
                self._keep(key)

    def call_answered(self, key: CallKey, error: Error | None) -> str | None:
        """Returns the id of the request that holds the call back, if one does."""
        if not error or error.may_have_run:
            self._keys.append(key)
            if self._keep_until:
                self._keep(key)
        if error and error.approval_id and error.kind is Kind.APPROVAL_REQUIRED:
            self.approval_ids[error.approval_id] = None
            return error.approval_id
        return None

    def batch_ended(self) -> None:
        """A key refers to its call's arguments, which a slow reader of the batch must not keep in memory."""
        self._keys = []

    def _keep(self, key: CallKey) -> None:
        key.keep_outcome(max(1, round((self._keep_until - self._clock.now()) * 1000)))
