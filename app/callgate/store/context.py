"""What every kind of record needs."""

from dataclasses import dataclass

from callgate.store.leases import Leases
from callgate.store.pipeline import RedisPipeline
from callgate.store.retry_queue import RetryQueue
from callgate.store.signals import Signals


@dataclass(frozen=True)
class StoreContext:
    pipeline: RedisPipeline
    signals: Signals
    leases: Leases
    outcomes: RetryQueue
    events: RetryQueue
    batch_ttl_ms: int

    def key(self, kind: str, tag: str, rest: str = "") -> str:
        """In a cluster, keys with one `tag` lie together."""
        return f"{self.pipeline.prefix}:{kind}:{{{tag}}}{rest}"
