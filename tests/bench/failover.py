"""A primary is killed under a steady flow of keyed writes: how long are they refused, and what is lost?"""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from tests.bench.report import heading, show
from tests.support.backend import Backend
from tests.support.gateways import GatewayProcess, call
from tests.support.topologies import Cluster, SentinelGroup

ROUNDS = 3
DOWN_AFTER_MS = 2000
_CALM_S = 2
_AGENTS = 4


def main():
    heading(f"Failover after a kill of the primary, which counts as down after {DOWN_AFTER_MS} ms")
    for name, kind in (("Sentinel", SentinelGroup), ("Cluster", Cluster)):
        refused_s, written, lost = zip(*(asyncio.run(fail_over(kind)) for _ in range(ROUNDS)), strict=True)
        spread = f"{ROUNDS} rounds, {min(refused_s):.1f} to {max(refused_s):.1f}"
        show(f"{name}: from the kill to the last refused write", f"{median(refused_s):.1f} s", spread)
        show(f"{name}: keys lost, so that a resend ran again", sum(lost), f"of {sum(written):,} writes")
    return True


async def fail_over(kind):
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        topology = await stack.enter_async_context(kind(folder, down_after_ms=DOWN_AFTER_MS))
        backend = await stack.enter_async_context(Backend())
        config = {"backends": backend.config(), **topology.settings}
        flow = Flow(await stack.enter_async_context(GatewayProcess(folder, config)))
        async with asyncio.timeout(90), asyncio.TaskGroup() as tasks:
            for _ in range(_AGENTS):
                tasks.create_task(flow.send())
            await asyncio.sleep(_CALM_S)
            topology.primary.kill()
            killed_at = flow.refused_at = time.monotonic()
        written = backend.tags
        for start in range(0, len(written), 500):
            resent = await flow.gateway.batch(*(call(tag, key=tag) for tag in written[start : start + 500]))
            assert resent["failed"] == 0
        return flow.refused_at - killed_at, len(written), sum(runs > 1 for runs in Counter(backend.tags).values())


class Flow:
    def __init__(self, gateway):
        self.gateway = gateway
        self.refused_at = float("inf")
        self._tags = map(str, itertools.count())

    async def send(self):
        """Until, after the kill, nothing has been refused for a while."""
        while time.monotonic() < self.refused_at + _CALM_S:
            if (await self.gateway.batch(*(call(tag, key=tag) for tag in itertools.islice(self._tags, 8))))["failed"]:
                self.refused_at = time.monotonic()
                await asyncio.sleep(0.02)
