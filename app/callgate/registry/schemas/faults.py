"""Saying where and why a value breaks its schema, for about the cost of validating it once more."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse, islice
from typing import Any

from jsonpointer import escape

from callgate import jsonio
from callgate.registry.schemas.subschemas import Subschema, Suspect, is_large, type_names

_MAX_FAULT_CHARS = 300
_MAX_NAMES = 20
_MAX_NESTING = 150
"""Of subschemas. It keeps the search within the stack, also for one that refers to itself."""
_SPARE_S = 0.01
_CAUSES = {
    "const": "is not the constant {}",
    "enum": "is not one of {}",
    "minimum": "is less than the minimum of {}",
    "maximum": "is greater than the maximum of {}",
    "exclusiveMinimum": "is less than or equal to the minimum of {}",
    "exclusiveMaximum": "is greater than or equal to the maximum of {}",
    "multipleOf": "is not a multiple of {}",
    "minLength": "is shorter than {} character{s}",
    "maxLength": "is longer than {} character{s}",
    "pattern": "does not match {}",
    "minItems": "has less than {} item{s}",
    "maxItems": "has more than {} item{s}",
    "uniqueItems": "has non-unique elements",
    "minProperties": "has less than {} propert{y}",
    "maxProperties": "has more than {} propert{y}",
}
_NOT_FOLLOWED = ("unevaluatedProperties", "unevaluatedItems", "contains", "$dynamicRef")


@dataclass(frozen=True, slots=True)
class _Place:
    """Where the search is, and how much more of it is allowed."""

    pointer: str = ""
    nesting: int = 0
    allowance_s: float | None = None
    """How much longer may be spent on validating the same value again, as happens at each level above a fault."""

    def enter(self, suspect: Suspect) -> "_Place":
        allowance_s, spent_s = self.allowance_s, suspect.check_s
        if spent_s is not None:
            allowance_s = 2 * spent_s + _SPARE_S if allowance_s is None else allowance_s - spent_s
        return _Place(f"{self.pointer}/{escape(abbreviate(str(suspect.key)))}", self.nesting + 1, allowance_s)

    def fault(self, cause: str) -> str:
        return abbreviate(f"{self.pointer or '/'}: {cause}")


def find_faults(schema: Subschema, value: Any) -> Iterator[str]:
    """The faults of an invalid value, such as `/items/0: "id" is a required property`. Each is sought on demand."""
    place = _Place()
    faults = _faults(schema, value, place)
    yield next(faults, None) or place.fault(f"{_show(value)} does not match the schema")
    yield from faults


def _faults(schema: Subschema, value: Any, place: _Place) -> Iterator[str]:
    if place.nesting > _MAX_NESTING or ((place.allowance_s or 0) < 0 and is_large(value)):
        if not schema.accepts(value):
            yield place.fault(f"{_show(value)} does not match its schema")
        return
    has_faults = False
    for part in schema.parts:
        for fault in _own_faults(part, value, place):
            has_faults = True
            yield fault
    if not has_faults and (cause := _remaining_cause(schema, value)):
        yield place.fault(cause)


def _own_faults(schema: Subschema, value: Any, place: _Place) -> Iterator[str]:
    """Those that this node's keywords find, without its `$ref` and `allOf`."""
    keywords = schema.keywords
    if "type" in keywords and not schema.satisfies("type", value):
        names = type_names(keywords)
        yield place.fault(f"{_show(value)} is not of type{'s' * (len(names) > 1)} {', '.join(map(_show, names))}")
    for keyword, rule in keywords.items():
        if keyword in _CAUSES and not schema.satisfies(keyword, value):
            plural = {"s": "", "y": "y"} if rule == 1 else {"s": "s", "y": "ies"}
            stated = f'"{rule}"' if keyword == "pattern" else abbreviate(jsonio.dumps(rule).decode())
            yield place.fault(f"{_show(value)} {_CAUSES[keyword].format(stated, **plural)}")
    if isinstance(value, dict):
        yield from _name_faults(schema, value, place)
    if isinstance(value, dict | list):
        yield from _member_faults(schema, value, place)
    yield from _conditional_faults(schema, value, place)


