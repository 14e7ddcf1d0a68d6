"""People who decide requests for approval, and the agents that race for what they approve."""

import asyncio
import contextlib
import random
import time

import aiohttp

from tests.chaos.observations import Approval, order_of

_RACERS, _ROUNDS = 3, 2
_CHOICES = {True: 0.6, False: 0.15, None: 0.25}
"""The share of requests that are approved, denied and left to wait."""


class Approvers(contextlib.AsyncExitStack):
    def __init__(self, seed, site, agents, seen):
        super().__init__()
        self._chance = random.Random(f"{seed} approvers")
        self._site = site
        self._agents = agents
        self._seen = seen
        self._choices = {}  # by the request's id
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2))
        self.push_async_callback(self._http.close)

    async def run(self, calls, options):
        """Send the same call from several agents at once, and meanwhile decide what they ask for."""
        for _ in range(_ROUNDS):
            sends = (self._agents.run(calls, options | {"approval_wait_ms": 300}) for _ in range(_RACERS))
            await asyncio.gather(*sends, self._decide_soon(order_of(calls[0])))

    async def _decide_soon(self, order):
        await asyncio.sleep(self._chance.uniform(0.02, 0.25))
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(self._url("?limit=1000"), raise_for_status=True) as response:
                pending = (await response.json())["approvals"]
            for request in pending:
                if order_of(request) == order:
                    await self._decide(request["approval_id"], order)

    async def _decide(self, approval_id, order):
        """An approval is noted before it is sent, since it may take effect although its answer is lost."""
        if approval_id not in self._choices:
            (self._choices[approval_id],) = self._chance.choices(list(_CHOICES), list(_CHOICES.values()))
            if self._choices[approval_id]:
                self._seen.approvals.append(Approval(order, time.monotonic()))
        if (approve := self._choices[approval_id]) is not None:
            async with self._http.post(self._url(f"/{approval_id}/decision"), json={"approve": approve}):
                pass

    def _url(self, rest):
        return f"{self._site.any_live_worker(self._chance).url}/v1/approvals{rest}"
