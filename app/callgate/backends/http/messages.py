"""A request and its response, apart from how they travel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class Request:
    """What a call's arguments became. `path` and `query` are already escaped."""

    method: str
    path: str
    query: Sequence[tuple[str, str]] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None


@dataclass(slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    body: bytes
    """Decompressed. It is whole for a 2xx; for any other status it may be only the start."""
