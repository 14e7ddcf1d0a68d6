"""How much of the store's memory a keyed write takes, and how long 1 GB lasts.

Each figure is the memory that is freed when all records of one kind are deleted, so it includes the store's own tables.
"""

import asyncio
import gc
import json
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

from tests.bench.report import heading, show
from tests.support.backend import Backend
from tests.support.gateways import LocalGateway, call
from tests.support.topologies import Node

RESULT_BYTES = (50, 1000)
BATCH = 8
_SHIPPED = Path(__file__).parents[2] / "deploy/redis.conf"
_GIGABYTE = 1024**3
_LIFETIMES_S = {"key": 24 * 3600, "batch": 300}


def main():
    stores = {
        "Redis with deploy/redis.conf": partial(on_redis, _SHIPPED.read_text().splitlines()),
        "Redis with its defaults": partial(on_redis, []),
        "the embedded store": embedded,
    }
    for name, measure_on in stores.items():
        heading(f"Memory for each keyed write in {name}, in batches of {BATCH}")
        for size in RESULT_BYTES:
            taken = asyncio.run(measure_on(size))
            for kind, amount in taken.items():
                show(f"Result of {size:,} bytes: {kind}", f"{amount:,.0f} B")
            for rate in (10, 100):
                show(f"Result of {size:,} bytes: 1 GB at {rate} writes a second", lasts(taken, rate))
    return True


def lasts(taken, rate):
    """Batches soon expire as fast as they come. Keys pile up for a day."""
    for_batches = taken["batch"] * rate * _LIFETIMES_S["batch"]
    seconds = (_GIGABYTE - for_batches) / (taken["key"] * rate)
    if seconds < _LIFETIMES_S["key"]:
        return f"{seconds / 3600:.1f} h"
    return f"levels off at {(for_batches + taken['key'] * rate * _LIFETIMES_S['key']) / _GIGABYTE:.0%}"


async def on_redis(lines, size):
    with tempfile.TemporaryDirectory() as folder, Node(folder, *lines) as redis:

        def used():
            info = redis.client.info("memory")
            return info["used_memory"] - info["mem_clients_normal"] - info["mem_not_counted_for_evict"]

        return await measure(size, 4000, used, redis_url=redis.url)


async def embedded(size):
    def used():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    try:
        return await measure(size, 400, used, before_writing=tracemalloc.start)
    finally:
        tracemalloc.stop()


async def measure(size, count, used, before_writing=lambda: None, **settings):
    script = {"body": json.dumps("x" * (size - 2))}
    settings["log_level"] = "warning"
    async with Backend() as backend, LocalGateway({"backends": backend.config(), **settings}) as gateway:
        before_writing()
        for first in range(0, count, BATCH):
            tags = [f"order-{n}" for n in range(first, first + BATCH)]
            assert (await gateway.batch(*(call(tag, "write", script, key=tag) for tag in tags)))["failed"] == 0
        raw, taken = gateway.parts.store.pipeline.server._client, {}
        for kind in _LIFETIMES_S:
            before = used()
            await raw.delete(*await raw.keys(f"callgate:{kind}:*"))
            taken[kind] = (before - used()) / count
        return taken
