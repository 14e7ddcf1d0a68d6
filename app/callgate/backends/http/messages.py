"""A request and its response, apart from how they travel."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class Request:
    """What a call's arguments became. `path` and `query` are already escaped."""

    method: str
    path: str
    query: Sequence[tuple[str, str | None]] = ()
    """A parameter whose value is None is written without `=`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None
    answering_redirects: Container[int] = ()
    """The 3xx statuses that are this request's answer, and so a success. No redirect is ever followed."""
    is_from_root: bool = False
    """Whether `path` begins at the backend's origin, and not after its `base_url`."""


@dataclass(slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    body: bytes
    """Decompressed. It is whole for a 2xx; for any other status it may be only the start."""