def _name_faults(schema: Subschema, value: dict[str, Any], place: _Place) -> Iterator[str]:
    dependent = [names for name, names in schema.keywords.get("dependentRequired", {}).items() if name in value]
    for names in (schema.keywords.get("required", ()), *dependent):
        yield from (place.fault(f"{_show(name)} is a required property") for name in names if name not in value)
    if "propertyNames" in schema.keywords:
        rule = schema.child("propertyNames")
        for name in filterfalse(rule.accepts, value):
            yield from _faults(rule, name, place)


def _member_faults(schema: Subschema, container: dict[str, Any] | list[Any], place: _Place) -> Iterator[str]:
    is_closed = schema.keywords.get("additionalProperties") is False
    unexpected = []
    for suspect in schema.suspects(container):
        if not (is_closed and suspect.schema is schema.child("additionalProperties")):
            yield from _faults(suspect.schema, suspect.value, place.enter(suspect))
            continue
        unexpected.append(suspect.key)
        if len(unexpected) == _MAX_NAMES:
            break
    if unexpected:
        yield place.fault(_not_allowed("Additional", unexpected))


def _conditional_faults(schema: Subschema, value: Any, place: _Place) -> Iterator[str]:
    """Of the keywords that apply another subschema to the same value, or to some values."""
    keywords, applied = schema.keywords, []
    for keyword in ("anyOf", "oneOf"):
        if keyword not in keywords:
            continue
        branches = [branch for branch in schema.branches(keyword) if branch.allows_type_of(value)]
        if len(branches) == 1:  # such as a list or null: the value can only be meant for this branch
            applied += branches
            continue
        matches = list(islice(filter(lambda it: it.accepts(value), branches), 1 if keyword == "anyOf" else 2))
        if len(matches) != 1:
            verdict = "valid under more than one" if matches else "not valid under any"
            yield place.fault(f"{_show(value)} is {verdict} of the schemas listed in the '{keyword}' keyword")
    if keywords.get("not") == {}:  # the schema `false`
        yield place.fault(f"{_show(value)} is not allowed")
    elif "not" in keywords and schema.child("not").accepts(value):
        yield place.fault(f"{_show(value)} must not match {abbreviate(jsonio.dumps(keywords['not']).decode())}")
    if "if" in keywords and (keyword := "then" if schema.child("if").accepts(value) else "else") in keywords:
        applied.append(schema.child(keyword))
    if isinstance(value, dict):
        applied += (schema.child("dependentSchemas", it) for it in keywords.get("dependentSchemas", ()) if it in value)
    for subschema in applied:
        yield from _faults(subschema, value, replace(place, nesting=place.nesting + 1))


def _remaining_cause(schema: Subschema, value: Any) -> str | None:
    """For a value with no other fault: the keywords that only the validator can apply in full."""
    keywords = [it for part in schema.parts for it in _NOT_FOLLOWED if it in part.keywords]
    if keywords and isinstance(value, dict):
        if any(part.keywords.get("unevaluatedProperties") is False for part in schema.parts):
            undeclared = (name for name in value if not any(it.schemas_for(name) for it in schema.possible_parts))
            if names := list(islice(undeclared, _MAX_NAMES)):
                return _not_allowed("Unevaluated", names)
        if is_large(value):  # in a recursive schema, it would be validated again at each level
            return None
    if keywords and not schema.accepts(value):
        return f"{_show(value)} does not satisfy the '{keywords[0]}' keyword"
    return None


def _not_allowed(kind: str, names: list[str]) -> str:
    listed = ", ".join(f"'{abbreviate(name)}'" for name in names)
    return f"{kind} properties are not allowed ({listed} {'were' if len(names) > 1 else 'was'} unexpected)"


def _show(value: Any) -> str:
    if isinstance(value, str):
        value = abbreviate(value)
    elif is_large(value):
        return "the array" if isinstance(value, list) else "the object"
    return jsonio.dumps(value).decode()


def abbreviate(text: str) -> str:
    half = _MAX_FAULT_CHARS // 2  # in a fault, the place comes first and the cause last
    return text if len(text) <= _MAX_FAULT_CHARS else f"{text[:half]}…{text[-half:]}"
