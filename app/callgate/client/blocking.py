"""The client for code without an event loop."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import httpx

from callgate.client.base import BaseClient, BatchOptions, TurnOptions
from callgate.client.batch import BatchExchange
from callgate.client.exchange import Exchange
from callgate.client.local import Local, answering_failure, local_calls
from callgate.client.results import Json, Result
from callgate.client.turn import Turn, TurnExchange
from callgate.client.upload import OnEvent, Upload

if TYPE_CHECKING:
    from callgate.formats import Format


class Client(BaseClient[httpx.Client]):
    """Sends calls and model turns to a gateway, and resumes or resends them after a fault. Threads may share one."""

    _http_type = httpx.Client

    def tools(self, format: "Format | None" = None) -> list[Any]:
        """The tools that this client may call. With `format`, as that provider's request takes them."""
        _finish(self._http, exchange := self._tools(format))
        return list(exchange.document("tools"))

    def call(
        self,
        name: str,
        arguments: Any = None,
        *,
        idempotency_key: str | None = None,
        timeout_ms: int | None = None,
        approval_wait_ms: int | None = None,
    ) -> Result:
        _finish(self._http, exchange := self._call(name, arguments, idempotency_key, timeout_ms, approval_wait_ms))
        return exchange.results[0]

    def batch(self, calls: Iterable[Mapping[str, Any]], **options: Unpack[BatchOptions]) -> "Batch":
        """Start the calls. It returns once the gateway has accepted them."""
        return Batch(self._http, self._batch(calls, options))

    def turn(
        self,
        format: "Format",
        response: Any,
        *,
        on_event: OnEvent | None = None,
        local: Local = (),
        **options: Unpack[TurnOptions],
    ) -> Turn:
        """Run the calls in a provider's response, or in its stream as that comes."""
        upload = Upload(format, response, on_event)
        return self._run_turn(self._turn(format, upload, upload.blocking(), local, options), local)

    def approvals(self, state: str = "pending") -> list[Json]:
        """For approvers: all requests for approval that are in that state."""
        found, cursor = [], ""
        while cursor is not None:
            _finish(self._http, exchange := self._approvals(state, cursor))
            found += exchange.document("approvals")
            cursor = exchange.document("next")
        return found

    def approval(self, id: str) -> Json:
        """One request for approval, also for the client that asked."""
        _finish(self._http, exchange := self._approval("GET", id))
        return dict(exchange.document())

    def decide(self, id: str, approve: bool, *, by: str | None = None, note: str | None = None) -> Json:
        """Approve or deny a request, and return it. Raises `RequestRefused` (409) if it was decided otherwise."""
        _finish(self._http, exchange := self._decision(id, approve, by, note))
        return dict(exchange.document())

    def withdraw(self, id: str) -> None:
        """Take back a request, a denial or an approval that is not spent, so that its call asks anew."""
        _finish(self._http, self._approval("DELETE", id))

    def _run_turn(self, exchange: TurnExchange, local: Local, earlier: Turn | None = None) -> Turn:
        _finish(self._http, exchange)
        turn = exchange.turn(Turn)
        turn.resend_with(lambda turn, options: self._run_turn(exchange.again(options), local, turn))
        if earlier:
            turn.take_answers_of(earlier)
        for id, run in local_calls(turn, local):
            with answering_failure(turn, id):
                turn.answer(id, run())
        return turn

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Batch:
    """Iterate it for the results as they come. The calls run on whether or not anyone does."""

    def __init__(self, http: httpx.Client, exchange: BatchExchange) -> None:
        self._http = http
        self._exchange = exchange
        self._steps = _drive(http, exchange)
        self._advance()

    @property
    def id(self) -> str:
        """It changes if the batch has to be sent again."""
        return self._exchange.batch_id

    @property
    def idempotency_key(self) -> str | None:
        """With it, another process can send the same calls again, as `resume` does."""
        return self._exchange.idempotency_key

    @property
    def approvals(self) -> list[str]:
        """The ids of the requests for approval that hold calls back, as far as the batch has been read."""
        return self._exchange.approvals

    def __iter__(self) -> Iterator[Result]:
        while self._exchange.unread or self._advance():
            if self._exchange.unread:
                yield self._exchange.unread.popleft()

    def wait(self) -> list[Result]:
        """Every call's result, in call order."""
        while self._advance():
            pass
        return self._exchange.results

    def resume(self, **options: Any) -> "Batch":
        """Wait for the batch to end, and send it again under its key. What was approved then runs."""
        self.wait()
        return Batch(self._http, self._exchange.again(options))

    def cancel(self) -> None:
        """Have the open calls answered `cancelled`. A running write is left to finish."""
        _finish(self._http, self._exchange.cancellation())

    def _advance(self) -> bool:
        """Read on. Returns False once there is nothing more to read."""
        if not (has_stepped := next(self._steps, False)):
            self._exchange.check_ended()
        return has_stepped


def _drive(http: httpx.Client, exchange: Exchange) -> Iterator[bool]:
    """Do an exchange's I/O. Yields whenever the caller may have a new result."""
    while not exchange.is_over:
        time.sleep(exchange.pause_s)
        if not (request := exchange.request()):
            yield True
            return
        try:
            with http.stream(**request) as response:
                exchange.begin(response)
                for chunk in response.iter_bytes():
                    if exchange.feed(chunk):
                        yield True
        except httpx.TransportError as error:
            exchange.end(error)
        else:
            exchange.end()


def _finish(http: httpx.Client, exchange: Exchange) -> None:
    for _ in _drive(http, exchange):
        pass
