"""All of Redis: what lets any number of workers act as one."""

from callgate.store.pipeline import StoreError
from callgate.store.store import Store

__all__ = ["Store", "StoreError"]
