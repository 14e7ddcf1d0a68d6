"""Looking at keys and freeing them, for the operator who must settle an uncertain write."""

import asyncio
import heapq
from dataclasses import dataclass
from typing import Literal

from callgate.model import Error
from callgate.store.context import StoreContext
from callgate.store.records import SHARDS, claim_keys, digest_of, uncertain_key, unpack_error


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


class KeyAdmin:
    def __init__(self, context: StoreContext) -> None:
        self._context = context

    async def inspect(self, digest: str, *, with_result: bool = True) -> KeyRecord | None:
        found = await self._context.pipeline.run("key_inspect", claim_keys(self._context, digest), int(with_result))
        if not found:
            return None
        state, tool, client, claimed, ended, error, ttl, result = found
        times = int(claimed), int(ended) if ended else None, ttl
        failure = unpack_error(error)
        return KeyRecord(
            digest, state.decode(), tool.decode(), client.decode(), *times, failure, None if failure else result
        )

    async def free(self, digest: str) -> str | None:
        """Free a key unless it is running. Returns the state that it was in, or None if it was free."""
        state = await self._context.pipeline.run("key_free", claim_keys(self._context, digest))
        return state.decode() if state else None

    async def uncertain(self, count: int) -> list[KeyRecord]:
        """The newest keyed writes that may have run and did not end `ok`, without their results."""
        run = self._context.pipeline.run
        shards = await asyncio.gather(
            *(run("key_uncertain", [uncertain_key(self._context, it)], count) for it in SHARDS)
        )
        listed = ((float(since), key) for shard in shards for key, since in zip(shard[::2], shard[1::2], strict=True))
        newest = (digest_of(key.decode()) for _, key in heapq.nlargest(count, listed))
        records = await asyncio.gather(*(self.inspect(digest, with_result=False) for digest in newest))
        return [record for record in records if record and (record.state == "lapsed" or record.error)]
