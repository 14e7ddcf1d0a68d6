"""An HTTP backend whose work goes on after its answer. It counts submissions and polls."""

import asyncio
import json
import time
from collections import deque

from aiohttp import web

from tests.support.system import eventually

ACCEPTED = {"status": 202, "headers": {"Location": "/jobs/1"}}
DONE = {"body": {"rows": 3}}


class JobBackend:
    """A POST is answered as its argument `answer` says, by default with `ACCEPTED`.

    Each GET is answered with the next of `will(…)`, whose last repeats. At first that is a 202. An answer is a status,
    "drop", or `{"status": …, "headers": …, "body": …, "hold": true}`.
    """

    def __init__(self):
        self.submissions, self.polls, self.times = [], [], []
        self.released = asyncio.Event()
        self.on_poll = None
        self._answers = deque([202])

    async def __aenter__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        self.released.set()
        await self._runner.cleanup()

    def config(self, job=None, section=None, **tool):
        """A `backends:` section with the job `export`, and `mail`, which answers at once."""
        tools = {"export": {"path": "/exports", "job": {"poll_ms": 10} | (job or {}), **tool}, "mail": {}}
        return {"shop": {"type": "http", "base_url": f"{self.url}/api", "tools": tools, **(section or {})}}

    def will(self, *answers):
        self._answers = deque(answers)

    async def polled(self, more=1):
        count = len(self.polls) + more
        await eventually(lambda: len(self.polls) >= count)

    async def _handle(self, request):
        self.times.append(time.monotonic())
        if request.method == "GET":
            self.polls.append(request)
            if self.on_poll:
                await self.on_poll()
            answer = self._answers.popleft() if len(self._answers) > 1 else self._answers[0]
        else:
            self.submissions.append(request)
            answer = (await request.json()).get("answer", ACCEPTED)
        if answer == "drop":
            request.transport.abort()
        if not isinstance(answer, dict):
            answer = {"status": answer} if isinstance(answer, int) else {}
        if answer.get("hold"):
            await self.released.wait()
        headers = {"Content-Type": "application/json", **answer.get("headers", {})}
        return web.Response(status=answer.get("status", 200), text=json.dumps(answer.get("body")), headers=headers)


def export(answer=ACCEPTED, key="k", **fields):
    return {"id": "a", "name": "export", "arguments": {"answer": answer}, "idempotency_key": key, **fields}


def mail(call_id="b", answer=200, **fields):
    return {"id": call_id, "name": "mail", "arguments": {"answer": answer}, **fields}


def failure(result):
    return result["error"]["kind"], result["error"]["may_have_run"]
