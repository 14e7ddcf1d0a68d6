"""Stored batches, as any worker reads, cancels and seals them."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from callgate import jsonio
from callgate.model import Call, Event
from callgate.store.context import StoreContext
from callgate.store.records import pack_event, unpack_event

_RECENT = 100
_RECENT_FLUSH_S = 0.1
_RECENT_KEEP_MS = 24 * 60 * 60 * 1000


@dataclass(frozen=True)
class Page:
    """A batch's head, and some of its events. Times are Redis's, in milliseconds since 1970."""

    batch_id: str
    client: str
    now: int
    opened: int
    lease: int
    ended: int
    """0 while it has no `done`."""
    count: int
    succeeded: int
    failed: int
    sealed: int
    events: list[Event]
    roster: bytes

    @property
    def is_lapsed(self) -> bool:
        return not self.ended and self.lease <= self.now

    def calls(self) -> list[tuple[Call, str | None]]:
        """Each call, without its arguments, and its key's digest. Empty unless it was read `with_calls`."""
        rows = (jsonio.loads(line) for line in self.roster.splitlines())
        return [(Call(call_id, index, name), digest) for index, call_id, name, digest, *_ in rows]


class Batches:
    def __init__(self, context: StoreContext) -> None:
        self.lease_ms = context.leases.length_ms
        self._context = context
        self._recent_keys = [context.key("recent", "batches", ":v1")]
        self._unlisted: deque[tuple[float, str]] = deque(maxlen=_RECENT)

    async def read(
        self, batch_id: str, first: int | None = None, *, watch: bool = False, with_calls: bool = False
    ) -> Page | None:
        """The head and, with `first`, a bounded page of events. With `watch`, later changes are signalled."""
        start = -1 if first is None else first
        found = await self._context.pipeline.run("batch_read", self._keys(batch_id), start, int(watch), int(with_calls))
        if not found:
            return None
        client, head, entries, roster = found
        now, opened, lease, ended, count, succeeded, failed, sealed = map(int, head)
        events = [unpack_event(entry, start + place) for place, entry in enumerate(entries)]
        return Page(
            batch_id, client.decode(), now, opened, lease, ended, count, succeeded, failed, sealed, events, roster
        )

    def changes(self, batch_id: str) -> AbstractContextManager[asyncio.Event]:
        return self._context.signals.watch(self._keys(batch_id)[0])

    async def cancel(self, batch_id: str) -> None:
        await self._context.pipeline.run("batch_cancel", self._keys(batch_id))

    async def seal(self, seen: Page, events: Iterable[Event]) -> bool:
        """Close the batch with these events, unless its worker has written to it since it was `seen`."""
        entries = b"".join(b"%d %s" % (len(entry), entry) for entry in map(pack_event, events))
        keys, ttl_ms = self._keys(seen.batch_id), self._context.batch_ttl_ms
        return bool(await self._context.pipeline.run("batch_seal", keys, seen.lease, ttl_ms, entries))

    def list_soon(self, batch_id: str, arrived: float) -> None:
        """Add a batch to the recent ones. That list is one key for all workers, so it is written in bulk."""
        if not self._unlisted:
            asyncio.get_running_loop().call_later(_RECENT_FLUSH_S, self._list_now)
        self._unlisted.append((arrived, batch_id))

    async def recent(self) -> list[Page]:
        """The heads of the newest batches of all workers, newest first."""
        self._list_now()
        batch_ids = await self._context.pipeline.run("recent_read", self._recent_keys)
        return [page for page in await asyncio.gather(*(self.read(it.decode()) for it in batch_ids)) if page]

    def _list_now(self) -> None:
        now = time.monotonic()
        if batches := [part for arrived, it in self._unlisted for part in (round((now - arrived) * 1000), it)]:
            self._context.pipeline.run("recent_add", self._recent_keys, _RECENT, _RECENT_KEEP_MS, *batches)
            self._unlisted.clear()

    def _keys(self, batch_id: str) -> list[str]:
        return [self._context.key("batch", batch_id)]
