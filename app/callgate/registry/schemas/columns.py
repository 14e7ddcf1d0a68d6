"""Coercion for arguments with too many refused values to look at one by one, such as a table written in strings.

All values that share a subschema form a column, and a column is converted as a whole, for about the cost of parsing
it. Only the plainest cases are dealt with: numbers and booleans as text, and null for an optional property. What is
converted here gets the value that `coercion` would give it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from callgate import jsonio
from callgate.registry.schemas.names import is_reference
from callgate.registry.schemas.subschemas import Subschema

MAX_DEPTH = 32
_SPELLINGS = {
    # A float holds any 15 digits exactly.
    "number": r"-?+(?:[1-9][0-9]{0,99}+|0)|(?=[-.0-9]{3,16},)-?(?:0|[1-9][0-9]*)\.[0-9]+",
    "boolean": "true|false",
}
_ZERO_FRACTION = re.compile(r"\.0+,")


def convert_column(column: list[Any], schema: Subschema, depth: int = 0) -> list[Any]:
    """The converted values in their order, or `column` itself if none is converted. No value is changed in place."""
    types = set(map(type, column)) if depth <= MAX_DEPTH else set()
    if len(types) == 1:
        return _convert_alike(column, schema, depth)
    for kind in types & {str, dict, list}:
        alike = [value for value in column if type(value) is kind]
        if (converted := _convert_alike(alike, schema, depth)) is not alike:
            replacements = iter(converted)
            column = [next(replacements) if type(value) is kind else value for value in column]
    return column


def _convert_alike(values: list[Any], schema: Subschema, depth: int) -> list[Any]:
    """`values` are all of one type."""
    if isinstance(first := values[0], str):
        return _read_texts(values, schema)
    if isinstance(first, dict | list):
        convert = _convert_objects if isinstance(first, dict) else _convert_arrays
        for certain in _certain_schemas(schema, first):
            values = convert(values, certain, depth)
    return values


def _certain_schemas(schema: Subschema, sample: Any) -> Iterator[Subschema]:
    """`schema`, and of each union in it the only branch for a value of this type, as in "a list or null"."""
    yield schema
    for part in schema.parts:
        for keyword in ("anyOf", "oneOf"):
            if len(branches := [it for it in part.branches(keyword) if it.allows_type_of(sample)]) == 1:
                yield from branches


def _read_texts(texts: list[str], schema: Subschema) -> list[Any]:
    """All of them are read, or none."""
    types = schema.types or frozenset()
    spelling = "|".join(pattern for name, pattern in _SPELLINGS.items() if name in types)
    if not spelling or "string" in types:
        return texts
    joined = ",".join(texts) + ","
    if joined.count(",") != len(texts) or not re.fullmatch(f"(?:(?:{spelling}),)++", joined):
        return texts
    values: list[Any] = jsonio.loads(f"[{_ZERO_FRACTION.sub(',', joined)[:-1]}]".encode())
    return values


def _convert_arrays(arrays: list[Any], schema: Subschema, depth: int) -> list[Any]:
    for part in schema.parts:
        if "items" in part.keywords and "prefixItems" not in part.keywords:
            is_one = len(arrays) == 1  # which spares two copies of a long array
            items = arrays[0] if is_one else list(chain.from_iterable(arrays))
            if (converted := convert_column(items, part.child("items"), depth + 1)) is not items:
                replacements = iter(converted)
                arrays = [converted] if is_one else [list(islice(replacements, len(array))) for array in arrays]
    return arrays


def _convert_objects(rows: list[Any], schema: Subschema, depth: int) -> list[Any]:
    for part in schema.parts:
        if part.keywords.get("properties"):
            rows = _convert_properties(rows, part, schema, depth)
        elif "additionalProperties" in part.keywords and "patternProperties" not in part.keywords:
            rows = _convert_maps(rows, part.child("additionalProperties"), depth)
    return rows


def _convert_maps(maps: list[Any], schema: Subschema, depth: int) -> list[Any]:
    values = list(chain.from_iterable(map(dict.values, maps)))
    if any(map(is_reference, maps)) or (converted := convert_column(values, schema, depth + 1)) is values:
        return maps
    replacements = iter(converted)
    return [dict(zip(names, replacements, strict=False)) for names in maps]


def _convert_properties(rows: list[Any], part: Subschema, whole: Subschema, depth: int) -> list[Any]:
    copies, is_changed = [row and row.copy() for row in rows], False
    declared = part.keywords["properties"]
    holders = defaultdict(list)  # for each name, the rows that have it
    for row in copies:
        for name in row:
            if name in declared:
                holders[name].append(row)
    for name in holders:
        schema, column = part.child("properties", name), list(map(itemgetter(name), holders[name]))
        if (converted := convert_column(column, schema, depth + 1)) is not column:
            is_changed = True
            for row, value in zip(holders[name], converted, strict=True):
                row[name] = value
        if None in column and not whole.requires(name) and not schema.accepts(None):
            is_changed = True
            for row in holders[name]:
                if row[name] is None:
                    del row[name]
    return copies if is_changed else rows
