"""`redact`: keeping the values of some arguments out of all that the gateway stores about a call."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import quote, quote_plus

from callgate import jsonio
from callgate.model import Outcome

MASK = "[redacted]"
_WITHHELD = "The call failed. Its message is withheld, as it may quote an argument that is redacted."
_MIN_CHARS = 3  # a shorter value is found in almost any text, and says little
_WORD_CHARS = 6  # a shorter value counts only where it stands alone
_PIECE_CHARS = 16
_MAX_PIECES = 20_000


class Redaction:
    """One call's redacted values: masked where they stand, and wherever other text repeats them."""

    def __init__(self, names: Sequence[str] | bool, arguments: dict[str, Any]) -> None:
        """`names` have dots to reach into objects, and through lists. True means every argument."""
        hidden: list[Any] = []
        self.arguments = arguments
        """With the named ones masked."""
        for name in list(arguments) if isinstance(names, bool) else names:
            self.arguments = _masked(self.arguments, name, hidden)
        pieces = list(islice(_pieces(hidden), _MAX_PIECES + 1))
        self._has_all_pieces = len(pieces) <= _MAX_PIECES
        self._pieces = set(pieces)

    def scrub(self, value: Any) -> Any:
        """A JSON value with every repeat of a redacted one masked in its strings and its long numbers."""
        text = "\n".join(map(jsonio.as_text, _leaves(value)))
        present = sorted((piece for piece in self._pieces if piece in text), key=len, reverse=True)
        if not present:
            return value
        choices = (
            re.escape(it) if len(it) >= _WORD_CHARS else rf"(?<![^\W_]){re.escape(it)}(?![^\W_])" for it in present
        )
        return _replaced(value, re.compile(f"{re.escape(MASK)}|(?:{'|'.join(choices)})+"))

    def scrub_failure(self, outcome: Outcome) -> Outcome:
        """Backends and validators quote what they refuse. An MCP tool's content blocks repeat its message."""
        if not (error := outcome.error):
            return outcome
        message = self.scrub(error.message) if self._has_all_pieces else _WITHHELD
        return replace(outcome, error=replace(error, message=message), content=None)


def _masked(value: Any, name: str, hidden: list[Any]) -> Any:
    if isinstance(value, list):
        return [_masked(item, name, hidden) for item in value]
    if not isinstance(value, dict):
        return value
    if name in value:
        hidden.append(value[name])
        return value | {name: MASK}
    first, _, rest = name.partition(".")
    if rest and isinstance(value.get(first), str):  # perhaps the object, sent as JSON text by mistake
        return _masked(value, first, hidden)
    return value | {first: _masked(value[first], rest, hidden)} if rest and first in value else value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif not (value is None or isinstance(value, bool)):
        yield value


def _pieces(hidden: list[Any]) -> Iterator[str]:
    """Each value as JSON, Python and URLs spell it. A long one also in pieces, as a message may quote only a part."""
    for text in map(jsonio.as_text, _leaves(hidden)):
        if len(text) < _MIN_CHARS or text == MASK:
            continue
        in_json = json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]
        for spelling in {text, *in_json, repr(text)[1:-1], quote(text, safe=""), quote_plus(text)}:
            if len(spelling) <= 3 * _PIECE_CHARS:
                yield spelling
            else:
                starts = *range(0, len(spelling) - _PIECE_CHARS, _PIECE_CHARS), len(spelling) - _PIECE_CHARS
                yield from (spelling[start : start + _PIECE_CHARS] for start in starts)
                yield spelling[starts[-2] :]  # the last two pieces may overlap


def _replaced(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {name: _replaced(member, pattern) for name, member in value.items()}
    if isinstance(value, list):
        return [_replaced(item, pattern) for item in value]
    if isinstance(value, str):
        return pattern.sub(MASK, value)
    text = jsonio.as_text(value)  # a short number, such as an amount, may equal a redacted one by chance
    return MASK if len(text) >= _WORD_CHARS and pattern.fullmatch(text) else value
