"""All of Redis: what lets any number of workers act as one."""

from callgate.store.link import StoreError
from callgate.store.store import Store

__all__ = ["Store", "StoreError"]
