"""The retry rule, and what an attempt says about its tool's health. Decisions only: no I/O and no clock."""

from callgate.config.policy import Policy
from callgate.model import Error, Kind
from callgate.store.breaker import Verdict

_FIRST_PAUSE_MS = 100
_LONGEST_PAUSE_MS = 10_000


def pause_ms(error: Error, attempts: int, policy: Policy, *, is_write: bool, chance: float) -> int | None:
    """How long to wait before the next attempt, or None if there is to be none. `chance` is from 0 to 1."""
    is_passing = error.kind in (Kind.TRANSIENT, Kind.TIMEOUT)
    is_safe = not (is_write and error.may_have_run)
    asked_ms = error.retry_after_ms or 0
    if not (is_passing and is_safe and attempts < policy.max_attempts and asked_ms <= policy.max_wait_ms):
        return None
    backoff_ms = min(_FIRST_PAUSE_MS * 4 ** (attempts - 1), _LONGEST_PAUSE_MS)
    return max(asked_ms, round(float(backoff_ms) * (1 + chance / 2)))


def verdict(error: Error | None, *, timeout_shortened: bool) -> Verdict:
    if error is None or error.kind is Kind.TOOL_ERROR:
        return Verdict.SUCCESS
    if error.http_status == 429 or (error.kind is Kind.TIMEOUT and timeout_shortened):
        return Verdict.NONE
    return Verdict.FAILURE


def tool_pause_ms(error: Error | None, policy: Policy) -> int:
    """How long the backend has asked all callers of this tool to stay away."""
    if error is None or error.http_status not in (429, 503):
        return 0
    return min(error.retry_after_ms or 0, policy.max_wait_ms)


def patience_ms(policy: Policy, timeout_ms: int) -> int:
    """The longest that a call's own attempts and waits could take. It waits no longer for another's."""
    return policy.max_attempts * timeout_ms + policy.max_wait_ms + _pauses_ms(policy)


def _pauses_ms(policy: Policy) -> int:
    backoffs = (min(_FIRST_PAUSE_MS * 4**step, _LONGEST_PAUSE_MS) for step in range(policy.max_attempts - 1))
    return sum(backoffs) * 3 // 2
