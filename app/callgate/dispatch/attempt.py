"""One attempt under its timeout."""

from callgate.backends.base import Attempt, Send, crashed, failure
from callgate.model import Kind, Outcome
from callgate.store.limits import LimitPermit
from callgate.timeouts import Timeout


async def make_attempt(send: Send, attempt: Attempt, timeout_ms: int, hold: LimitPermit | None) -> Outcome:
    """`hold` is released when the work has really ended, which may be long after this returns."""
    try:
        with Timeout(timeout_ms / 1000):
            return await send(attempt)
    except TimeoutError:
        return failure(Kind.TIMEOUT, f"The tool gave no answer within {timeout_ms} ms.", may_have_run=True)
    except Exception as error:
        return crashed(error)
    finally:
        if hold and attempt.lingering and not attempt.lingering.done():
            attempt.lingering.add_done_callback(lambda _: hold.release(used=True))
        elif hold:
            hold.release(used=True)
