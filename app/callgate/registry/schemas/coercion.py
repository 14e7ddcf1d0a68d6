"""`coerce_arguments`: reading `"10"` as 10, JSON text as its value, and null as an argument left out.

A value is converted only if its schema refuses it, and it has exactly one reading that loses nothing. The arguments
that were given are never changed: each step returns a copy, or the very same object if it converted nothing.
"""

from contextlib import suppress
from decimal import Decimal, DecimalException
from typing import Any

from callgate import jsonio
from callgate.registry.schemas.columns import MAX_DEPTH, convert_column
from callgate.registry.schemas.names import Renamer, is_reference, with_members
from callgate.registry.schemas.subschemas import Subschema, size_of, type_of

MAX_STEPS = 500
"""Each refused value that is looked at takes one step. Arguments that need more are converted by column."""
_VALUES_A_STEP = 16
"""The validator reads about this many values in the time of a step."""
_MAX_UNCONVERTED = 20
"""After this many members of one array or object, the call is sure to be refused, and its message is full."""


class _TooMuchWork(Exception):
    pass


def coerce(arguments: dict[str, Any], schema: Subschema, renamer: Renamer) -> dict[str, Any]:
    """`renamer` is for the names inside JSON text. Raises `Refused` if it does."""
    converted: dict[str, Any]
    try:
        converted = _Coercion(renamer).convert(arguments, schema, 0)
    except _TooMuchWork:
        (converted,) = convert_column([arguments], schema)
        if converted is not arguments:  # what is left may now be little enough
            with suppress(_TooMuchWork):
                converted = _Coercion(renamer).convert(converted, schema, 0)
    return converted


class _Coercion:
    def __init__(self, renamer: Renamer) -> None:
        self._renamer = renamer
        self._steps_left = MAX_STEPS

    def convert(self, value: Any, schema: Subschema, depth: int) -> Any:
        self._spend(1)
        if isinstance(value, str):
            return self._convert_text(value, schema, depth)
        if not (value and isinstance(value, dict | list)) or is_reference(value) or depth > MAX_DEPTH:
            return value
        for part in schema.parts:
            value = self._convert_members(value, part, schema, depth)
        for part in schema.parts:
            for keyword in ("anyOf", "oneOf"):
                value = self._convert_for_union(value, part.branches(keyword), depth)
            if "if" in part.keywords:
                self._spend_on_validating(value)
                if (keyword := "then" if part.child("if").accepts(value) else "else") in part.keywords:
                    value = self.convert(value, part.child(keyword), depth + 1)
        return value

    def _convert_text(self, text: str, schema: Subschema, depth: int) -> Any:
        types = schema.types or ()  # a schema that names no type gives no reason to read text as something else
        if not types or ("string" in types and schema.accepts(text)):
            return text
        value = _read(text)
        if isinstance(value, str) or type_of(value) not in types:
            return text
        if isinstance(value, dict | list):
            value = self.convert(self._renamer.restore(value, schema), schema, depth + 1)
        # Where no string is allowed, even a value that is still refused gets the model a more useful message.
        return value if "string" not in types or schema.accepts(value) else text

    def _convert_members(self, container: Any, part: Subschema, whole: Subschema, depth: int) -> Any:
        changed, left_out, unconverted = {}, set(), 0
        for key, value, schema, check_s in part.suspects(container):
            if value is None and key in part.keywords.get("properties", ()) and not whole.requires(key):
                left_out.add(key)
                continue
            if check_s is not None and isinstance(value, dict | list):
                self._spend_on_validating(value)
            if (converted := self.convert(value, schema, depth + 1)) is not value:
                changed[key] = converted
            elif not is_reference(value) and (unconverted := unconverted + 1) > _MAX_UNCONVERTED:
                break
        container = with_members(container, changed)
        return {name: it for name, it in container.items() if name not in left_out} if left_out else container

    def _convert_for_union(self, container: Any, branches: list[Subschema], depth: int) -> Any:
        branches = [branch for branch in branches if branch.allows_type_of(container)]
        if len(branches) <= 1:
            return self.convert(container, branches[0], depth + 1) if branches else container
        self._spend_on_validating(container)
        if any(branch.accepts(container) for branch in branches):
            return container
        readings = {}
        for branch in branches:
            if (reading := self.convert(container, branch, depth + 1)) is not container:
                self._spend_on_validating(reading)
                if branch.accepts(reading):
                    readings[jsonio.canonical(reading)] = reading
        return readings.popitem()[1] if len(readings) == 1 else container

    def _spend_on_validating(self, value: Any) -> None:
        self._spend(size_of(value, (self._steps_left + 1) * _VALUES_A_STEP) // _VALUES_A_STEP)

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooMuchWork


def _read(text: str) -> Any:
    """The value that `text` is the JSON of, or `text` itself if it is not JSON or reading it would lose something."""
    try:
        value = jsonio.loads(text.encode())
        if isinstance(value, dict | list):
            jsonio.dumps(value)  # raises for a number too large for a float
            return value
        if text != text.strip() or (isinstance(value, float) and Decimal(repr(value)) != Decimal(text)):
            return text
    except (ValueError, DecimalException):
        return text
    return int(Decimal(text)) if isinstance(value, float) and value.is_integer() else value
