"""Gemini's `partialArgs`: an object that arrives as values at JSON paths (RFC 9535)."""

import json
import re
from typing import Any

from callgate.formats.values import MAX_DEPTH, Json, member

_STEP = re.compile(
    r"""\.(?P<name>[^.\[]+)
      | \[\s*(?: (?P<index>[0-9]{1,9}) | '(?P<single>(?:[^'\\]|\\.)*+)' | "(?P<double>(?:[^"\\]|\\.)*+)" )\s*\]""",
    re.VERBOSE,
)
_REQUOTED = {"\\'": "'", '"': '\\"'}


class PartialArgs:
    def __init__(self) -> None:
        self._root: Json = {}
        self._strings: dict[tuple[str | int, ...], list[str]] = {}
        """The strings that will go on."""

    def update(self, members: Json) -> None:
        self._root |= members

    def apply(self, entry: Json) -> None:
        """Raises ValueError for a path that leads nowhere."""
        path = _steps(member(entry, "jsonPath", str))
        values = (entry.get(name) for name in ("stringValue", "numberValue", "boolValue"))
        value = next((it for it in values if it is not None), None)
        if isinstance(value, str) or (value is None and path in self._strings):
            if path not in self._strings:
                self._put(path, "")  # members keep the order in which they began
            self._strings.setdefault(path, []).append(value or "")
            if not entry.get("willContinue"):
                self._put(path, "".join(self._strings.pop(path)))
        else:
            self._put(path, int(value) if isinstance(value, float) and value.is_integer() else value)

    def value(self) -> Json:
        for path, fragments in self._strings.items():
            self._put(path, "".join(fragments))
        return self._root

    def _put(self, path: tuple[str | int, ...], value: Any) -> None:
        parent: Any = self._root
        for depth, step in enumerate(path, 1):
            if not _fits(step, parent):
                raise ValueError(f"step {depth} of a `jsonPath` does not fit the values before it")
            if isinstance(step, int) and step > len(parent):
                raise ValueError(f"a `jsonPath` skips to item {step} of an array of {len(parent)}")
            last = depth == len(path)
            child = value if last else [] if isinstance(path[depth], int) else {}
            if step == len(parent):
                parent.append(child)
            elif last or (isinstance(step, str) and step not in parent):
                parent[step] = child
            parent = parent[step]


def _fits(step: str | int, parent: object) -> bool:
    return isinstance(parent, list if isinstance(step, int) else dict)


def _steps(path: str) -> tuple[str | int, ...]:
    steps: list[str | int] = []
    at = 1
    while len(steps) < MAX_DEPTH and (step := _STEP.match(path, at)):
        at = step.end()
        if step["name"] or step["index"]:
            steps.append(step["name"] or int(step["index"]))
        else:
            quoted = step["single"] or step["double"] or ""
            escaped = re.sub(r'\\.|"', lambda mark: _REQUOTED.get(mark[0], mark[0]), quoted)
            steps.append(json.loads(f'"{escaped}"'))
    if not path.startswith("$") or not steps or at < len(path):
        raise ValueError(f"the `jsonPath` {path[:80]!r} names no member")
    return tuple(steps)
