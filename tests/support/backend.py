"""An HTTP backend that notes every request, and does with each what the call's arguments say.

`tag` names the call. `script` has one step for each request with that tag; the last step repeats:

    "ok"        answer 200 with the tag and the request's number       "drop"   close the connection
    "hold"      answer so, once `release(tag)` is called               503      answer with that status
    {"status": 429, "headers": {…}, "body": "…", "type": "text/plain", "after_ms": 50, "hold": true}
"""

import asyncio
import json
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from tests.support.system import eventually


@dataclass
class Hit:
    tag: Any
    method: str
    target: str
    headers: Any
    body: bytes
    arguments: Any
    began: float
    ended: float | None = None


class Backend:
    def __init__(self):
        self.hits = []
        self.running = self.peak = 0
        self._by_tag = defaultdict(list)
        self._gates = defaultdict(asyncio.Event)
        self._is_open = False

    async def __aenter__(self):
        app = web.Application(client_max_size=64 * 1024 * 1024)
        app.router.add_route("*", "/{path:[\\s\\S]*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        self.release()
        await self._runner.cleanup()

    def config(self, tools=None, **section):
        """A `backends:` section. By default it has the tools `read` and `write`."""
        tools = tools or {"read": {"read_only": True}, "write": {}}
        tools = {name: {"path": f"/{name}"} | tool for name, tool in tools.items()}
        return {"shop": {"type": "http", "base_url": self.url, "tools": tools, **section}}

    def count(self, tag=...):
        return len(self.hits if tag is ... else self._by_tag[tag])

    @property
    def tags(self):
        return [hit.tag for hit in self.hits]

    async def reached(self, tag=..., times=1):
        await eventually(lambda: self.count(tag) >= times)

    def release(self, tag=...):
        """Let held requests with that tag answer, now and later. Without a tag, all."""
        self._is_open |= tag is ...
        for gate in list(self._gates.values()) if tag is ... else [self._gates[tag]]:
            gate.set()

    async def _handle(self, request):
        body = await request.read()
        arguments = json.loads(body) if request.content_type == "application/json" else dict(request.query)
        tag = arguments.get("tag")
        hit = Hit(tag, request.method, request.raw_path, request.headers, body, arguments, time.monotonic())
        self.hits.append(hit)
        self._by_tag[tag].append(hit)
        script = arguments.get("script", "ok")
        script = script if isinstance(script, list) else [script]
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            return await self._follow(script[min(self.count(tag), len(script)) - 1], request, tag, self.count(tag))
        finally:
            self.running -= 1
            hit.ended = time.monotonic()

    async def _follow(self, step, request, tag, number):
        if step == "drop":
            request.transport.abort()
        if not isinstance(step, dict):
            step = {"status": step} if isinstance(step, int) else {"hold": step == "hold"}
        if step.get("hold") and not self._is_open:
            await self._gates[tag].wait()
        if "after_ms" in step:
            await asyncio.sleep(step["after_ms"] / 1000)
        body = step.get("body", json.dumps({"tag": tag, "n": number}))
        headers = {"Content-Type": step.get("type", "application/json"), **step.get("headers", {})}
        return web.Response(status=step.get("status", 200), body=body.encode(), headers=headers)
