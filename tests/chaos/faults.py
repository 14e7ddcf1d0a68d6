"""Three gateway processes and a Redis, and the harm that is done to them."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter
from pathlib import Path

from tests.support.gateways import GatewayProcess
from tests.support.proxy import RedisProxy
from tests.support.redis_server import RedisServer

_SETTINGS = {"lease_ms": 1500, "drain_s": 0.05, "batch_ttl_s": 120}
_SHIPPED = Path(__file__).parents[2] / "deploy/redis.conf"
_OPERATIONS = "key_claim", "key_record", "limits_take", "batch_append"


class Site(contextlib.AsyncExitStack):
    def __init__(self, folder, ledger):
        super().__init__()
        self.workers = {}
        self._folder = folder
        self._ledger = ledger

    async def open(self):
        self.redis = self.enter_context(RedisServer(self._folder, "--include", _SHIPPED))
        self.proxy = await self.enter_async_context(RedisProxy(self.redis.port))
        await asyncio.gather(*map(self.start, "abc"))

    async def start(self, name):
        config = _SETTINGS | {"redis_url": self.proxy.url, "backends": self._ledger.backends(name)}
        self.workers[name] = await self.enter_async_context(GatewayProcess(self._folder, config))

    def crashes(self):
        lines = (line for log in self._folder.glob("*.log") for line in log.read_text().splitlines())
        return [line for line in lines if any(mark in line for mark in ('"frames"', "Traceback", "store.refused"))]

    def urls(self):
        """Those of dead workers too, as a load balancer would have them for a while."""
        return [worker.url for worker in self.workers.values()]


class Faults:
    """Two series run side by side, so that a worker may also fail while Redis does."""

    def __init__(self, seed, site, agents):
        self.counts = Counter()
        self.thaws = []
        """Each frozen worker's name, and when it went on."""
        self._seed = seed
        self._site = site
        self._agents = agents

    async def strike(self, stop):
        of_workers = [self.worker_killed, self.worker_frozen, self.worker_drained, self.agent_connections_cut]
        of_redis = [self.redis_hung, self.redis_restarted, self.redis_connections_cut]
        of_redis += [self.redis_reply_lost, self.redis_command_late]
        await asyncio.gather(self._series(of_workers, 1.5, stop), self._series(of_redis, 4, stop))

    async def worker_killed(self, chance):
        self._site.workers[name := chance.choice("abc")].kill()
        await self._site.start(name)

    async def worker_frozen(self, chance):
        await _freeze(self._site.workers[name := chance.choice("abc")].process, chance.uniform(0.2, 4))
        self.thaws.append((name, time.monotonic()))

    async def worker_drained(self, chance):
        worker = self._site.workers[name := chance.choice("abc")]
        worker.signal(signal.SIGTERM)
        assert await worker.exit_status() == 0, worker.log_path.read_text()
        await self._site.start(name)

    async def agent_connections_cut(self, _):
        self._agents.cut()

    async def redis_hung(self, chance):
        await _freeze(self._site.redis.process, chance.uniform(0.2, 3))

    async def redis_restarted(self, chance):
        self._site.redis.kill()
        await asyncio.sleep(chance.uniform(0, 1))
        await asyncio.to_thread(self._site.redis.start)

    async def redis_connections_cut(self, _):
        self._site.proxy.cut()

    async def redis_reply_lost(self, chance):
        trap = self._site.proxy.trap(chance.choice(_OPERATIONS), "reply")
        await trap.sprung()
        trap.lose()

    async def redis_command_late(self, chance):
        trap = self._site.proxy.trap(chance.choice(_OPERATIONS), "command")
        await trap.sprung()
        trap.cut()
        await asyncio.sleep(chance.uniform(0.1, 3))
        await trap.deliver()

    async def _series(self, kinds, mean_pause_s, stop):
        """Each kind comes once before any comes again, so that a short run meets most."""
        chance = random.Random(f"{self._seed} {kinds[0].__name__}")
        while True:
            for fault in chance.sample(kinds, len(kinds)):
                await asyncio.sleep(chance.uniform(0.2, 1.8) * mean_pause_s)
                if stop.is_set():
                    return
                await fault(chance)
                self.counts[fault.__name__.replace("_", " ")] += 1


async def _freeze(process, seconds):
    process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    process.send_signal(signal.SIGCONT)
