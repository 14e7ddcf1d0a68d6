"""A schema as a graph of its subschemas, each of which can say whether it accepts a value.

The validator's yes or no is quick, but its errors are not: it builds all of them before giving the first, each with a
copy of its value, and one for every branch of a union. So whatever must know *where* a value is wrong walks down this
graph instead, and only ever asks yes or no.
"""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import jsonschema_rs
from jsonpointer import escape

from callgate.registry.schemas.dialects import Schema, as_object, resolve, walk
from callgate.registry.schemas.patterns import compilable, compile_backtracking, with_compilable_patterns

Check = Callable[[Any], bool]

_URI = "callgate:///arguments"
_GROUP_SIZE = 64
"""The members of a longer array or object are validated this many at a time."""
_SMALL_SIZE = 64
_CHARS_A_VALUE = 64
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


class Suspect(NamedTuple):
    """A member of an array or object that may be invalid."""

    key: Any
    value: Any
    schema: "Subschema"
    check_s: float | None
    """The time that it took to find it invalid. None if it was not validated, and so may be valid."""


class Graph:
    """The subschemas of one schema in 2020-12. Each is made, and compiled, when it is first needed."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._nodes: dict[str, Subschema] = {}

    @property
    def root(self) -> "Subschema":
        return self.node("", self.schema)

    def node(self, pointer: str, schema: Any) -> "Subschema":
        if pointer not in self._nodes:
            self._nodes[pointer] = Subschema(self, pointer, as_object(schema))
        return self._nodes[pointer]

    def compile(self, schema: Schema) -> Check:
        """`schema` may hold the `reference` of any node."""
        return compile_backtracking(schema, registry=self._registry).is_valid

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(_URI, with_compilable_patterns(self.schema))])


class Subschema:
    """One node of a `Graph`."""

    def __init__(self, graph: Graph, pointer: str, keywords: Schema) -> None:
        self.keywords = keywords
        self._graph = graph
        self._pointer = pointer
        self._checks: dict[str, Check] = {}

    @property
    def reference(self) -> Schema:
        return {"$ref": f"{_URI}#{quote(self._pointer)}"}

    @cached_property
    def accepts(self) -> Check:
        return self._graph.compile(self.reference)

    def satisfies(self, keyword: str, value: Any) -> bool:
        """Validate by one keyword alone. It must be one that holds no subschema."""
        if keyword not in self._checks:
            self._checks[keyword] = self._graph.compile(with_compilable_patterns({keyword: self.keywords[keyword]}))
        return self._checks[keyword](value)

    def child(self, keyword: str, key: str | int | None = None) -> "Subschema":
        if key is None:
            return self._graph.node(f"{self._pointer}/{keyword}", self.keywords[keyword])
        step = compilable(str(key)) if keyword == "patternProperties" else str(key)
        return self._graph.node(f"{self._pointer}/{keyword}/{escape(step)}", self.keywords[keyword][key])

    def branches(self, keyword: str) -> list["Subschema"]:
        return [self.child(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    @cached_property
    def parts(self) -> list["Subschema"]:
        """This subschema and those that a value must satisfy with it, through `$ref` and `allOf`."""
        return _closure(self, lambda node: [*node._referred(), *node.branches("allOf")])

    @cached_property
    def possible_parts(self) -> list["Subschema"]:
        """`parts`, and those that apply to some values only, such as the branches of a union."""
        return _closure(self, Subschema._applied_in_place)

    @cached_property
    def property_names(self) -> set[str]:
        """Those that are declared or required, here or at any depth below."""
        nodes = _closure(self, Subschema._descendants)
        return {name for node in nodes for name in own_property_names(node.keywords)}

    @cached_property
    def types(self) -> frozenset[str] | None:
        """The `type_of` each value that it can accept, or None if it does not say."""
        self.types = None  # what a schema that refers to itself sees meanwhile
        stated = [types for part in self.parts for types in part._stated_types()]
        return frozenset.intersection(*stated) if stated else None

    def allows_type_of(self, value: Any) -> bool:
        return self.types is None or type_of(value) in self.types

    def requires(self, name: str) -> bool:
        return any(name in part.keywords.get("required", ()) for part in self.parts)

    def schemas_for(self, key: str | int) -> list["Subschema"]:
        """What this node's own keywords ask of the member with this name, or the item with this index."""
        keywords = self.keywords
        if isinstance(key, int):
            if key < len(keywords.get("prefixItems", ())):
                return [self.child("prefixItems", key)]
            return [self.child("items")] if "items" in keywords else []
        found = [self.child("properties", key)] if key in keywords.get("properties", ()) else []
        found += (node for matches, node in self._pattern_properties if matches(key))
        return found or ([self.child("additionalProperties")] if "additionalProperties" in keywords else [])

    def suspects(self, container: dict[str, Any] | list[Any]) -> Iterator[Suspect]:
        """The members that this node's own keywords refuse, lazily and in order.

        The last large member of a group is given without being validated. The caller is about to look inside it, and
        validating it first would read a deeply nested value once for each level above it.
        """
        for group, group_s in self._groups(container):
            last_large = next((key for key, value in reversed(group) if is_large(value)), None)
            for key, value in group:
                for schema in self.schemas_for(key):
                    if key == last_large:
                        yield Suspect(key, value, schema, group_s)
                    elif (check_s := _time_to_refuse(schema.accepts, value)) is not None:
                        yield Suspect(key, value, schema, check_s + (group_s or 0))

    def _groups(self, container: dict[str, Any] | list[Any]) -> Iterator[tuple[list[tuple[Any, Any]], float | None]]:
        """The groups of members that may hold an invalid one, each with the time spent on validating it."""
        if len(container) <= _GROUP_SIZE:
            yield list(container.items() if isinstance(container, dict) else enumerate(container)), None
        elif isinstance(container, dict):
            members, accepts = iter(container.items()), self._accepts_members
            while group := dict(islice(members, _GROUP_SIZE)):
                if (check_s := _time_to_refuse(accepts, group)) is not None:
                    yield list(group.items()), check_s
        else:
            prefix = len(self.keywords.get("prefixItems", ()))
            yield list(enumerate(container[:prefix])), None
            for start in range(prefix, len(container) if "items" in self.keywords else 0, _GROUP_SIZE):
                items = container[start : start + _GROUP_SIZE]
                if (check_s := _time_to_refuse(self._accepts_items, items)) is not None:
                    yield list(enumerate(items, start)), check_s

    @cached_property
    def _accepts_items(self) -> Check:
        return self._graph.compile({"items": self.child("items").reference})

    @cached_property
    def _accepts_members(self) -> Check:
        schema: Schema = {}
        for keyword, spell in (("properties", str), ("patternProperties", compilable)):
            schema[keyword] = {spell(it): self.child(keyword, it).reference for it in self.keywords.get(keyword, ())}
        if "additionalProperties" in self.keywords:
            schema["additionalProperties"] = self.child("additionalProperties").reference
        return self._graph.compile(schema)

    @cached_property
    def _pattern_properties(self) -> list[tuple[Check, "Subschema"]]:
        return [
            (self._graph.compile({"pattern": compilable(pattern)}), self.child("patternProperties", pattern))
            for pattern in self.keywords.get("patternProperties", ())
        ]

    def _referred(self) -> list["Subschema"]:
        reference = self.keywords.get("$ref", "")
        target = resolve(self._graph.schema, reference)
        return [] if target is None else [self._graph.node(unquote(reference[1:]), target)]

    def _applied_in_place(self) -> list["Subschema"]:
        return [
            *self._referred(),
            *(branch for keyword in ("allOf", "anyOf", "oneOf") for branch in self.branches(keyword)),
            *(self.child(keyword) for keyword in ("if", "then", "else", "not") if keyword in self.keywords),
            *(self.child("dependentSchemas", name) for name in self.keywords.get("dependentSchemas", ())),
        ]

    def _descendants(self) -> list["Subschema"]:
        below = (self._graph.node(*found) for found in walk(self.keywords, self._pointer))
        return [*below, *self._referred()]

    def _stated_types(self) -> Iterator[frozenset[str]]:
        keywords = self.keywords
        if "type" in keywords:
            yield frozenset("number" if name == "integer" else name for name in type_names(keywords))
        if "enum" in keywords or "const" in keywords:
            yield frozenset(map(type_of, keywords.get("enum", [keywords.get("const")])))
        for keyword in keywords.keys() & {"anyOf", "oneOf"}:
            stated = [branch.types for branch in self.branches(keyword)]
            if None not in stated:
                yield frozenset(name for types in stated for name in types or ())


