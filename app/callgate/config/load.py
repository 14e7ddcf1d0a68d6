"""From a YAML file and the environment to a `Config`."""

import os
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from callgate.config import document, environment
from callgate.config.faults import ConfigError, Place, Source
from callgate.config.policy import Section
from callgate.config.schema import Config


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], *, offline: bool = False) -> Config:
    """Read a file, or a mapping of the same shape. With `offline`, a missing variable gets a stand-in value."""
    origin = Source(document=source) if isinstance(source, Mapping) else document.read(Path(source))
    if not isinstance(origin.document, Mapping):
        raise origin.error((), "holds no settings. Start with a `backends:` section")
    overrides = environment.overrides()
    expansion = environment.Expansion(origin, offline)
    settings = expansion.apply({name: value for name, value in origin.document.items() if (name,) not in overrides})
    if expansion.faults:
        raise ConfigError(expansion.faults)
    for (name, *inner), value in overrides.items():
        if not inner:
            settings[name] = value
        elif isinstance(section := settings.setdefault(name, {}), dict):
            section[inner[0]] = value
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError(_explain(fault, origin, overrides) for fault in error.errors()) from None
    config._source = Source(origin.path, origin.document, frozenset(expansion.values), frozenset(expansion.unset))
    return config


def _explain(fault: ErrorDetails, source: Source, overridden: Collection[Place]) -> str:
    place = tuple(step for step in fault["loc"] if step != "[key]")
    if place[:1] == ("backends",):
        place = place[:2] + place[3:]  # pydantic names the backend's type as a step
    if fault["type"].startswith("union_tag"):
        place += ("type",)
    for depth in (2, 1):
        if place[:depth] in overridden:
            steps = [environment.variable_of(place[:depth]), *map(str, place[depth:])]
            return f"{'.'.join(steps)}: {_cause(fault)}"
    return source.fault(place, _cause(fault))


def _cause(fault: ErrorDetails) -> str:
    match fault["type"]:
        case "extra_forbidden":
            return f"is not a key of this section. {_fix_for(str(fault['loc'][-1]))}"
        case "missing":
            return "is missing. Add it"
        case "union_tag_invalid" | "union_tag_not_found":
            return "must be one of http, python, mcp and openapi"
        case "model_type" | "dict_type" | "model_attributes_type":
            return "must be a section of `key: value` lines. Add them, or remove it"
        case "list_type" | "frozen_set_type":
            return "must be a list. Write it as [first, second]"
        case "too_short":
            return "is empty. Add an entry"
        case "int_parsing" | "int_from_float" | "int_type":
            return "must be a whole number. Write digits alone, with no unit"
        case "bool_parsing" | "bool_type":
            return "must be true or false"
        case "string_type" if isinstance(fault["input"], dict):
            return 'must be text. Put quotes around a value that starts with a brace: "{context.user}"'
        case _:
            return fault["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _fix_for(stray_key: str) -> str:
    match get_close_matches(stray_key.lower(), _keys(Section), n=1):
        case [near] if near == stray_key:
            return "Move it to a section that takes it; check its indentation, and the backend's `type`"
        case [near]:
            return f"Did you mean `{near}`?"
        case _:
            return "Remove it"


def _keys(section: type[Section]) -> set[str]:
    return set(section.model_fields).union(*map(_keys, section.__subclasses__()))
