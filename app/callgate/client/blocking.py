"""The client for code without an event loop."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import httpx

from callgate.client.base import BaseClient, BatchOptions, TurnOptions
from callgate.client.batch import BatchExchange
from callgate.client.exchange import Exchange
from callgate.client.local import Local, answering_failure, local_calls
from callgate.client.results import Result
from callgate.client.turn import Turn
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
        self, name: str, arguments: Any = None, *, idempotency_key: str | None = None, timeout_ms: int | None = None
    ) -> Result:
        _finish(self._http, exchange := self._call(name, arguments, idempotency_key, timeout_ms))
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
        _finish(self._http, exchange := self._turn(format, upload, upload.blocking(), local, options))
        turn = exchange.turn()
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

    def __iter__(self) -> Iterator[Result]:
        while self._exchange.unread or self._advance():
            if self._exchange.unread:
                yield self._exchange.unread.popleft()

    def wait(self) -> list[Result]:
        """Every call's result, in call order."""
        while self._advance():
            pass
        return self._exchange.results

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
