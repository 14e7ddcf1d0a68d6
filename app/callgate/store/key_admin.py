"""Keys as an operator sees them: looking at one, freeing it, and finding the writes whose outcome is uncertain."""

import asyncio
import heapq
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from callgate.model import Error
from callgate.store.context import StoreContext
from callgate.store.records import SHARDS, claim_keys, digest_of, sweep_cursor_key, uncertain_key, unpack_error


@dataclass(frozen=True)
class KeyRecord:
    digest: str
    state: Literal["running", "lapsed", "ended"]
    """`lapsed`: its worker is gone."""
    tool: str
    client: str
    claimed_at_ms: int
    ended_at_ms: int | None
    expires_in_ms: int
    error: Error | None
    result: bytes | None


@dataclass(frozen=True)
class LapsedClaim:
    """A keyed write whose worker is gone."""

    digest: str
    tool: str
    client: str


class KeyAdmin:
    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._run = context.pipeline.run

    async def inspect(self, digest: str, *, with_result: bool = True) -> KeyRecord | None:
        keys = claim_keys(self._context, digest)
        return await self._run("key_inspect", keys, int(with_result), parse=partial(_parse_record, digest))

    async def free(self, digest: str) -> str | None:
        """Free a key unless it is running. Returns the state that it was in, or None if it was free."""
        return await self._run("key_free", claim_keys(self._context, digest), parse=_text_or_none)

    async def uncertain(self, count: int) -> list[KeyRecord]:
        """The newest keyed writes that may have run and did not end `ok`, without their results."""
        lists = (uncertain_key(self._context, shard) for shard in SHARDS)
        shards = await asyncio.gather(*(self._run("key_uncertain", [it], count, parse=_parse_listed) for it in lists))
        newest = heapq.nlargest(count, (entry for shard in shards for entry in shard))
        records = await asyncio.gather(*(self.inspect(digest, with_result=False) for _, digest in newest))
        return [record for record in records if record and (record.state == "lapsed" or record.error)]

    async def newly_lapsed(self) -> list[LapsedClaim]:
        """The claims that have lapsed since any worker last asked. A shard that cannot be reached is left for later."""
        keys = ([uncertain_key(self._context, it), sweep_cursor_key(self._context, it)] for it in SHARDS)
        asked = (self._run("key_sweep", pair, parse=_parse_lapsed) for pair in keys)
        shards = await asyncio.gather(*asked, return_exceptions=True)
        return [claim for shard in shards if isinstance(shard, list) for claim in shard]


def _parse_record(digest: str, reply: Any) -> KeyRecord | None:
    if not reply:
        return None
    state, tool, client, claimed, ended, stored_error, ttl, result = reply
    times, error = (int(claimed), int(ended) if ended else None, ttl), unpack_error(stored_error)
    return KeyRecord(digest, state.decode(), tool.decode(), client.decode(), *times, error, None if error else result)


def _parse_listed(reply: list[bytes]) -> list[tuple[float, str]]:
    return [(float(since), digest_of(key.decode())) for key, since in zip(reply[::2], reply[1::2], strict=True)]


def _parse_lapsed(reply: list[list[bytes]]) -> list[LapsedClaim]:
    return [LapsedClaim(digest_of(key.decode()), tool.decode(), client.decode()) for key, tool, client in reply]


def _text_or_none(reply: Any) -> str | None:
    return reply.decode() if reply else None
