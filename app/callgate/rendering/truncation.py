"""Cutting a text to a length, saying what was left out. JSON is cut by its structure, so that it stays valid."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

_MIN_VALUE_CHARS = 64
"""Room for a notice of what was left out, and for the brackets or quotes around it."""
_quote = json.JSONEncoder(ensure_ascii=False).encode


class _Number(str):
    """A number as it was written. A float would round it."""


def cut(text: str, limit: int) -> str:
    """`text` in at most `limit` characters."""
    if len(text) <= limit:
        return text
    if text.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):  # it is not JSON after all
            if written := _Writer().fit(json.loads(text, parse_float=_Number), limit):
                return written
    notice = f"\n[cut: the result has {len(text)} characters]"
    if len(notice) > limit:
        notice = "…"[:limit]
    return text[: limit - len(notice)] + notice


def share(sizes: Sequence[int], total: int) -> list[int]:
    """Divide `total` evenly. What a small size does not need goes to the larger ones."""
    shares = list(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], total // (len(sizes) - done))
        total -= shares[index]
    return shares


class _Writer:
    """Writes one parsed document as JSON, within a number of characters."""

    def __init__(self) -> None:
        self._longer_than: dict[int, int] = {}
        """By its id, a length that an array or object has proved to exceed. This spares each level above it a try."""

    def fit(self, value: Any, room: int) -> str | None:
        """The JSON of as much of `value` as fits, or None if not even a notice does."""
        if whole := self._whole(value, room):
            return whole
        if isinstance(value, dict):
            written = self._fit_every_member(value, room) or self._fit_first_entries(value, room)
        elif isinstance(value, list):
            written = self._fit_first_entries(value, room)
        else:
            written = _fit_string(str(value), room)
        return next((it for it in (written, '"[cut]"') if len(it) <= room), None)

    def _fit_every_member(self, members: dict[str, Any], room: int) -> str | None:
        """Cut the longest values and keep every name, so that a total or a cursor after a long list survives."""
        if len(members) > room:
            return None
        labels = [f"{_quote(name)}:" for name in members]
        room -= sum(map(len, labels)) + len(labels) + 1
        sizes = [len(whole) if (whole := self._whole(value, room)) else room + 1 for value in members.values()]
        shares = share(sizes, room)
        if room < 0 or any(given < min(size, _MIN_VALUE_CHARS) for given, size in zip(shares, sizes, strict=True)):
            return None
        written = map(self.fit, members.values(), shares)
        return "{" + ",".join(f"{label}{value}" for label, value in zip(labels, written, strict=True)) + "}"

    def _fit_first_entries(self, container: dict[str, Any] | list[Any], room: int) -> str:
        """Keep whole entries from the start, and end with a notice that counts the others."""

        def notice(left_out: int) -> str:
            count = f"{left_out} of {len(container)}"
            is_list = isinstance(container, list)
            return f'"[cut: {count} items left out]"' if is_list else f'"[cut]":"{count} members left out"'

        kept: list[str] = []
        left = room - len(notice(len(container))) - 2
        for label, value in _entries(container):
            space = left - len(label) - 1
            # An entry is cut only if leaving it out would waste most of the room.
            written = self.fit(value, space) if space >= max(room // 2, _MIN_VALUE_CHARS) else self._whole(value, space)
            if written is None:
                break
            kept.append(label + written)
            left = space - len(written)
        if len(kept) < len(container):
            kept.append(notice(len(container) - len(kept)))
        return _enclose(container, kept)

    def _whole(self, value: Any, room: int) -> str | None:
        """The JSON of `value`, or None as soon as it proves longer than `room`."""
        if not isinstance(value, dict | list):
            written = str(value) if type(value) in (int, _Number) else _quote(value)
            return written if len(written) <= room else None
        if room <= self._longer_than.get(id(value), 1):
            return None
        entries, left = [], room - 1
        for label, member in _entries(value):
            left -= len(label) + 1
            if (entry := self._whole(member, left)) is None:
                self._longer_than[id(value)] = room
                return None
            entries.append(label + entry)
            left -= len(entry)
        return _enclose(value, entries)


def _fit_string(text: str, room: int) -> str:
    length = min(room, len(text))
    while True:
        written = _quote(f"{text[:length]}[cut: {len(text) - length} of {len(text)} characters left out]")
        if len(written) <= room or not length:
            return written
        length = max(0, length * room // len(written) - 1)  # escapes make the JSON longer than the text


def _entries(container: dict[str, Any] | list[Any]) -> Iterator[tuple[str, Any]]:
    """Each value, after the text that goes before it: a member's name, or nothing for an item."""
    if isinstance(container, list):
        return (("", item) for item in container)
    return ((f"{_quote(name)}:", value) for name, value in container.items())


def _enclose(container: dict[str, Any] | list[Any], entries: list[str]) -> str:
    return f"[{','.join(entries)}]" if isinstance(container, list) else f"{{{','.join(entries)}}}"
