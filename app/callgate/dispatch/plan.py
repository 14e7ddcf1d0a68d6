"""All that can be known of a call before it runs: its tool, its arguments, its key and its place in the order."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from callgate.backends.base import Send
from callgate.config.template import lookup
from callgate.dispatch import references
from callgate.dispatch.keys import key_digest
from callgate.dispatch.order import Step
from callgate.model import Call, Caller, Error, Kind, Refused
from callgate.registry import Tool

_SUGGESTIONS_A_BATCH = 10  # each one reads every tool's name


@dataclass(slots=True)
class Plan:
    call: Call
    tool: Tool | None = None
    refusal: Error | None = None
    arguments: Any = None
    refers_to: Sequence[str] = ()
    resource: str | None = None
    key_digest: str | None = None
    send: Send | None = None
    """Set once the arguments are whole and valid."""

    def step(self) -> Step:
        step = Step(
            self.call.id, self.call.name, [*self.call.depends_on, *self.refers_to], is_doomed=bool(self.refusal)
        )
        if self.tool:
            step.after = self.tool.policy.after
            step.lanes = () if self.refusal else self._lanes(self.tool)
        return step

    def _lanes(self, tool: Tool) -> list[tuple[Hashable, bool]]:
        lanes: list[tuple[Hashable, bool]] = [(tool.backend, not tool.policy.parallel_safe)]
        if self.resource is not None:
            lanes.append(((tool.backend, self.resource), not tool.policy.read_only))
        return lanes


class Planner:
    def __init__(self, tools: Mapping[str, Tool], caller: Caller, *, key_by_index: bool) -> None:
        self._tools = tools
        self._caller = caller
        self._key_by_index = key_by_index
        self._suggestions_left = _SUGGESTIONS_A_BATCH

    def plan(self, call: Call, referable: Collection[str] = ()) -> Plan:
        """`referable` are the ids that a reference may name."""
        plan = Plan(call, self._tools.get(call.name), call.refusal)
        try:
            if not plan.refusal:
                self._examine(plan, referable)
        except Refused as refused:
            plan.refusal = refused.error
        return plan

    def complete(self, plan: Plan, arguments: Any) -> None:
        """Go on with a plan whose references have been filled in. Raises `Refused`."""
        assert plan.tool is not None
        plan.arguments = plan.tool.bind(plan.tool.read_arguments(arguments), self._caller.context)
        plan.key_digest = self._digest(plan, plan.tool)
        plan.send = plan.tool.prepare(plan.arguments, self._caller.context)

    def _examine(self, plan: Plan, referable: Collection[str]) -> None:
        if not (tool := plan.tool):
            raise self._not_found(plan.call.name)
        context, given = self._caller.context, tool.read_arguments(plan.call.arguments)
        plan.arguments = tool.bind(given, context)
        if referable and (refers_to := dict.fromkeys(references.referred_to(given, referable))):
            plan.arguments, plan.refers_to = given, list(refers_to)
            if tool.resource and _fills(given, tool.resource.arguments, refers_to):
                raise Refused(Kind.SCHEMA, "A reference cannot fill an argument that names the tool's resource.")
        if not (plan.refers_to and _fills(given, tool.policy.key_from, plan.refers_to)):
            plan.key_digest = self._digest(plan, tool)
        if tool.resource:
            plan.resource = tool.resource.fill(context, tool.bind(given, context))
        if not plan.refers_to:
            plan.send = tool.prepare(plan.arguments, context)

    def _digest(self, plan: Plan, tool: Tool) -> str | None:
        arguments = tool.bind(plan.arguments, self._caller.context) if plan.refers_to else plan.arguments
        return key_digest(plan.call, tool, arguments, self._caller, by_index=self._key_by_index)

    def _not_found(self, name: str) -> Refused:
        self._suggestions_left -= 1
        near = get_close_matches(name[:64], self._tools, n=3) if self._suggestions_left >= 0 else []
        hint = f"Did you mean {' or '.join(near)}?" if near else "Use a name from the list of tools."
        return Refused(Kind.NOT_FOUND, f"There is no tool named {name[:100]!r}. {hint}")


def _fills(arguments: dict[str, Any], names: Sequence[str], ids: Collection[str]) -> bool:
    """Whether a reference lies in one of these arguments, or stands for an object that holds it."""
    for name in names:
        steps = name.split(".")
        holders = [arguments, *(lookup(arguments, ".".join(steps[:depth])) for depth in range(1, len(steps)))]
        inside = references.referred_to(lookup(arguments, name), ids)
        if next(inside, None) is not None or any(references.is_reference(holder, ids) for holder in holders):
            return True
    return False
