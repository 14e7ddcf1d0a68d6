"""A server that answers with exact bytes, and an `http` backend that tests call without a gateway around it."""

import asyncio
import contextlib
import json
import re

from callgate.backends.base import Attempt
from callgate.backends.http.backend import HttpBackend
from callgate.config import load_config
from callgate.config.policy import Policy

WRITE, READ = Policy(), Policy(read_only=True, idempotent=True)


def ok(body=b"1", *headers, status=b"200 OK", media_type=b"application/json"):
    lines = [b"HTTP/1.1 " + status, b"Content-Type: " + media_type, b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


class Peer:
    """The server's end of one connection."""

    def __init__(self, server, reader, writer):
        self.server, self.reader, self.writer = server, reader, writer
        self.ended = asyncio.Event()

    async def head(self):
        return await self.reader.readuntil(b"\r\n\r\n")

    async def request(self):
        head = await self.head()
        length = re.search(rb"(?i)\r\ncontent-length: (\d+)", head)
        self.server.requests.append(request := head + await self.reader.readexactly(int(length[1]) if length else 0))
        return request


async def answer_with_count(peer):
    while await peer.request():
        peer.writer.write(ok(b"%d" % len(peer.server.requests)))


class RawServer:
    """Runs `handle(peer)` for each connection, and closes the connection when that returns."""

    def __init__(self, handle=answer_with_count, host="127.0.0.1", port=0, **options):
        self.requests, self.peers = [], []
        self._handle, self._address, self._options = handle, (host, port), options
        self._tasks = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, *self._address, **self._options)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for peer, task in zip(self.peers, self._tasks, strict=True):
            peer.writer.transport.abort()
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self.peers.append(peer := Peer(self, reader, writer))
        self._tasks.append(asyncio.current_task())
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            await self._handle(peer)
        writer.close()
        peer.ended.set()


class Client:
    """Has a tool for each method, named after it. The argument `path` is the path."""

    def __init__(self, base_url, limits=None, **section):
        tools = {method: {"method": method, "path": "/{path}"} for method in ("get", "head", "post", "put", "delete")}
        shop = {"type": "http", "base_url": base_url, "tools": tools, **section}
        self.backend = HttpBackend("shop", load_config({"backends": {"shop": shop}, "limits": limits or {}}))
        self.operations = {operation.name: operation for operation in self.backend.catalog().operations}
        self.sent = 0

    def send(self, tool="post", policy=WRITE, *, key=None, trace=None, context=None, mark_sent=None, **arguments):
        attempt = Attempt(1, policy, key, trace or {}, mark_sent=mark_sent or self._count)
        return asyncio.ensure_future(self.operations[tool].prepare({"path": "x"} | arguments, context or {})(attempt))

    async def result(self, *args, **options):
        outcome = await self.send(*args, **options)
        assert outcome.error is None, outcome
        return json.loads(outcome.result)

    async def error(self, *args, **options):
        outcome = await self.send(*args, **options)
        assert outcome.error is not None, outcome
        return outcome.error

    def _count(self):
        self.sent += 1
