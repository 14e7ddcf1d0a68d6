"""What importing costs: loading an OpenAPI document beside parsing it, and an MCP call beside a direct one."""

import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters
from ruamel.yaml import YAML

from callgate.config import load_config
from callgate.registry import Registry
from tests.bench.report import heading, judge, show
from tests.support.gateways import GatewayProcess
from tests.support.redis_server import RedisServer

DOCUMENTS = Path(__file__).parents[3] / "shared/data/openapi"
MOST_LOAD_RATIO = 0.25
ROUNDS = 3
CALLS = 200
SERVER = [sys.executable, "-m", "mcp_server_time"]
TOOL, ARGUMENTS = "get_current_time", {"timezone": "UTC"}


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def load_ratio(path):
    """Loading ends with every tool's validator compiled. The baseline is a plain parse, for YAML in pure Python."""
    config = load_config(
        {"backends": {"api": {"type": "openapi", "spec": str(path), "base_url": "http://127.0.0.1:1"}}}
    )
    tools = len(Registry(config).tools)
    parse = json.loads if path.suffix == ".json" else YAML(typ="safe", pure=True).load
    rounds = [
        (cpu_seconds(lambda: parse(path.read_bytes())), cpu_seconds(lambda: Registry(config))) for _ in range(ROUNDS)
    ]
    parsing, loading = map(min, zip(*rounds, strict=True))
    show(f"{path.name}, {tools} tools", f"{loading * 1000:.0f} ms", f"{loading / parsing:.2f} x its parse")
    return loading / parsing


def loading_is_quick():
    heading(f"Loading the largest OpenAPI documents, best of {ROUNDS}")
    if not DOCUMENTS.is_dir():
        show("Not measured, as the public documents are absent", "")
        return True
    largest = sorted(DOCUMENTS.glob("*.*"), key=lambda path: path.stat().st_size, reverse=True)[:3]
    ratios = {path: load_ratio(path) for path in largest}
    slowest = max(ratio for path, ratio in ratios.items() if path.suffix != ".json")
    return judge("YAML, against parsing it in pure Python", [slowest], at_most=MOST_LOAD_RATIO)


async def compare(ways):
    """The ways take turns, so that a busy moment of the machine slows them alike."""
    times = {name: [] for name in ways}
    for _ in range(CALLS):
        for name, call in ways.items():
            began = time.perf_counter()
            await call()
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(taken) * 1000 for name, taken in times.items()}
    direct = next(iter(medians.values()))
    heading(f"A call to mcp-server-time on stdio, median of {CALLS}, one at a time, with Redis")
    for name, median in medians.items():
        show(name, f"{median:.2f} ms", f"{median / direct:.1f} x the direct call")


async def measure_calls(folder, redis_url):
    async with contextlib.AsyncExitStack() as stack:
        config = {"backends": {"time": {"type": "mcp", "command": SERVER}}, "redis_url": redis_url}
        gateway = await stack.enter_async_context(GatewayProcess(folder, config))
        direct = await stack.enter_async_context(Client(StdioServerParameters(command=SERVER[0], args=SERVER[1:])))
        through = await stack.enter_async_context(Client(f"{gateway.url}/mcp"))

        async def by_sdk(client):
            assert not (await client.call_tool(TOOL, ARGUMENTS)).is_error

        async def by_batch():
            assert (await gateway.one({"id": "a", "name": TOOL, "arguments": ARGUMENTS}))["status"] == "ok"

        await compare(
            {
                "The SDK's client, directly": lambda: by_sdk(direct),
                "httpx, /v1/batches, an MCP backend": by_batch,
                "The SDK's client, /mcp, an MCP backend": lambda: by_sdk(through),
            }
        )


def main():
    met = loading_is_quick()
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        asyncio.run(measure_calls(Path(folder), redis.url))
    return met
