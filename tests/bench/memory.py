"""A worker's peak memory under callers that stall, do not read, or ask for much at once. Linux only.

Each load gets a new worker with default limits, a real Redis, and a cap of 1 GiB on the worker's data (RLIMIT_DATA).
`python -m tests.bench.memory 10 duplicates` runs the loads whose names match that pattern, at that scale.
"""

import asyncio
import contextlib
import json
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.report import heading, show
from tests.support.gateways import GatewayProcess
from tests.support.loads import (
    PYTHON_BACKEND,
    PYTHON_TOOLS,
    LargeAnswers,
    RawCaller,
    as_mcp,
    as_turn,
    large_calls,
    read_all,
)
from tests.support.redis_server import RedisServer
from tests.support.system import eventually

MAX_MB = 700
_CAP_BYTES = 1024**3
_RESULT = 4_000_000
_STALL_S = 10
_JSON = {"Accept": "application/json"}


class Loads:
    def __init__(self, gateway, backend, stack, scale):
        self._gateway, self._backend, self._stack, self._scale = gateway, backend, stack, scale

    async def stalled_uploads(self):
        body, paths = b'{"calls":[],"x":"' + b"x" * 7_990_000, ["/v1/batches", "/mcp", "/v1/turns/anthropic"]
        await self._stall(self._caller().send(paths[n % 3], body, length=8_000_000) for n in range(60 * self._scale))

    async def unread_results(self):
        await self._stall(self._caller().send("/v1/batches", {"calls": calls}) for calls in self._batches(9))

    async def unread_results_that_are_not_stored(self):
        bodies = ({"calls": calls, "resumable": False} for calls in self._batches(9))
        await self._stall(self._caller().send("/v1/batches", body) for body in bodies)

    async def unread_json_documents(self):
        await self._stall(self._caller().send("/v1/batches", {"calls": it}, **_JSON) for it in self._batches(9))

    async def unread_stored_batches(self):
        batch = await self._gateway.batch(*large_calls("stored", 15, _RESULT))
        paths = [f"/v1/batches/{batch['batch_id']}{('', '/events')[n % 2]}" for n in range(9 * self._scale)]
        await self._stall(self._caller().send(path, method="GET") for path in paths)

    async def duplicates(self):
        calls = large_calls("same", 1, _RESULT, "write", keyed=True, after_ms=500)
        await self._read([("/v1/batches", {"calls": calls}, {})] * 200 * self._scale, _RESULT)
        assert self._backend.hits == {"same-0": 1}

    async def duplicates_over_mcp(self):
        (call,) = large_calls("same", 1, _RESULT, "write", keyed=True, after_ms=500)
        await self._read([("/mcp", as_mcp(call), _JSON)] * 200 * self._scale, _RESULT)
        assert self._backend.hits == {"same-0": 1}

    async def large_batches_of_keyed_writes(self):
        batches = self._batches(5, "write", keyed=True, after_ms=300)
        await self._read([("/v1/batches", {"calls": calls}, {}) for calls in batches], 15 * _RESULT)
        assert set(self._backend.hits.values()) == {1}

    async def large_batches_as_json(self):
        await self._read([("/v1/batches", {"calls": calls}, _JSON) for calls in self._batches(5)], 15 * _RESULT)

    async def large_batches_of_python_reads(self):
        await self._read_batches_of("make")

    async def large_batches_of_python_writes(self):
        await self._read_batches_of("make_write")

    async def large_batches_of_python_threads(self):
        await self._read_batches_of("make_in_thread")

    async def large_batches_from_mcp_over_http(self):
        await self._read_batches_of("export", count=7)

    async def large_batches_from_mcp_over_stdio(self):
        await self._read_batches_of("export", count=7)

    async def large_turns(self):
        await self._read([("/v1/turns/anthropic", as_turn(calls), {}) for calls in self._batches(5)], 15 * _RESULT)

    async def arguments_of_many_small_objects(self):
        calls = large_calls("many", 1, 1, after_ms=500, items=[{}] * 330_000)
        body = json.dumps({"calls": calls}, separators=(",", ":")).encode()
        await self._read([("/v1/batches", body, {})] * 5 * self._scale, 1)

    async def _read_batches_of(self, tool, count=15):
        """An MCP tool's result is in its event twice, so fewer make a batch of 60 MB."""
        batches = [large_calls(number, count, _RESULT, tool, after_ms=300) for number in range(5 * self._scale)]
        await self._read([("/v1/batches", {"calls": calls}, {}) for calls in batches], 14 * _RESULT)

    def _batches(self, count, *arguments, **more):
        return [large_calls(number, 15, _RESULT, *arguments, **more) for number in range(count * self._scale)]

    def _caller(self):
        self._stack.callback((caller := RawCaller(self._gateway.url)).close)
        return caller

    async def _stall(self, sends):
        await asyncio.gather(*sends)
        await asyncio.sleep(_STALL_S)

    async def _read(self, requests, size):
        sizes = await read_all(self._gateway.url, requests)
        assert min(sizes) > size, f"{sum(it <= size for it in sizes)} answers lack results"


LOADS = [name for name in vars(Loads) if not name.startswith("_")]


def main(scales=(1, 10), word=""):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    verdicts = []
    for scale in scales:
        heading(f"Peak resident memory of one worker, at {scale} times the load")
        for name in (name for name in LOADS if re.search(word, name)):
            peak_mb, seconds = asyncio.run(measure(name, scale))
            verdicts.append(peak_mb < MAX_MB)
            remark = f"{'met' if verdicts[-1] else 'MISSED'} (under {MAX_MB}); all was freed after {seconds:.0f} s"
            show(name.replace("_", " ").capitalize(), f"{peak_mb:.0f} MB", remark)
    return all(verdicts)


async def measure(name, scale):
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "large_tools.py").write_text(PYTHON_TOOLS)
        redis = stack.enter_context(RedisServer(folder))
        backend = await stack.enter_async_context(LargeAnswers())
        backends = backend.config() | {"python": PYTHON_BACKEND}
        if "_mcp_" in name:
            backends |= backend.mcp_config(name.rpartition("_")[2])
        # Redis holds every result that passes, so batches expire soon: the largest load would leave 8 GB there.
        config = {"backends": backends, "redis_url": redis.url, "batch_ttl_s": 15}
        gateway = await stack.enter_async_context(GatewayProcess(folder, config))
        resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES))
        began = time.monotonic()
        async with contextlib.AsyncExitStack() as callers, asyncio.timeout(600):
            await getattr(Loads(gateway, backend, callers, scale), name)()

        async def is_empty():
            await asyncio.sleep(0.25)
            return await gateway.metric("callgate_buffered_bytes") == 0

        await eventually(is_empty, 300)
        assert (await gateway.batch(*large_calls("small", 5, 10, "write", keyed=True)))["succeeded"] == 5
        assert not gateway.logs("dispatch.crash")
        status = await asyncio.to_thread(Path(f"/proc/{gateway.process.pid}/status").read_text)
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6, time.monotonic() - began


if __name__ == "__main__":
    sys.exit(not main([int(sys.argv[1])], *sys.argv[2:]))
