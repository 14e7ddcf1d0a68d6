"""The one task that owns a backend's connection: it connects, keeps the list of tools fresh, and starts over."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from mcp import MCPError
from mcp.client._transport import Transport
from mcp.shared.exceptions import ConnectionClosedError

from callgate.backends.imports import pauses
from callgate.backends.mcp.exchange import Down, Exchange
from callgate.backends.mcp.link import Link
from callgate.backends.mcp.listing import Listing
from callgate.backends.mcp.outcomes import is_session_lost

_ANSWER_S = 60
"""For the handshake, and for a whole list. A command such as `npx` may first have to install the server."""
_RELIST_S = 60
_RELIST_GAP_S = 0.1
_STEADY_S = 5
"""A connection that lasted this long is not part of a run of failures."""


class Supervisor:
    def __init__(self, connect: Callable[[Link], Transport], max_result_bytes: int) -> None:
        self._connect = connect
        self._max_result_bytes = max_result_bytes
        self._problem: str | None = "The server has not answered yet."
        self.link: Link | None = None
        """The connection that takes calls, if there is one."""
        self.tried = asyncio.Event()

    @property
    def problem(self) -> str | None:
        return (self.link.lost if self.link else None) or self._problem

    async def run(self, listed: Callable[[Listing], None]) -> None:
        waits = pauses()
        while True:
            began, link, handshake = time.monotonic(), Link(self._max_result_bytes), Exchange()
            try:
                with handshake.current():
                    await self._serve(link, listed)
            except Exception as error:
                link.lost = link.lost or _explain(error, handshake)
            self._problem, self.link = link.lost, None
            self.tried.set()
            if link.was_ready and time.monotonic() - began > _STEADY_S:
                waits = pauses()
            await asyncio.sleep(next(waits))

    async def _serve(self, link: Link, listed: Callable[[Listing], None]) -> None:
        async with asyncio.timeout(_ANSWER_S) as handshake, link.open(self._connect(link)):
            handshake.reschedule(None)
            waits = pauses()
            while not link.lost:
                if listing := await self._list(link):
                    self.link, self._problem, waits = link, None, pauses()
                    listed(listing)
                    self.tried.set()
                    await asyncio.sleep(_RELIST_GAP_S)  # a server may announce a change with every list
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(link.stale.wait(), _RELIST_S)
                elif not link.lost:
                    await asyncio.sleep(next(waits))

    async def _list(self, link: Link) -> Listing | None:
        """A failure ends only a connection that is of no use: ending it would cut off the calls that are running."""
        exchange = Exchange()
        try:
            with exchange.current():
                async with asyncio.timeout(_ANSWER_S):
                    return await link.list_tools()
        except (Down, MCPError, TimeoutError, ValueError) as error:
            self._problem = _explain(error, exchange)
            if not link.was_ready or is_session_lost(error, exchange) or exchange.status in (400, 404):
                link.lose(link.lost or self._problem)
            return None
        finally:
            exchange.abandon()


def _explain(error: BaseException, exchange: Exchange) -> str:
    """Never the error's own text, which may hold an address or a credential."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Down):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"The server did not answer within {_ANSWER_S} s."
    if exchange.status and exchange.status >= 300:
        return f"The server answered HTTP {exchange.status}. Check `url` and `headers`."
    if isinstance(error, ConnectionClosedError):
        return f"The server could not be reached ({type(error.__cause__ or error).__name__})."
    if isinstance(error, MCPError):
        return f"The server answered with JSON-RPC error {error.code}."
    return f"The server's answer is not MCP ({type(error).__name__})."