def type_of(value: Any) -> str:
    """Its JSON type. Integers count as numbers."""
    return _TYPES.get(type(value), "null")


def type_names(schema: Schema) -> list[str]:
    stated = schema.get("type", [])
    return [stated] if isinstance(stated, str) else list(stated)


def own_property_names(schema: Schema) -> list[str]:
    return [*schema.get("properties", ()), *schema.get("required", ())]


def size_of(value: Any, limit: int) -> int:
    """How many values it holds at any depth, a long string counting as several. Counting stops beyond `limit`."""
    size, pending = 0, [value]
    while pending and size <= limit:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value) // _CHARS_A_VALUE
        elif isinstance(value, dict | list) and (size := size + len(value)) <= limit:
            pending += value.values() if isinstance(value, dict) else value
    return size


def is_large(value: Any) -> bool:
    return isinstance(value, (dict, list, str)) and size_of(value, _SMALL_SIZE) > _SMALL_SIZE


def _time_to_refuse(accepts: Check, value: Any) -> float | None:
    began = time.perf_counter()
    return None if accepts(value) else time.perf_counter() - began


def _closure(start: Subschema, neighbours: Callable[[Subschema], list[Subschema]]) -> list[Subschema]:
    found, seen = [start], {start}
    for node in found:  # grows as it is read
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found
