"""The heart: one batch, one call, their order and the retry rule. The way of a call is `run.py`."""

from callgate.dispatch.batch import Batch
from callgate.dispatch.dispatcher import Dispatcher, Unavailable
from callgate.dispatch.observer import Observer
from callgate.dispatch.options import Options
from callgate.dispatch.order import OrderError

__all__ = ["Batch", "Dispatcher", "Observer", "Options", "OrderError", "Unavailable"]
