"""Reading a large outcome from its key, which any number of duplicates may want at the same moment."""

import asyncio
from collections.abc import Callable, Hashable

from callgate.memory import Account, Reservation
from callgate.store import KeyState

_under_way: dict[Hashable, asyncio.Future[KeyState]] = {}


async def read_large(
    what: Hashable, size: int, account: Account, read: Callable[[], asyncio.Future[KeyState]]
) -> KeyState:
    """Wait for room, as each call makes an event of the outcome. Calls that then want the same `what` share a read."""
    memory = Reservation(account)
    try:
        await memory.wait_for(size)
        reading = _under_way.get(what)
        if reading is None:
            reading = _under_way[what] = read()
            reading.add_done_callback(lambda _: _under_way.pop(what))
        return await asyncio.shield(reading)  # one call's abort must not end the read for the others
    finally:
        memory.release()
