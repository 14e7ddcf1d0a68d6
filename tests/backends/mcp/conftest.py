import asyncio
import json

import pytest

from callgate.backends.base import Attempt
from callgate.config import load_config
from callgate.registry import Registry
from tests.backends.mcp.processes import SCRIPTED


class Imported:
    """A started registry with the one backend `it`."""

    def __init__(self, registry):
        self.registry = registry
        self.backend = registry.backends["it"]

    async def call(self, name="do", /, *, key=None, context=None, trace=None, **arguments):
        """One attempt's outcome."""
        tool = self.registry.tools[name]
        return await tool.prepare(arguments, context or {})(Attempt(1, tool.policy, key, trace or {}))

    def begin(self, mark_sent, name="do", /, **arguments):
        """One attempt as a task, which tells `mark_sent` before it writes."""
        tool = self.registry.tools[name]
        return asyncio.ensure_future(tool.prepare(arguments, {})(Attempt(1, tool.policy, None, {}, "", mark_sent)))

    async def result(self, name="do", /, **arguments):
        outcome = await self.call(name, **arguments)
        assert outcome.error is None
        return json.loads(outcome.result)

    async def failure(self, name="do", /, **arguments):
        error = (await self.call(name, **arguments)).error
        return error.kind, error.may_have_run


@pytest.fixture
def connect(stack):
    async def connect(limits=None, **section):
        registry = Registry(load_config({"backends": {"it": {"type": "mcp", **section}}, "limits": limits or {}}))
        stack.push_async_callback(registry.close)
        await registry.start()
        return Imported(registry)

    return connect


@pytest.fixture
def scripted(connect, tmp_path):
    """`await scripted(*flags, **settings)` imports `server.py`, run in `tmp_path`."""

    def scripted(*flags, **section):
        return connect(**{"command": [*SCRIPTED, *flags], "cwd": str(tmp_path)} | section)

    return scripted


@pytest.fixture
def seen(tmp_path):
    """`seen(method)` gives the parameters of each such message that `server.py` has read."""

    def seen(method):
        messages = map(json.loads, (tmp_path / "seen.jsonl").read_text().split("\n")[:-1])
        return [message.get("params") for message in messages if message.get("method") == method]

    return seen
