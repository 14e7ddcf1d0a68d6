"""A batch's events as a response: server-sent events, or one JSON document at the end.

Neither reads from the connection, so a request that is still uploading keeps all its chunks. A client that leaves
stops nothing: what is sent to it is dropped.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from callgate.dispatch import Batch
from callgate.model import Event
from callgate.tasks import spawn

_HEARTBEAT_S = 10
_STALL_S = 300
_WRITE_BYTES = 256 * 1024
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


async def respond(request: Request, batch: Batch) -> Response:
    """In the form that the request's Accept asks for."""
    accept = ",".join(request.headers.getlist("accept")).lower()
    if "application/json" not in accept or "text/event-stream" in accept:
        return EventStream(batch.id, batch.events(), is_over=lambda: batch.has_ended)
    events = [event async for page in batch.events() for event in page]
    results = b",".join(event.data for event in events if event.name == "result")
    body = b'%s,"state":"done","results":[%s]}' % (events[-1].data[:-1], results)
    return Response(body, headers={"Callgate-Batch-Id": batch.id}, media_type="application/json")


class EventStream(Response):
    def __init__(self, batch_id: str, pages: AsyncIterator[list[Event]], is_over: Callable[[], bool]) -> None:
        """A client that reads nothing is given up on, but not before `is_over`: it may be busy uploading."""
        self.status_code, self.background = 200, None
        self.raw_headers = [*_STREAM_HEADERS, (b"callgate-batch-id", batch_id.encode())]
        self._pages = pages
        self._is_over = is_over
        self._is_started = self._is_writing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        self._wrote_at = self._loop.time()
        with contextlib.suppress(TimeoutError, OSError):
            async with asyncio.timeout(None) as self._stall:
                self._timer = self._loop.call_later(_HEARTBEAT_S, self._mind_silence)
                try:
                    await self._stream()
                finally:
                    self._timer.cancel()

    async def _stream(self) -> None:
        async for events in self._pages:
            *parts, last = _frames(events)
            for part in parts:
                await self._write(part)
            is_done = bool(events) and events[-1].name == "done"
            await self._write(last, more=not is_done)
            if is_done:
                return
        await self._write(b"", more=False)

    async def _write(self, data: bytes, *, more: bool = True) -> None:
        self._is_writing, self._wrote_at = True, self._loop.time()
        if not self._is_started:  # not earlier, as the id in the head must be known to every worker
            self._is_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._is_writing = False

    def _mind_silence(self) -> None:
        silent_s = self._loop.time() - self._wrote_at
        left_s = _HEARTBEAT_S - silent_s
        if self._is_writing and silent_s > _STALL_S and self._is_over():
            self._stall.reschedule(self._loop.time())
        elif not self._is_writing and left_s < 0.01:
            spawn(self._write_comment())
        self._timer = self._loop.call_later(left_s if left_s >= 0.01 else _HEARTBEAT_S, self._mind_silence)

    async def _write_comment(self) -> None:
        with contextlib.suppress(RuntimeError, OSError):  # the stream has ended meanwhile
            await self._write(b": still here\n\n")


def _frames(events: list[Event]) -> Iterator[bytes]:
    """Events that are ready together share a write, up to a size that keeps the connection's buffer small."""
    frames: list[bytes] = []
    size = 0
    for event in events:
        if size > _WRITE_BYTES:
            yield b"".join(frames)
            frames, size = [], 0
        id_line = b"" if event.id is None else b"id: %d\n" % event.id
        frames.append(b"event: %s\n%sdata: %s\n\n" % (event.name.encode(), id_line, event.data))
        size += len(event.data)
    yield b"".join(frames)
