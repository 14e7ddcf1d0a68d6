"""The states of one call, and all that follows from them. No I/O and no clock.

Theory of operation
===================

Three questions come up whenever a call ends, and a wrong answer to any of them breaks a promise:

1. May the tool have acted? The caller is told, as `may_have_run`.
2. The batch is being cancelled, or is past its deadline: what is to be done with this call?
3. What becomes of the call's idempotency key?

A call can end at any `await`, so the answers must not depend on where its code happens to be. They are functions of
the `CallStatus` here, and each step (`steps.py`) moves that status before each wait.

The states
----------

    BLOCKED ──> READY <──> WAITING_FOR_DUPLICATE
                 │ ^
                 v │
               ADMITTING <── BACKING_OFF
                 │                ^
                 v                │
               STARTING ──────> ATTEMPTED ──> POLLING <── WAITING_FOR_DUPLICATE
                 │                ^
                 v                │
               SENT ──────────────┘
                 │
                 v
               DETACHED                      Every state leads to ANSWERED, which is final.

The line that matters most runs between STARTING and SENT. An attempt that is STARTING is connecting, or waiting for a
thread. It has done nothing, and it can still be stopped for certain, because its backend must ask just before it
writes the first byte or enters the function (`Attempt.mark_sent`). Once it is SENT, nothing can call it back.

May it have run?
----------------

Yes while an attempt is SENT. Once the attempt has ended, the backend says: a refusal can prove that nothing was done,
but a timeout or a lost connection cannot. Uncertainty outlives the attempt, so the status remembers it. It also
remembers meeting another call under the same key, since the caller cannot tell the two apart.

Aborting
--------

An abort answers the call at once, in every state. Nearly always the call is then dropped. The exception is a write
that is SENT: its outcome is worth more than ever, because the caller has just been told that it may have run. The call
is DETACHED from its caller and goes on until the attempt ends, to record the outcome under its key.

The key
-------

A key exists to stop a second run, so it keeps the outcome whenever a second run would be wrong: after a success, and
after any failure of a write that may have run. After every other failure it is released, and a resend runs the call.

Jobs
----

A call is POLLING once its backend has accepted it as a job, or once it has found such a job under its key. It has run,
so it never goes back to an attempt. The job's handle is in the key, where a resend finds it, so an abort simply drops
the call. Whenever it ends, the key records what is known of the job by then. `jobs.py` has the polling.

What is not here
----------------

An attempt can outlive its call: it keeps its limits until the backend is done, and a write that has timed out may yet
get a late answer. The call is ANSWERED by then, and `attempt.py` has those rules.
"""

from enum import Enum, IntEnum, auto


class CallState(IntEnum):
    BLOCKED = auto()
    """Waiting for other calls of its batch."""
    READY = auto()
    """Its turn has come, and it is looking at its key or getting its approval. It holds nothing while it waits."""
    WAITING_FOR_DUPLICATE = auto()
    """Another call has its key. It holds nothing."""
    ADMITTING = auto()
    """Getting a slot of its batch, room under its limits, its key and the breaker's consent."""
    STARTING = auto()
    """An attempt has begun, but has sent nothing."""
    SENT = auto()
    """The attempt's first byte has been written, or its function entered."""
    ATTEMPTED = auto()
    """The attempt has ended or timed out, and the call is about to be retried or answered."""
    BACKING_OFF = auto()
    """Pausing before the next attempt. It holds its key and nothing else."""
    POLLING = auto()
    """Following a job that the backend has accepted. Between polls it holds nothing."""
    DETACHED = auto()
    """Answered by an abort while its write was SENT, and still waiting for that write."""
    ANSWERED = auto()


class AbortAction(Enum):
    NOTHING = auto()
    DROP = auto()
    DETACH = auto()


class KeyAction(Enum):
    RECORD = auto()
    RELEASE = auto()


class IllegalTransition(Exception):
    """A fault of the gateway itself."""


TRANSITIONS: dict[CallState, tuple[CallState, ...]] = {
    CallState.BLOCKED: (CallState.READY, CallState.ANSWERED),
    CallState.READY: (CallState.ADMITTING, CallState.WAITING_FOR_DUPLICATE, CallState.ANSWERED),
    CallState.WAITING_FOR_DUPLICATE: (CallState.READY, CallState.POLLING, CallState.ANSWERED),
    CallState.ADMITTING: (CallState.STARTING, CallState.READY, CallState.ANSWERED),
    CallState.STARTING: (CallState.SENT, CallState.ATTEMPTED, CallState.ANSWERED),
    CallState.SENT: (CallState.ATTEMPTED, CallState.DETACHED, CallState.ANSWERED),
    CallState.ATTEMPTED: (CallState.ANSWERED, CallState.BACKING_OFF, CallState.POLLING),
    CallState.BACKING_OFF: (CallState.ADMITTING, CallState.ANSWERED),
    CallState.POLLING: (CallState.ANSWERED,),
    CallState.DETACHED: (CallState.ANSWERED,),
    CallState.ANSWERED: (),
}


class CallStatus:
    """Where one call stands."""

    __slots__ = ("_has_succeeded", "_is_write", "_may_have_acted", "met_another_run", "state")

    def __init__(self, *, is_write: bool) -> None:
        self.state = CallState.BLOCKED
        self.met_another_run = False
        """Whether another call under the same key has run, or may have."""
        self._is_write = is_write
        self._may_have_acted = False  # in an attempt that has ended
        self._has_succeeded = False

    def move_to(self, state: CallState) -> None:
        if state not in TRANSITIONS[self.state]:
            raise IllegalTransition(f"{self.state.name} -> {state.name}")
        self.state = state

    def end_attempt(self, *, succeeded: bool, may_have_run: bool) -> None:
        """An attempt that the backend took as a job has `succeeded`, whatever becomes of the job."""
        self._has_succeeded = succeeded
        self._may_have_acted |= may_have_run
        self.move_to(CallState.ANSWERED if self.state is CallState.DETACHED else CallState.ATTEMPTED)

    @property
    def is_answered(self) -> bool:
        return self.state in (CallState.ANSWERED, CallState.DETACHED)

    @property
    def may_have_run(self) -> bool:
        return self.own_attempt_may_have_run or self.met_another_run or self.state is CallState.POLLING

    @property
    def abort_action(self) -> AbortAction:
        if self.is_answered:
            return AbortAction.NOTHING
        return AbortAction.DETACH if self.state is CallState.SENT and self._is_write else AbortAction.DROP

    @property
    def key_action(self) -> KeyAction:
        """What to do with the key if the call ends now."""
        must_not_run_again = self._has_succeeded or (self._is_write and self.own_attempt_may_have_run)
        return KeyAction.RECORD if must_not_run_again or self.state is CallState.POLLING else KeyAction.RELEASE

    @property
    def own_attempt_may_have_run(self) -> bool:
        return self._may_have_acted or self.state in (CallState.SENT, CallState.DETACHED)
