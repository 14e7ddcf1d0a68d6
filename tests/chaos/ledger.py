"""The backend, which books every write that reaches it and dedupes nothing."""

import asyncio
import random
import time
from dataclasses import dataclass

from aiohttp import web

SLOTS, RATE = 3, 20
TOOLS = {
    "charge": {},
    "refund": {"max_concurrency": SLOTS, "max_wait_ms": 1000},
    "mail": {"rate_limit": f"{RATE}/s", "max_wait_ms": 1000},
    "edit": {"resource": "file", "max_wait_ms": 1000},
}


@dataclass(slots=True)
class Entry:
    tool: str
    order: str
    trace_id: str
    """Of the request whose attempt this was."""
    worker: str
    began: float
    ended: float = float("inf")


class Ledger:
    def __init__(self, seed):
        self.entries = []
        self._chance = random.Random(f"{seed} ledger")

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._serve, access_log=None, handler_cancellation=True))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def backends(self, worker):
        tools = {name: {"path": f"/{name}", **policy} for name, policy in TOOLS.items()}
        url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return {"bank": {"type": "http", "base_url": url, "headers": {"X-Worker": worker}, "tools": tools}}

    async def _serve(self, request):
        try:
            order = (await request.json())["order"]
        except (OSError, ValueError):
            return web.Response(status=400)  # its worker died while sending
        luck = self._chance.random()
        if luck < 0.005:
            return web.Response(status=429)
        headers = request.headers
        entry = Entry(request.path[1:], order, headers["traceparent"][3:35], headers["X-Worker"], time.monotonic())
        self.entries.append(entry)
        try:
            await asyncio.sleep(self._chance.uniform(0, 0.06))
        finally:  # an attempt is also over when the gateway hangs up
            entry.ended = time.monotonic()
        if luck > 0.998 and request.transport:
            request.transport.abort()
        return web.json_response({"order": order})
