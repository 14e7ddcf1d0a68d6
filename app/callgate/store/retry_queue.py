"""Writes that must reach Redis even if it is down now: they are kept in memory, and sent again when it is back."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import structlog

from callgate.store.pipeline import RedisPipeline, StoreError

T = TypeVar("T")

_MAX_BYTES = 256 * 1024 * 1024

log = structlog.get_logger()


class RetryQueue:
    """Holds up to `capacity` failed writes, in the order of their failure."""

    def __init__(self, pipeline: RedisPipeline, name: str, capacity: int) -> None:
        self._pipeline = pipeline
        self._name = name
        self._capacity = capacity
        self._retries: list[Callable[[], object]] = []
        self._bytes = 0
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._retries)

    def write(
        self, send: Callable[[], asyncio.Future[T]], *, size: int = 0, is_vital: bool = False
    ) -> asyncio.Future[T]:
        """Call `send` now, and again after each outage that gets in the way. The reply is that of the first try."""

        def answered(reply: asyncio.Future[T]) -> None:
            error = None if reply.cancelled() else reply.exception()
            if isinstance(error, StoreError) and error.is_transient:
                self.add(lambda: self.write(send, size=size, is_vital=is_vital), recoveries, size, is_vital=is_vital)

        recoveries, reply = self._pipeline.recoveries, send()
        reply.add_done_callback(answered)
        return reply

    def add(self, retry: Callable[[], object], recoveries: int, size: int, *, is_vital: bool = False) -> None:
        """`recoveries` is the pipeline's count from before the failed try. If it has risen, Redis is back already.

        A vital write ends something that was begun while Redis was up, such as a claim. There can only be so many of
        those, so they are kept even when the queue is full.
        """
        if recoveries != self._pipeline.recoveries:
            retry()
        elif is_vital or (len(self._retries) < self._capacity and self._bytes + size <= _MAX_BYTES):
            self._retries.append(retry)
            self._bytes += size
        elif not self._has_warned:
            self._has_warned = True
            log.error("store.backlog_full", holds=self._name)

    def retry_all(self) -> None:
        retries, self._retries, self._bytes, self._has_warned = self._retries, [], 0, False
        for retry in retries:
            retry()
