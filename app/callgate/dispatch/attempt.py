"""One attempt under its timeout, which holds even if the tool ignores being cancelled."""

import asyncio

from callgate.backends.base import Attempt, Send, failure
from callgate.model import Kind, Outcome
from callgate.store.limits import Hold
from callgate.tasks import spawn


async def make_attempt(send: Send, attempt: Attempt, timeout_ms: int, hold: Hold | None) -> Outcome:
    """`hold` is released when the work has really ended, which may be long after this returns."""
    loop = asyncio.get_running_loop()
    over: asyncio.Future[Outcome] = loop.create_future()

    def time_out() -> None:
        if not over.done():
            over.set_result(
                failure(Kind.TIMEOUT, f"The tool gave no answer within {timeout_ms} ms.", may_have_run=True)
            )

    def ended(work: asyncio.Future[Outcome]) -> None:
        if hold:
            hold.release(used=True)
        crash = asyncio.CancelledError() if work.cancelled() else work.exception()
        if not over.done():
            over.set_result(_crashed(crash) if crash else work.result())

    work = spawn(send(attempt))
    work.add_done_callback(ended)
    timer = loop.call_later(timeout_ms / 1000, time_out)
    try:
        return await over
    finally:
        timer.cancel()
        work.cancel()


def _crashed(crash: BaseException) -> Outcome:
    return failure(Kind.INTERNAL, "The tool crashed.", may_have_run=True, cause=type(crash).__name__)
