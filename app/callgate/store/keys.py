"""One call's dealings with its idempotency key."""

from dataclasses import dataclass
from typing import Any

from callgate.model import Outcome
from callgate.store.context import StoreContext
from callgate.store.leases import Lease
from callgate.store.pipeline import Reply, StoreError
from callgate.store.records import claim_keys, pack_outcome


@dataclass(slots=True)
class Terms:
    digest: str
    fingerprint: str
    """A digest of the arguments."""
    tool: str
    client: str
    repeatable: bool
    timeout_ms: int
    keep_ms: int


class Claim:
    """Replies are lists that start with what was found: see `look` in `lua/keys.lua`."""

    __slots__ = ("_context", "_is_sure", "_keys", "_lease", "_terms", "_token", "topic")

    def __init__(self, context: StoreContext, terms: Terms) -> None:
        self._context = context
        self._terms = terms
        self._keys = claim_keys(context, terms.digest)[: 1 if terms.repeatable else 2]
        self._token = context.leases.token()
        self._lease: Lease | None = None  # set from the moment that the key may be ours
        self._is_sure = False
        self.topic = self._keys[0]

    @property
    def is_unbroken(self) -> bool:
        return self._is_sure and self._lease is not None and self._lease.is_unbroken

    def read(self) -> Reply:
        terms = self._terms
        return self._context.pipeline.run("key_read", self._keys, terms.fingerprint, int(terms.repeatable), self._token)

    async def take(self, *, announce: bool) -> list[Any]:
        """Read the key and, if it is free, claim it. Unless the reply says otherwise, `record` or `release` is due."""
        terms, leases = self._terms, self._context.leases
        self._lease = Lease(leases, self._renew)
        try:
            found: list[Any] = await self._context.pipeline.run(
                "key_claim",
                self._keys,
                *(terms.fingerprint, int(terms.repeatable), self._token, leases.length_ms, self._claim_keep_ms),
                *(terms.tool, terms.client, int(announce)),
            )
        except StoreError as error:
            if not error.sent:
                self._let_go()
            raise
        self._is_sure = found[0] in (b"mine", b"taken_over")
        if not self._is_sure:
            self._let_go()
        return found

    def record(self, outcome: Outcome) -> Reply:
        terms, token, vital = self._terms, self._token, self._lease is not None
        arguments = (token, terms.keep_ms, terms.fingerprint, terms.tool, terms.client, *pack_outcome(outcome))
        self._let_go()
        run, keys, size = self._context.pipeline.run, self._keys, outcome.size
        return self._context.outcomes.write(
            lambda: run("key_record", keys, *arguments, size=size), size=size, vital=vital
        )

    def release(self) -> Reply | None:
        """Free the key, if it may be ours."""
        if self._lease is None:
            return None
        run, keys, token, bar = self._context.pipeline.run, self._keys, self._token, int(not self._is_sure)
        self._let_go()
        self._token = self._context.leases.token()
        return self._context.outcomes.write(lambda: run("key_release", keys, token, bar), vital=True)

    def keep(self, keep_ms: int) -> None:
        """Keep the key's outcome for at least this long from now."""
        self._context.outcomes.write(lambda: self._context.pipeline.run("key_keep", self._keys, keep_ms))

    @property
    def _claim_keep_ms(self) -> int:
        return self._context.leases.length_ms + self._terms.timeout_ms + self._terms.keep_ms

    def _renew(self) -> None:
        if self._lease:
            arguments = self._token, self._context.leases.length_ms, self._claim_keep_ms
            self._lease.extend_on(self._context.pipeline.run("key_renew", self._keys, *arguments))

    def _let_go(self) -> None:
        if self._lease:
            self._lease.drop()
        self._lease, self._is_sure = None, False
