"""The client for asyncio."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import httpx

from callgate.client.base import BaseClient, BatchOptions, TurnOptions
from callgate.client.batch import BatchExchange
from callgate.client.exchange import Exchange
from callgate.client.local import Local, answering_failure, local_calls
from callgate.client.results import Json, Result
from callgate.client.turn import AsyncTurn, Turn, TurnExchange
from callgate.client.upload import OnEvent, Upload

if TYPE_CHECKING:
    from callgate.formats import Format


class AsyncClient(BaseClient[httpx.AsyncClient]):
    """As `Client`, awaited. `on_event` and `local` functions may be coroutine functions."""

    _http_type = httpx.AsyncClient

    async def tools(self, format: "Format | None" = None) -> list[Any]:
        await _finish(self._http, exchange := self._tools(format))
        return list(exchange.document("tools"))

    async def call(
        self,
        name: str,
        arguments: Any = None,
        *,
        idempotency_key: str | None = None,
        timeout_ms: int | None = None,
        approval_wait_ms: int | None = None,
    ) -> Result:
        await _finish(
            self._http, exchange := self._call(name, arguments, idempotency_key, timeout_ms, approval_wait_ms)
        )
        return exchange.results[0]

    def batch(self, calls: Iterable[Mapping[str, Any]], **options: Unpack[BatchOptions]) -> "AsyncBatch":
        """The calls start when the batch is first awaited, iterated or waited for."""
        return AsyncBatch(self._http, self._batch(calls, options))

    async def turn(
        self,
        format: "Format",
        response: Any,
        *,
        on_event: OnEvent | None = None,
        local: Local = (),
        **options: Unpack[TurnOptions],
    ) -> AsyncTurn:
        upload = Upload(format, response, on_event)
        return await self._run_turn(self._turn(format, upload, upload.concurrent(), local, options), local)

    async def approvals(self, state: str = "pending") -> list[Json]:
        found, cursor = [], ""
        while cursor is not None:
            await _finish(self._http, exchange := self._approvals(state, cursor))
            found += exchange.document("approvals")
            cursor = exchange.document("next")
        return found

    async def approval(self, id: str) -> Json:
        await _finish(self._http, exchange := self._approval("GET", id))
        return dict(exchange.document())

    async def decide(self, id: str, approve: bool, *, by: str | None = None, note: str | None = None) -> Json:
        await _finish(self._http, exchange := self._decision(id, approve, by, note))
        return dict(exchange.document())

    async def withdraw(self, id: str) -> None:
        await _finish(self._http, self._approval("DELETE", id))

    async def _run_turn(self, exchange: TurnExchange, local: Local, earlier: Turn | None = None) -> AsyncTurn:
        await _finish(self._http, exchange)
        turn = exchange.turn(AsyncTurn)
        turn.resend_with(lambda turn, options: self._run_turn(exchange.again(options), local, turn))
        if earlier:
            turn.take_answers_of(earlier)
        for id, run in local_calls(turn, local):
            with answering_failure(turn, id):
                value = await asyncio.to_thread(run)  # a plain function may block; a coroutine function only returns
                turn.answer(id, await value if inspect.isawaitable(value) else value)
        return turn

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class AsyncBatch:
    """As `Batch`, awaited. Awaiting the batch itself returns once the gateway has accepted it."""

    def __init__(self, http: httpx.AsyncClient, exchange: BatchExchange) -> None:
        self._http = http
        self._exchange = exchange
        self._steps = _drive(http, exchange)
        self._step: asyncio.Future[bool] | None = None

    @property
    def id(self) -> str:
        return self._exchange.batch_id

    @property
    def idempotency_key(self) -> str | None:
        return self._exchange.idempotency_key

    @property
    def approvals(self) -> list[str]:
        return self._exchange.approvals

    def __await__(self) -> Generator[Any, None, Self]:
        return self._accepted().__await__()

    async def __aiter__(self) -> AsyncIterator[Result]:
        while self._exchange.unread or await self._advance():
            if self._exchange.unread:
                yield self._exchange.unread.popleft()

    async def wait(self) -> list[Result]:
        while await self._advance():
            pass
        return self._exchange.results

    async def resume(self, **options: Any) -> "AsyncBatch":
        await self.wait()
        return await AsyncBatch(self._http, self._exchange.again(options))

    async def cancel(self) -> None:
        cancellation = self._exchange.cancellation()
        await self._accepted()
        if self.id:
            await _finish(self._http, cancellation)

    async def _accepted(self) -> Self:
        if not self.id:
            await self._advance()
        return self

    async def _advance(self) -> bool:
        """Read on. Returns False once there is nothing more to read.

        The read is a task that all waiting tasks share, so cancelling one of them does not close the stream.
        """
        if self._step is None or self._step.done():
            self._step = asyncio.ensure_future(anext(self._steps, False))
        if not (has_stepped := await asyncio.shield(self._step)):
            self._exchange.check_ended()
        return has_stepped


async def _drive(http: httpx.AsyncClient, exchange: Exchange) -> AsyncIterator[bool]:
    """Do an exchange's I/O. Yields whenever the caller may have a new result."""
    while not exchange.is_over:
        await asyncio.sleep(exchange.pause_s)
        if not (request := exchange.request()):
            yield True
            return
        try:
            async with http.stream(**request) as response:
                exchange.begin(response)
                async for chunk in response.aiter_bytes():
                    if exchange.feed(chunk):
                        yield True
        except httpx.TransportError as error:
            exchange.end(error)
        else:
            exchange.end()


async def _finish(http: httpx.AsyncClient, exchange: Exchange) -> None:
    async for _ in _drive(http, exchange):
        pass
