"""From a YAML file and the environment to a `Config`."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from callgate.config.faults import ConfigError, Place, Source
from callgate.config.policy import Section
from callgate.config.schema import Config

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_MAX_VALUES = 1_000_000
"""Aliases let a small file stand for an enormous one."""


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], *, offline: bool = False) -> Config:
    """Read a file, or a mapping of the same shape. With `offline`, a missing variable gets a stand-in value."""
    origin = Source(document=source) if isinstance(source, Mapping) else _read(Path(source))
    if not isinstance(origin.document, Mapping):
        raise origin.error((), "holds no settings. Start with a `backends:` section")
    overrides = _overrides()
    expansion = _Expansion(origin, offline)
    settings = expansion.apply({name: value for name, value in origin.document.items() if name not in overrides})
    if expansion.faults:
        raise ConfigError(expansion.faults)
    for name, value in overrides.items():
        settings[name] = value
    for name, value in _limit_overrides().items():
        settings["limits"] = (settings.get("limits") or {}) | {name: value}
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError(_explain(fault, origin, overrides) for fault in error.errors()) from None
    config._source = Source(origin.path, origin.document, frozenset(expansion.values))
    return config


class _Constructor(RoundTripConstructor):
    """YAML 1.2 has no dates: `2024-01-01` is text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read(path: Path) -> Source:
    yaml = YAML()
    yaml.Constructor = _Constructor
    try:
        return Source(path, yaml.load(path.read_bytes()))
    except OSError as error:
        raise ConfigError([f"{path}: cannot be read: {error.strerror}. Name the file with -c"]) from None
    except MarkedYAMLError as error:
        cause = str(error.problem).partition(" with value ")[0]  # the value may be a secret
        line = error.problem_mark.line + 1
        raise ConfigError([f"{path}:{line}: is not valid YAML: {cause}. Check indentation and quotes"]) from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError([f"{path}: is not valid YAML in UTF-8: {str(error).splitlines()[0]}"]) from None


class _Expansion:
    """Turns the parsed file into plain values, with `${NAME}` filled in. `$${NAME}` stands for itself."""

    def __init__(self, source: Source, offline: bool) -> None:
        self._source = source
        self._offline = offline
        self._seen = 0
        self.values: set[str] = set()
        self.faults: list[str] = []

    def apply(self, node: Any, place: Place = ()) -> Any:
        self._seen += 1
        if self._seen > _MAX_VALUES or len(place) > 100:
            raise self._source.error(place[:4], f"is over 100 levels deep or {_MAX_VALUES:,} values. Remove aliases")
        if isinstance(node, Mapping):
            return {str(name): self.apply(value, (*place, name)) for name, value in node.items()}
        if isinstance(node, list | tuple):
            return [self.apply(item, (*place, index)) for index, item in enumerate(node)]
        if isinstance(node, str):
            return _VARIABLE.sub(lambda match: self._variable(match, place), str(node))
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        return int(node) if isinstance(node, int) else float(node) if isinstance(node, float) else node

    def _variable(self, match: re.Match[str], place: Place) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        value = os.environ.get(name)
        if not value and default is not None:
            return default
        if value is not None:
            self.values.add(value)
            return value
        if self._offline:
            return _stand_in(name, place) if match.start() == 0 else "1"
        self.faults.append(
            self._source.fault(place, f"the variable {name} is not set. Set it, or write ${{{name}:-default}}")
        )
        return ""


def _stand_in(variable: str, place: Place) -> str:
    """A value of the right shape for a variable that is not set."""
    if "api_key" in place:
        return variable
    shapes = {"redis_url": "redis://unset.invalid", "rate_limit": "1/s", "lease_ms": "10000", "log_level": "info"}
    key = str(place[-1])
    return shapes.get(key, "http://unset.invalid" if key in ("base_url", "url", "spec") else "1")


def _overrides() -> dict[str, Any]:
    """Top-level settings from `CALLGATE_<NAME>`. A section is written as JSON or YAML on one line."""
    found: dict[str, Any] = {}
    for name in Config.model_fields:
        if text := os.environ.get(variable := f"CALLGATE_{name.upper()}"):
            try:
                found[name] = YAML(typ="safe").load(text) if text.startswith("{") else text
            except YAMLError:
                raise ConfigError([f"{variable}: is neither JSON nor YAML. Check its quotes and braces"]) from None
    return found


def _limit_overrides() -> dict[str, str]:
    prefix = "CALLGATE_LIMITS__"
    return {name.removeprefix(prefix).lower(): text for name, text in os.environ.items() if name.startswith(prefix)}


def _explain(fault: ErrorDetails, source: Source, overrides: Mapping[str, Any]) -> str:
    place = tuple(step for step in fault["loc"] if step != "[key]")
    if place[:1] == ("backends",):
        place = place[:2] + place[3:]  # pydantic names the backend's type as a step
    match fault["type"]:
        case "extra_forbidden":
            near = get_close_matches(str(place[-1]), _keys(Section) - {place[-1]}, n=1)
            cause = f"is not a key of this section. {f'Did you mean `{near[0]}`?' if near else 'Remove or move it'}"
        case "missing":
            cause = "is missing. Add it"
        case "union_tag_invalid" | "union_tag_not_found":
            place, cause = (*place, "type"), "must be one of http, python, mcp and openapi"
        case "model_type" | "dict_type" | "model_attributes_type":
            cause = "must be a section of `key: value` lines"
        case "string_type" if isinstance(fault["input"], dict):
            cause = 'must be text. Put quotes around a value that starts with a brace: "{context.user}"'
        case _:
            cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if place and place[0] in overrides:
        return f"CALLGATE_{'.'.join(map(str, place)).upper()}: {cause}"
    return source.fault(place, cause)


def _keys(section: type[Section]) -> set[str]:
    return set(section.model_fields).union(*map(_keys, section.__subclasses__()))
