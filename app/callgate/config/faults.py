"""Faults of a configuration, and where in its file they are."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

Place = tuple[str | int, ...]


class ConfigError(Exception):
    """The configuration cannot be used. Each fault is a line that names the place, the cause and the fix."""

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = list(faults)
        super().__init__("\n".join(self.faults))


@dataclass(frozen=True)
class Source:
    """Where a configuration came from."""

    path: Path | None = None
    document: Any = None
    """The parsed file, which knows its line numbers."""
    variables: frozenset[str] = frozenset()
    """The values that came from the environment."""
    unset: frozenset[str] = frozenset()
    """The names of the variables that got a placeholder, in an offline check."""

    @property
    def folder(self) -> Path:
        """What paths in the configuration are relative to."""
        return self.path.resolve().parent if self.path else Path.cwd()

    def fault(self, place: Place, cause: str) -> str:
        line = self._line(place)
        file = f"{self.path or 'configuration'}{f':{line}' if line else ''}"
        return ": ".join(filter(None, [file, ".".join(map(str, place)), cause]))

    def error(self, place: Place, cause: str) -> ConfigError:
        return ConfigError([self.fault(place, cause)])

    def _line(self, place: Place) -> int | None:
        node, line = self.document, None
        for step in place:
            if not isinstance(node, CommentedMap | CommentedSeq) or step not in (node.lc.data or {}):
                break
            node, line = node[step], node.lc.data[step][0] + 1
        return line
