"""How close a batch comes to the least time that its calls, their order and their limits allow."""

import asyncio
import random
import tempfile
import time
from pathlib import Path

from tests.bench.report import heading, judge
from tests.support.backend import Backend
from tests.support.gateways import GatewayProcess, call
from tests.support.redis_server import RedisServer

ROUNDS = 5


def main():
    heading("Running together")
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        return asyncio.run(measure(Path(folder), redis))


async def measure(folder, redis):
    async with Backend() as backend:
        shop = backend.config({"write": {}, "limited": {"max_concurrency": 5}})
        config = {"redis_url": redis.url, "backends": shop}
        async with GatewayProcess(folder, config) as one, GatewayProcess(folder, config) as other:
            await timed(one, [call("warm")])
            verdicts = [*await cities(one), await graph(one), await busy(backend, one, other), await chain(one)]
    return all(verdicts)


async def timed(gateway, calls, **options):
    began = time.perf_counter()
    batch = await gateway.batch(*calls, headers={"Idempotency-Key": str(began)}, **options)
    assert batch["succeeded"] == len(calls)
    return time.perf_counter() - began


def taking(name, ms, tool="write", **fields):
    return call(str(name), tool, {"after_ms": ms}, **fields)


async def cities(gateway):
    wholes, firsts = [], []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        stream = await gateway.stream(*(taking(ms, ms) for ms in (400, 600, 800)))
        await stream.next()
        firsts.append((time.perf_counter() - began) * 1000)
        await stream.rest()
        assert stream.done["succeeded"] == 3
        wholes.append((time.perf_counter() - began) / 1.8)
    return (
        judge("Calls of 400, 600 and 800 ms, against their sum", wholes, at_most=0.47),
        judge("The first result, before the second tool ends", firsts, at_most=600, unit="ms"),
    )


async def graph(gateway):
    ratios = []
    for seed in range(ROUNDS):
        chance, ends_ms, calls = random.Random(seed), {}, []
        for name in map(str, range(60)):
            needs, ms = chance.sample(list(ends_ms), min(len(ends_ms), chance.randrange(4))), chance.randrange(50, 300)
            ends_ms[name] = ms + max((ends_ms[need] for need in needs), default=0)
            calls.append(taking(name, ms, depends_on=needs))
        chance.shuffle(calls)
        ratios.append(await timed(gateway, calls, max_concurrency=60) * 1000 / max(ends_ms.values()))
    return judge("A random graph of 60 calls, against its critical path", ratios, at_most=1.05)


async def busy(backend, *gateways):
    calls, backend.peak = [taking(n, 100, "limited") for n in range(100)], 0
    took = max(await asyncio.gather(*(timed(gateway, calls) for gateway in gateways)))
    assert backend.peak == 5
    return judge(
        "A backend limited to 5, queued on two workers, is busy", [200 * 0.1 / 5 / took * 100], at_least=90, unit="%"
    )


async def chain(gateway):
    def links(count):
        return [call(str(n), depends_on=[str(n - 1)] if n else []) for n in range(count)]

    ratios = [await timed(gateway, links(1000)) / await timed(gateway, links(100)) for _ in range(ROUNDS)]
    return judge("A chain of 1,000 calls, against one of 100", ratios, at_most=12)
