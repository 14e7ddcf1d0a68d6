"""Properties whose names providers refuse, such as `filter[id]`: their published names, and the way back."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from callgate.model import Kind, Refused
from callgate.registry.schemas.dialects import Schema, walk
from callgate.registry.schemas.subschemas import Subschema, own_property_names

_MAX_CHARS = 64
_ACCEPTED = re.compile(rf"[A-Za-z0-9_.-]{{1,{_MAX_CHARS}}}")
"""Anthropic's rule, which holds for Claude on Bedrock too. The other providers have none."""
_COMPARISONS = {"<=": "_lte_", ">=": "_gte_", "!=": "_ne_", "<": "_lt_", ">": "_gt_"}
_COMPARISON = re.compile("|".join(_COMPARISONS))
_DIGEST_CHARS = 6


def published_names(schema: Schema) -> dict[str, str]:
    """A new name for each property that needs one, at any depth. It differs from every other name in the schema."""
    taken = {name for _, subschema in walk(schema) for name in own_property_names(subschema)}
    plain = {name: plain_name(name) for name in sorted(taken) if not _ACCEPTED.fullmatch(name)}
    uses = Counter(plain.values())
    published = {}
    for name, candidate in plain.items():
        is_usable, seed = uses[candidate] == 1 and 0 < len(candidate) <= _MAX_CHARS, name
        while not is_usable or candidate in taken:
            # A digest and not a count, so that a name never passes to another property when the schema changes.
            seed = hashlib.sha256(seed.encode()).hexdigest()
            stem = plain[name][: _MAX_CHARS - _DIGEST_CHARS - 1] or "property"
            is_usable, candidate = True, f"{stem}_{seed[:_DIGEST_CHARS]}"
        published[name] = candidate
        taken.add(candidate)
    return published


def plain_name(name: str) -> str:
    """`filter[id]` as `filter_id`, `Before<` as `Before_lt`, and `año` as `ano`."""
    letters = "".join(it for it in unicodedata.normalize("NFKD", name) if not unicodedata.combining(it))
    words = re.findall(r"[A-Za-z0-9]+", _COMPARISON.sub(lambda sign: _COMPARISONS[sign[0]], letters))
    return re.sub(r"^(?=[0-9])", "_", "_".join(words))


def is_reference(value: Any) -> bool:
    """Whether it may stand for another call's result. Such a value is left as it is, until that has replaced it."""
    return isinstance(value, dict) and "$result" in value and value.keys() <= {"$result", "pointer"}


class Renamer:
    """Gives properties their own names back, in the places where the schema declares them and nowhere else."""

    def __init__(self, published: Mapping[str, str]) -> None:
        self._published = published
        self._places: dict[frozenset[Subschema], _Place | None] = {}

    def restore(self, value: Any, schema: Subschema) -> Any:
        """`value` itself if nothing in it is to be renamed, or else a copy. Raises `Refused`."""
        place = self._place([schema]) if self._published else None
        return self._restore(value, place) if place else value

    def _restore(self, value: Any, place: "_Place") -> Any:
        if not isinstance(value, (dict, list)) or is_reference(value):
            return value
        if isinstance(value, dict) and not place.originals.keys().isdisjoint(value):
            value = _renamed(value, place.originals)
        changed = {}
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            inner = member and isinstance(member, (dict, list)) and self._inner_place(place, key)
            if inner and (restored := self._restore(member, inner)) is not member:
                changed[key] = restored
        return with_members(value, changed)

    def _inner_place(self, place: "_Place", key: str | int) -> "_Place | None":
        if isinstance(key, int):
            key = min(key, place.tuple_length)
        if key in place.inner:
            return place.inner[key]
        inner = self._place(found for part in place.parts for found in part.schemas_for(key))
        if isinstance(key, int) or key in place.declared:  # other names are the caller's, and without number
            place.inner[key] = inner
        return inner

    def _place(self, schemas: Iterable[Subschema]) -> "_Place | None":
        """None if no property at or below these subschemas is renamed."""
        key = frozenset(schemas)
        if key not in self._places:
            has_renamed = any(not it.property_names.isdisjoint(self._published) for it in key)
            self._places[key] = _Place(key, self._published) if has_renamed else None
        return self._places[key]


class _Place:
    """A place in the arguments, with every subschema that may describe it."""

    def __init__(self, schemas: Iterable[Subschema], published: Mapping[str, str]) -> None:
        self.parts = {part for schema in schemas for part in schema.possible_parts}
        self.declared = {name for part in self.parts for name in own_property_names(part.keywords)}
        self.originals = {published[name]: name for name in self.declared if name in published}
        self.tuple_length = max(len(part.keywords.get("prefixItems", ())) for part in self.parts)
        self.inner: dict[str | int, _Place | None] = {}


def with_members(container: Any, changed: Mapping[Any, Any]) -> Any:
    """A copy of an array or object with these members replaced, or the same one if there are none."""
    copy = container.copy() if changed else container
    for key, member in changed.items():
        copy[key] = member
    return copy


def _renamed(members: dict[str, Any], originals: Mapping[str, str]) -> dict[str, Any]:
    renamed = {originals.get(name, name): value for name, value in members.items()}
    if len(renamed) < len(members):
        name = next(name for name, original in originals.items() if name in members and original in members)
        raise Refused(Kind.SCHEMA, f"{name!r} and {originals[name]!r} are two names for one argument. Send only one.")
    return renamed
