"""Messages between workers. A signal only says "look again", so one that is spurious or lost does no harm."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from callgate.store.pipeline import RedisPipeline

_QUIET_S = 2
_RETRY_S = 0.1

Listener = Callable[[], None]


class Signals:
    """Calls this worker's listeners when any worker publishes their topic, which is usually a Redis key's name."""

    def __init__(self, pipeline: RedisPipeline) -> None:
        self._pipeline = pipeline
        self._listeners: dict[str, dict[Listener, None]] = {}
        self.connected = asyncio.Event()

    def listen(self, topic: str, listener: Listener) -> None:
        self._listeners.setdefault(topic, {})[listener] = None

    def forget(self, topic: str, listener: Listener) -> None:
        listeners = self._listeners.get(topic, {})
        listeners.pop(listener, None)
        if not listeners:
            self._listeners.pop(topic, None)

    @contextlib.contextmanager
    def watch(self, topic: str) -> Iterator[asyncio.Event]:
        """An event that each signal sets. Clear it before reading what it is about."""
        changed = asyncio.Event()
        self.listen(topic, changed.set)
        try:
            yield changed
        finally:
            self.forget(topic, changed.set)

    def notify(self, topic: str) -> None:
        """Tell this worker's own listeners."""
        for listener in list(self._listeners.get(topic, ())):
            listener()

    def notify_all(self) -> None:
        for topic in list(self._listeners):
            self.notify(topic)

    async def receive_forever(self) -> None:
        while True:
            with contextlib.suppress(Exception):  # the pipeline reports an outage; here it only means trying again
                await self._receive_until_lost()
            self.connected.clear()
            await asyncio.sleep(_RETRY_S)

    async def _receive_until_lost(self) -> None:
        """One timeout spans it all, as the library reconnects by itself and may then wait for ever."""
        loop = asyncio.get_running_loop()
        async with self._pipeline.server.subscriber() as subscriber, asyncio.timeout(2 * _QUIET_S) as silence:
            await subscriber.subscribe(self._pipeline.channel)
            while True:
                if not (message := await subscriber.get_message(timeout=_QUIET_S)):
                    await subscriber.ping()
                    continue
                silence.reschedule(loop.time() + 2 * _QUIET_S)
                if message["type"] == "message":
                    self.notify(message["data"].decode())
                elif message["type"] == "subscribe":
                    self.connected.set()
                    self.notify_all()  # whatever was sent until now is lost
