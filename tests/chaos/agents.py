"""Agents that speak plain HTTP, so that no client library stands between the gateway and the count."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import deque
from dataclasses import dataclass, field

import aiohttp

_TOOLS = {"charge": 90, "refund": 5, "mail": 3, "edit": 2}
_PATIENCE_S = 60
_MAX_SENDS = 10


@dataclass
class Exchange:
    """One request, and what was heard of it on its own stream and on those that resumed it."""

    calls: list
    trace_id: str
    batch_id: str | None = None
    last_event_id: str | None = None
    results: dict = field(default_factory=dict)
    withdrawn: list = field(default_factory=list)
    """Results that came without an SSE id, and so came again after a resume."""
    unstored: set = field(default_factory=set)
    repeats: int = 0
    done: dict | None = None
    is_overdue: bool = False

    def hear(self, name, event_id, data, may_repeat):
        self.last_event_id = event_id or self.last_event_id
        if name == "done":
            self.done = data
        elif name == "result":
            if (call_id := data["id"]) in may_repeat:
                may_repeat.remove(call_id)
                self.withdrawn.append(self.results[call_id])
            elif call_id in self.results:
                self.repeats += 1
            self.results[call_id] = data
            (self.unstored.discard if event_id else self.unstored.add)(call_id)

    @property
    def is_final(self):
        """Whether sending it again could add nothing."""
        errors = (result["error"] for result in self.results.values() if "error" in result)
        return bool(self.done) and "error" not in self.done and all(error["may_have_run"] for error in errors)


class Agents:
    def __init__(self, seed, urls):
        self.jobs = []
        """For each list of calls, its exchanges in the order of their sending."""
        self.calls = 0
        self._seed = seed
        self._urls = urls
        self._orders = itertools.count()
        self._recent = deque(maxlen=200)
        self._streams = set()

    async def work(self, count, stop):
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._http:
            await asyncio.gather(*(self._agent(random.Random(f"{self._seed} {n}"), stop) for n in range(count)))

    def cut(self):
        for stream in self._streams:
            if stream.connection and stream.connection.transport:
                stream.connection.transport.abort()

    async def _agent(self, chance, stop):
        while not stop.is_set():
            calls = [{"id": str(place), **self._write(chance)} for place in range(8)]
            twins = 2 if chance.random() < 0.1 else 1
            self.calls += twins * len(calls)
            await asyncio.gather(*(self._job(calls, chance) for _ in range(twins)))

    def _write(self, chance):
        if self._recent and chance.random() < 0.1:
            return chance.choice(self._recent)
        order, (tool,) = str(next(self._orders)), chance.choices(list(_TOOLS), list(_TOOLS.values()))
        self._recent.append({"name": tool, "arguments": {"order": order}, "idempotency_key": order})
        return self._recent[-1]

    async def _job(self, calls, chance):
        self.jobs.append(exchanges := [])
        options = {"deadline_ms": chance.randint(1, 80)} if chance.random() < 0.03 else {}
        while True:
            exchanges.append(exchange := Exchange(calls, f"{chance.getrandbits(128):032x}"))
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    await self._send(exchange, options, chance)
            except TimeoutError:
                exchange.is_overdue = True
                return
            if exchange.is_final or (exchange.done and len(exchanges) >= _MAX_SENDS):
                return
            options = {}
            await asyncio.sleep(chance.uniform(0.05, 0.1) * min(len(exchanges), 10))

    async def _send(self, exchange, options, chance):
        """Ends with `done`, or with nothing to resume: the batch has no id yet, or Redis never heard of it."""
        headers = {"traceparent": f"00-{exchange.trace_id}-{1:016x}-00"}
        body = {"calls": exchange.calls, **options}
        await self._listen(exchange, "POST", f"{chance.choice(self._urls())}/v1/batches", headers=headers, json=body)
        while exchange.batch_id and not exchange.done:
            await asyncio.sleep(0.1)
            headers = {"Last-Event-ID": exchange.last_event_id} if exchange.last_event_id else {}
            url = f"{chance.choice(self._urls())}/v1/batches/{exchange.batch_id}/events"
            if await self._listen(exchange, "GET", url, headers=headers) == 404:
                return

    async def _listen(self, exchange, method, url, **request):
        may_repeat = set(exchange.unstored)
        with contextlib.suppress(aiohttp.ClientError), contextlib.ExitStack() as stack:
            stream = await self._http.request(method, url, **request)
            stack.callback(stream.release)
            assert stream.status in (200, 404, 503), await stream.text()
            if stream.status != 200:
                return stream.status
            exchange.batch_id = stream.headers["Callgate-Batch-Id"]
            self._streams.add(stream)
            stack.callback(self._streams.remove, stream)
            while (frame := await stream.content.readuntil(b"\n\n")).endswith(b"\n\n"):
                fields = dict(line.split(": ", 1) for line in frame.decode().strip().split("\n"))
                if "event" in fields:
                    exchange.hear(fields["event"], fields.get("id"), json.loads(fields["data"]), may_repeat)
        return None
