"""The gateway's server-sent events, from bytes. Text is not split into lines, as a result may hold U+2028."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from callgate.client.results import Json


class Event(NamedTuple):
    """One of the gateway's events. `id` is empty if the event is not stored."""

    name: str
    id: str
    data: Json


Listener = Callable[[Event], None]


class EventReader:
    """Parses one response's events from chunks that may end anywhere."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> Iterator[Event]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, self._partial = b"".join([*self._partial, end]).strip(), []
            if line:
                name, _, value = line.partition(b":")
                self._fields[name] = value.lstrip()
                continue
            fields, self._fields = self._fields, {}
            if b"data" in fields:
                yield Event(
                    fields.get(b"event", b"").decode(), fields.get(b"id", b"").decode(), json.loads(fields[b"data"])
                )
        self._partial.append(rest)
