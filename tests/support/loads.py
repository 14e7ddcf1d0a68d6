"""Callers that make a worker hold much memory, and a backend with large answers. For tests and the benchmark."""

import asyncio
import contextlib
import functools
import json
import socket
import sys
from collections import Counter
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from tests.support import large_mcp

PYTHON_TOOLS = """
import asyncio, time

async def make(size: int, tag: str, after_ms: int = 0) -> str:
    await asyncio.sleep(after_ms / 1000)
    return "x" * size

async def make_write(size: int, tag: str, after_ms: int = 0) -> str:
    return await make(size, tag, after_ms)

def make_in_thread(size: int, tag: str, after_ms: int = 0) -> str:
    time.sleep(after_ms / 1000)
    return "x" * size
"""
PYTHON_BACKEND = {
    "type": "python",
    "module": "large_tools",
    "tools": {"make": {"read_only": True}, "make_write": {}, "make_in_thread": {}},
}


class LargeAnswers:
    """Answers with a JSON string of `size` characters, after `after_ms`, and counts the requests of each `tag`."""

    def __init__(self):
        self.hits = Counter()

    async def __aenter__(self):
        app = web.Application(client_max_size=64 * 1024 * 1024)
        app.router.add_post("/mcp", self._handle_mcp)
        app.router.add_post("/{tool}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def config(self, **policy):
        tools = {"read": {"path": "/read", "read_only": True, **policy}, "write": {"path": "/write", **policy}}
        return {
            "large": {"type": "http", "base_url": f"http://127.0.0.1:{self._runner.addresses[0][1]}", "tools": tools}
        }

    def mcp_config(self, transport):
        """Its tool is called `export`."""
        url, command = (
            f"http://127.0.0.1:{self._runner.addresses[0][1]}/mcp",
            [sys.executable, "-I", large_mcp.__file__],
        )
        return {"mcp": {"type": "mcp", **({"url": url} if transport == "http" else {"command": command})}}

    async def _handle_mcp(self, request):
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        await asyncio.sleep(large_mcp.delay_s(message))
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for piece in large_mcp.answer(message):
                await response.write(piece)
        return response

    async def _handle(self, request):
        arguments = await request.json()
        self.hits[arguments["tag"]] += 1
        await asyncio.sleep(arguments.get("after_ms", 0) / 1000)
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        body = _string(arguments["size"])
        if arguments.get("gzip"):
            response.enable_compression(web.ContentCoding.gzip)
        elif not arguments.get("chunked"):
            response.content_length = len(body)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for start in range(0, len(body), 256 * 1024):
                await response.write(body[start : start + 256 * 1024])
        return response


@functools.lru_cache(maxsize=4)
def _string(size):
    return b'"%s"' % (b"x" * size)


def large_calls(prefix, count, size, tool="read", *, keyed=False, **arguments):
    tags = [f"{prefix}-{number}" for number in range(count)]
    return [
        {"id": tag, "name": tool, "arguments": {"tag": tag, "size": size, **arguments}}
        | ({"idempotency_key": tag} if keyed else {})
        for tag in tags
    ]


class RawCaller:
    """One request on a bare socket, which sends and reads only when told to."""

    def __init__(self, url):
        self._address = "127.0.0.1", urlsplit(url).port
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)

    async def send(self, path, body=b"", *, method="POST", length=None, **headers):
        """With a `length` over the body's, the upload stalls."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Host": "localhost", "Content-Length": length or len(body), **headers}
        lines = [f"{method} {path} HTTP/1.1", *(f"{name.replace('_', '-')}: {it}" for name, it in headers.items())]
        await self._loop.sock_connect(self._socket, self._address)
        await self._loop.sock_sendall(self._socket, "\r\n".join([*lines, "", ""]).encode())
        await self._loop.sock_sendall(self._socket, body)
        return self

    async def head(self):
        """The status and the headers. Nothing of the body is read."""
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += (byte := await self._loop.sock_recv(self._socket, 1))
            assert byte, head
        first, *lines = head.decode().strip().split("\r\n")
        return int(first.split()[1]), dict(line.split(": ", 1) for line in lines)

    async def reads_to_the_end(self):
        """Whether a chunked response is whole, or its connection ends first."""
        tail = b""
        with contextlib.suppress(ConnectionError):
            while not tail.endswith(b"\r\n0\r\n\r\n") and (data := await self._loop.sock_recv(self._socket, 1 << 20)):
                tail = (tail + data)[-10:]
        return tail.endswith(b"\r\n0\r\n\r\n")

    def close(self):
        self._socket.close()


async def read_all(url, requests):
    """Send all (path, body, headers) at once, again after a 503, and read each answer. Returns the bytes of each."""

    async def read(session, path, body, headers):
        while True:
            async with session.post(url + path, data=body, headers=headers) as response:
                if response.status == 200:
                    return sum([len(chunk) async for chunk in response.content.iter_any()])
                assert response.status == 503, await response.text()
            await asyncio.sleep(1)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        encoded = (
            (path, it if isinstance(it, bytes) else json.dumps(it).encode(), more) for path, it, more in requests
        )
        return await asyncio.gather(*(read(session, *request) for request in encoded))


def as_mcp(call):
    meta = {"_meta": {"callgate/idempotency-key": call["idempotency_key"]}} if "idempotency_key" in call else {}
    params = {"name": call["name"], "arguments": call["arguments"], **meta}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def as_turn(calls):
    blocks = [{"type": "tool_use", "id": it["id"], "name": it["name"], "input": it["arguments"]} for it in calls]
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": "tool_use"}
