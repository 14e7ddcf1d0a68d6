"""Slows the agents down while the machine cannot keep up.

The checks allow a worker only so long to read an answer or to reconnect to Redis. A worker that is swamped takes
longer, and is then in effect frozen at times that the run knows nothing of.
"""

import asyncio
import contextlib
import time
from statistics import median_low

import aiohttp

_USUAL_S = 0.02
_LONGEST_S = 0.4


class Pace:
    def __init__(self, site):
        self._site = site
        self._slowdown = 1.0

    async def pause(self, seconds):
        await asyncio.sleep(seconds * self._slowdown)

    async def watch(self, stop):
        """Goes by the median worker, so that one which is frozen or dead does not count."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_LONGEST_S)) as http:
            while not stop.is_set():
                delays = await asyncio.gather(*(_delay_of(worker, http) for worker in self._site.workers))
                self._slowdown = max(1, 0.8 * self._slowdown, median_low(delays) / _USUAL_S)
                await asyncio.sleep(0.1)


async def _delay_of(worker, http):
    began = time.monotonic()
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.get(f"{worker.url}/healthz") as response:
            await response.read()
    return min(time.monotonic() - began, _LONGEST_S)
