"""Finds where a JSON object or array ends, in bytes that arrive in pieces, without parsing them."""

import re
from collections.abc import Iterator

_TO_QUOTE = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_TO_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)


class Nesting:
    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def is_outside(self) -> bool:
        return self._depth == 0

    def ends(self, data: bytes, at: int = 0) -> Iterator[int]:
        """The offset after each bracket of `data` that closes an outermost value."""
        while at < len(data):
            if self._escaped:
                self._escaped, at = False, at + 1
            skipped = (_TO_QUOTE if self._in_string else _TO_BRACKET).match(data, at)
            assert skipped  # both patterns match the empty string
            at = skipped.end() + 1
            match data[at - 1 : at]:
                case b'"':
                    self._in_string = not self._in_string
                case b"\\":
                    self._escaped = True
                case b"{" | b"[":
                    self._depth += 1
                case b"}" | b"]":
                    self._depth -= 1
                    if self._depth == 0:
                        yield at
