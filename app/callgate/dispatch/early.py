"""Which calls of a turn may start while the model is still writing, and what becomes of the others."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from callgate.model import Call, Error, Kind, Refused
from callgate.registry import Tool

_EVERY_CALL, _ANY_BACKEND, _ANY_RESOURCE = object(), object(), object()

_Claim = tuple[Hashable, bool]
"""A lane, and whether it is wanted alone."""


class EarlyStart:
    """The batch orders the calls that it has. This keeps a call from overtaking one that the batch has yet to get."""

    def __init__(
        self, tools: Mapping[str, Tool], context: Mapping[str, str], local: Collection[str], *, serial: bool
    ) -> None:
        self._tools = tools
        self._context = context
        self._local = local
        self._serial = serial
        self._holders: defaultdict[_Claim, set[int]] = defaultdict(set)
        self._claims: dict[int, list[_Claim]] = {}

    def admits(self, index: int, name: str, arguments: dict[str, Any] | None) -> bool:
        """Whether a call may start now. Ask for each in order, and again when its arguments, None so far, are whole."""
        for claim in self._claims.pop(index, ()):
            self._holders[claim].discard(index)
        if name in self._local:
            return False
        tool = self._tools.get(name)
        holds, minds = self._lanes(tool, arguments)
        may_start = tool and arguments is not None and tool.policy.start_early and not tool.policy.after
        if may_start and not any(self._is_held_before(index, *claim) for claim in minds):
            return True
        self._claims[index] = holds
        for claim in holds:
            self._holders[claim].add(index)
        return False

    def rest(self, calls: Sequence[Call]) -> list[Call]:
        """Of the calls left at the turn's end, those that the batch must answer. The others are the caller's."""
        pending = {call.name for call in calls if call.name in self._local and not call.refusal}
        return [self._behind(call, pending) for call in calls if call.name not in pending or call.refusal]

    def _lanes(self, tool: Tool | None, arguments: dict[str, Any] | None) -> tuple[list[_Claim], list[_Claim]]:
        """What a call holds against later ones while it is kept back, and where it minds earlier ones."""
        both: list[_Claim] = [(_EVERY_CALL, self._serial)]
        if tool is None:  # until a call is whole, its name may be unfinished too
            return [*both, (_ANY_BACKEND, arguments is None)], both
        both += (tool.backend, not tool.policy.parallel_safe), (_ANY_BACKEND, False)
        if not tool.resource:
            return both, both
        alone = not tool.policy.read_only
        unknown = ((tool.backend, _ANY_RESOURCE), alone)
        if arguments is None:
            return [*both, unknown], both
        try:
            bound = tool.bind(tool.read_arguments(arguments), self._context)
            both.append(((tool.backend, tool.resource.fill(self._context, bound)), alone))
        except Refused:
            return both, both
        return both, [*both, unknown]

    def _is_held_before(self, index: int, lane: Hashable, alone: bool) -> bool:
        rivals = (True, False) if alone else (True,)
        return any(min(self._holders[lane, wants_it_alone], default=index) < index for wants_it_alone in rivals)

    def _behind(self, call: Call, pending: Collection[str]) -> Call:
        tool = self._tools.get(call.name)
        if call.refusal or not tool or not (needed := [name for name in tool.policy.after if name in pending]):
            return call
        message = f"Not run, because it comes after {needed[0]!r}, which was left to the caller. Call it again."
        return replace(call, refusal=Error(Kind.DEPENDENCY_FAILED, message))
