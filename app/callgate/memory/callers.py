"""Waiting for a caller to send or to read, in a way that the budget can cut off."""

import asyncio
import math
from enum import Enum
from types import TracebackType
from typing import Protocol


class Holder(Protocol):
    """A request's account, as far as the budget and its waits need to know it."""

    client: str
    serial: int
    held: int
    reserved: int
    caller_waits: set["CallerWait"]
    """Those of the whole worker."""


class Patience(Enum):
    """For how many seconds a caller may make no progress while memory is short."""

    CAN_RESUME = 3
    CAN_RESEND = 5
    CANNOT_RESUME = 30
    WOULD_LOSE_A_WRITE = math.inf


class CutOff(Exception):
    """The caller made no progress while others needed the memory that it holds."""


class CallerWait:
    """Enter it around each wait for a caller to send or to read. It raises `CutOff` there if the budget so decides."""

    __slots__ = ("_is_cut_off", "_task", "account", "lag_s", "patience")

    def __init__(self, account: Holder, patience: Patience) -> None:
        self.account = account
        self.patience = patience
        self.lag_s = 0.0
        """It adds up over all waits. Set it to 0 when the caller has made real progress."""
        self._is_cut_off = False

    @property
    def is_overdue(self) -> bool:
        return bool(self.lag_s >= self.patience.value)

    def cut_off(self) -> None:
        self._is_cut_off = True
        self._task.cancel()

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task: asyncio.Task[object] = task
        self.account.caller_waits.add(self)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.account.caller_waits.discard(self)
        if self._is_cut_off and not self._task.uncancel():
            raise CutOff from None
