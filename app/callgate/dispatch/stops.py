"""The ways in which a batch is stopped before its calls have ended, and what each open call is then told."""

from dataclasses import dataclass, replace

from callgate.model import Error, Kind

WORKER_LOST = Error(
    Kind.OUTCOME_UNKNOWN,
    "The worker running this batch was lost. Send the request again under its Idempotency-Key to finish it.",
    may_have_run=True,
)


@dataclass(frozen=True)
class Stop:
    error: Error
    write_error: Error | None = None
    """For a write whose attempt is running, if that is told something else."""
    batch_error: Error | None = None
    """For `done`. It tells a client that sending the request again will finish the job."""

    def error_for(self, *, is_writing: bool) -> Error:
        if not is_writing:
            return self.error
        return self.write_error or replace(self.error, message=f"{self.error.message} This write was already running.")


def deadline(ms: int) -> Stop:
    return Stop(Error(Kind.TIMEOUT, f"The batch's deadline of {ms} ms has passed."))


CANCELLED = Stop(Error(Kind.CANCELLED, "The batch was cancelled."))
SEALED = Stop(
    Error(Kind.CANCELLED, "The worker stood still for so long that its batch was given up."), WORKER_LOST, WORKER_LOST
)
SHUTDOWN = Stop(Error(Kind.CANCELLED, "The worker shut down before this call could finish."), WORKER_LOST, WORKER_LOST)
STORED = {"cancelled": CANCELLED, "sealed": SEALED}
