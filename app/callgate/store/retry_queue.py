"""What could not be written while Redis was away, kept until it is back."""

from collections.abc import Callable

import structlog

from callgate.store.pipeline import RedisPipeline, Reply, StoreError

_MAX_BYTES = 256 * 1024 * 1024

log = structlog.get_logger()


class RetryQueue:
    def __init__(self, pipeline: RedisPipeline, name: str, capacity: int) -> None:
        self._pipeline = pipeline
        self._name = name
        self._capacity = capacity
        self._retries: list[Callable[[], object]] = []
        self._bytes = 0
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._retries)

    def write(self, write: Callable[[], Reply], *, size: int = 0, vital: bool = False) -> Reply:
        """Write now, and again after each outage that gets in the way. The reply is the first try's."""

        def answered(reply: Reply) -> None:
            error = None if reply.cancelled() else reply.exception()
            if isinstance(error, StoreError) and error.is_transient:
                self.keep(lambda: self.write(write, size=size, vital=vital), recoveries, size=size, vital=vital)

        recoveries, reply = self._pipeline.recoveries, write()
        reply.add_done_callback(answered)
        return reply

    def keep(self, retry: Callable[[], object], recoveries: int, *, size: int, vital: bool = False) -> None:
        """`recoveries` is the pipeline's count from before the failed try. If it has risen, Redis is back already.

        What is `vital` was begun before the outage, so there is only so much of it, and it always has room.
        """
        if recoveries != self._pipeline.recoveries:
            retry()
        elif vital or (len(self._retries) < self._capacity and self._bytes + size <= _MAX_BYTES):
            self._retries.append(retry)
            self._bytes += size
        elif not self._has_warned:
            self._has_warned = True
            log.error("store.backlog_full", holds=self._name)

    def retry(self) -> None:
        retries, self._retries, self._bytes, self._has_warned = self._retries, [], 0, False
        for retry in retries:
            retry()
