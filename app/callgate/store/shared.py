"""What every kind of record needs."""

from dataclasses import dataclass

from callgate.store.backlog import Backlog
from callgate.store.leases import Leases
from callgate.store.link import Link
from callgate.store.signals import Signals


@dataclass(frozen=True)
class Shared:
    link: Link
    signals: Signals
    leases: Leases
    outcomes: Backlog
    events: Backlog
    batch_ttl_ms: int

    def key(self, kind: str, tag: str, rest: str = "") -> str:
        """In a cluster, keys with one `tag` lie together."""
        return f"{self.link.prefix}:{kind}:{{{tag}}}{rest}"
