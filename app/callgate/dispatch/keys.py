"""A call's idempotency key: where it comes from, and what the call does about the state that it is in."""

import hashlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from callgate import jsonio
from callgate.config.template import lookup
from callgate.dispatch.admission import store_is_down
from callgate.dispatch.retry import patience_ms
from callgate.model import Call, Caller, Kind, Outcome, Refused
from callgate.registry import Tool
from callgate.store import StoreError
from callgate.store.keys import Claim
from callgate.store.pipeline import Reply
from callgate.store.records import unpack_outcome
from callgate.store.signals import Signals
from callgate.tasks import wait_for_event

_FREE = [b"free"]
_CONFLICT = "This idempotency key was already used with other arguments. Nothing was run now; use a new key."
_LAPSED = "The worker that was running this write is gone, and nobody knows whether it ran. Check before repeating it."
_IMPATIENT = "Another call with the same key is still running. Send this one again to get its outcome."


def key_digest(call: Call, tool: Tool, arguments: Mapping[str, Any], caller: Caller, *, by_index: bool) -> str | None:
    """Backends and Redis hold these digests, so this must never change."""
    source: list[Any]
    if call.idempotency_key is not None:
        source = ["call", call.idempotency_key]
    elif (values := [lookup(arguments, name) for name in tool.policy.key_from]) and None not in values:
        source = ["arguments", dict(zip(tool.policy.key_from, values, strict=True))]
    elif caller.request_key is not None:
        source = ["request", caller.request_key, call.index if by_index else call.id]
    else:
        return None
    return fingerprint([caller.client.name, dict(caller.context), tool.name, *source])


def fingerprint(value: Any) -> str:
    return hashlib.sha256(jsonio.canonical(value)).hexdigest()


class NoKey:
    """A call without a key meets no other, and leaves nothing behind."""

    met_another = False
    """Whether another call under this key may have run."""

    @property
    def is_held(self) -> bool:
        return True

    async def is_free(self) -> bool:
        return True

    async def claim(self) -> bool:
        return True

    async def shared_outcome(self) -> Outcome | None:
        return None

    def tell_of_rivals(self, listener: Callable[[], None] | None) -> None: ...

    def release(self) -> Reply | None:
        return None

    def record(self, outcome: Outcome) -> Reply | None:
        return None

    def keep(self, keep_ms: int) -> None: ...


class Key(NoKey):
    def __init__(self, claim: Claim, signals: Signals, tool: Tool, timeout_ms: int) -> None:
        self._claim = claim
        self._signals = signals
        self._is_write = tool.is_write
        self._policy = tool.policy
        self._timeout_ms = timeout_ms
        self._give_up_at: float | None = None
        self._listener: Callable[[], None] | None = None
        self._found: list[Any] = _FREE

    @property
    def is_held(self) -> bool:
        """Whether an attempt may start. A write needs a lease that nobody can have seen lapse."""
        return not self._is_write or self._claim.is_unbroken

    async def is_free(self) -> bool:
        if self._found[0] in (b"mine", b"taken_over"):
            return True
        try:
            return self._learn(await self._claim.read())
        except StoreError:
            return self._without_store()

    async def claim(self) -> bool:
        announce = self._listener is not None
        self.tell_of_rivals(None)
        try:
            return self._learn(await self._claim.take(announce=announce))
        except StoreError:
            return self._without_store()

    async def shared_outcome(self) -> Outcome | None:
        """The outcome of whoever has the key, once there is one. None if the key is free. Raises `Refused`."""
        if self._found[0] == b"claimed":
            await self._outwait()
        match self._found:
            case [b"outcome", *fields]:
                return unpack_outcome(fields)
            case [b"conflict"]:
                raise Refused(Kind.CONFLICT, _CONFLICT)
            case [b"lapsed"]:
                raise Refused(Kind.OUTCOME_UNKNOWN, _LAPSED)
        return None

    def tell_of_rivals(self, listener: Callable[[], None] | None) -> None:
        """Call `listener` when another call claims the key."""
        if self._listener:
            self._signals.forget(self._claim.topic, self._listener)
        self._listener = listener
        if listener:
            self._signals.listen(self._claim.topic, listener)

    def release(self) -> Reply | None:
        self.tell_of_rivals(None)
        if self._found[0] in (b"mine", b"taken_over"):
            self._found = _FREE
        return self._claim.release()

    def record(self, outcome: Outcome) -> Reply | None:
        return self._claim.record(outcome)

    def keep(self, keep_ms: int) -> None:
        self._claim.keep(keep_ms)

    async def _outwait(self) -> None:
        self._give_up_at = self._give_up_at or time.monotonic() + patience_ms(self._policy, self._timeout_ms) / 1000
        with self._signals.watch(self._claim.topic) as changed:
            while not await self.is_free() and self._found[0] == b"claimed":
                if (patience_s := self._give_up_at - time.monotonic()) <= 0:
                    raise Refused(Kind.TIMEOUT, _IMPATIENT)
                await wait_for_event(changed, min(patience_s, (self._found[1] + 1) / 1000))
                changed.clear()

    def _learn(self, found: list[Any]) -> bool:
        self._found = found
        if found[0] in (b"free", b"mine"):
            self.met_another &= not self._is_write  # a write frees its key only if it did not run
            return True
        self.met_another = True
        return bool(found[0] == b"taken_over")

    def _without_store(self) -> bool:
        if self._is_write and self.met_another:
            raise Refused(Kind.TRANSIENT, f"The gateway's store cannot be reached. {_IMPATIENT}")
        if self._is_write:
            raise store_is_down()
        self._found = _FREE
        return True
