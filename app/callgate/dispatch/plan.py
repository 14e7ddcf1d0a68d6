"""All that can be known of a call before it runs: its tool, its arguments, its key and its place in the order."""

import hashlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callgate import jsonio
from callgate.backends.base import Send
from callgate.config.template import context_value, lookup
from callgate.dispatch.order import Step, locks_of
from callgate.dispatch.references import ReferredResults, fills_any, referred_to
from callgate.model import Call, Caller, Error, Kind, Refused
from callgate.redaction import Redaction
from callgate.registry import Tool
from callgate.registry.suggestions import suggest

_SUGGESTIONS_A_BATCH = 10  # each one reads every tool's name


@dataclass(slots=True)
class Plan:
    call: Call
    tool: Tool | None = None
    refusal: Error | None = None
    """Why the call is unfit to run, whatever the other calls do."""
    arguments: Any = None
    has_whole_arguments: bool = False
    """False while `arguments` still hold references, or could not be read."""
    refers_to: Sequence[str] = ()
    resource: str | None = None
    key_digest: str | None = None
    key_arguments: Sequence[str] = ()
    """The arguments that the key is made of, if it is."""
    key_needs_results: bool = False
    """Whether a reference fills one of those, so that the key is not known yet."""
    is_outcome_optional: bool = False
    """For a read whose result goes into no write, not even through other reads. A resend may as well run it again."""
    send: Send | None = None
    """Set once the arguments are whole and valid."""
    is_poll: bool = False
    """Whether it only asks how a job of its tool is doing."""

    @property
    def timeout_ms(self) -> int:
        assert self.tool is not None
        return self.call.timeout_ms or self.tool.policy.timeout_ms

    def redaction(self) -> Redaction | None:
        """None if there is nothing to keep out of the records."""
        names = self.tool and self.tool.policy.redact
        return Redaction(names, self.arguments) if names and self.arguments else None

    def step(self) -> Step:
        """The call's node in its batch's order."""
        call, will_not_run = self.call, bool(self.refusal or self.call.skip)
        step = Step(call.id, call.name, [*call.depends_on, *self.refers_to], is_doomed=will_not_run)
        if tool := self.tool:
            step.after = tool.policy.after
            step.locks = () if will_not_run else locks_of(tool, self.resource)
            # Even a write that is refused looks at its key, and so must wait for the results that make up that key.
            step.waits_if_doomed = self.key_needs_results and not (tool.policy.read_only or self.refusal)
        return step


class Planner:
    """Plans the calls of one batch."""

    def __init__(
        self, tools: Mapping[str, Tool], caller: Caller, results: ReferredResults, *, key_by_index: bool
    ) -> None:
        self._tools = tools
        self._caller = caller
        self._results = results
        self._key_by_index = key_by_index
        self._suggestions_left = _SUGGESTIONS_A_BATCH
        self._sources: dict[str, Sequence[str]] = {}  # for each call with references, the calls that they name
        self._feeding_writes: set[str] = set()

    def plan(self, call: Call, referable: Collection[str] = ()) -> Plan:
        """`referable` are the ids that a reference may name."""
        plan = Plan(call, self._tools.get(call.name), call.refusal)
        try:
            if not plan.refusal:
                self._examine(plan, referable)
        except Refused as refused:
            plan.refusal = refused.error
        if plan.refers_to:
            self._note_references(plan)
        return plan

    def offers(self, tool: str) -> bool:
        """Whether the caller may call that tool."""
        return tool in self._tools

    def complete(self, plan: Plan, failed_need: str | None) -> Error | None:
        """Fill in the references of a call whose turn has come.

        Raises `Refused` if the call is unfit to run. Returns an error if it is skipped, lacks a credential, or does not
        get what it needs from another call: such a call may well have run when it was sent before.
        """
        refusal = plan.call.skip
        if plan.tool and plan.tool.policy.read_only:
            plan.is_outcome_optional = plan.call.id not in self._feeding_writes
        if plan.refusal and not refusal:
            raise Refused.because(plan.refusal)
        if failed_need is not None and not refusal:
            refusal = Error(
                Kind.DEPENDENCY_FAILED, f"Not run, because call {failed_need[:200]!r}, which it needs, failed."
            )
        if plan.refers_to and not plan.refusal:
            try:
                self._fill_references(plan)
            except Refused as refused:
                return refusal or refused.error
        if plan.tool and plan.tool.credential_use and not refusal:
            return plan.tool.credential_use.refusal(self._caller)
        return refusal

    def _examine(self, plan: Plan, referable: Collection[str]) -> None:
        if not (tool := plan.tool):
            raise self._not_found(plan.call.name)
        context, given = self._caller.context, tool.read_arguments(plan.call.arguments)
        plan.arguments = bound = tool.bind(given, context)
        if referable and (refers_to := dict.fromkeys(referred_to(given, referable))):
            plan.arguments, plan.refers_to = given, list(refers_to)
            if tool.resource and fills_any(given, tool.resource.arguments, refers_to):
                cause = "A reference cannot fill an argument that names the tool's resource."
                raise Refused(Kind.SCHEMA, f"{cause} Write that argument's value itself, in place of `$result`.")
            key_from = tool.policy.key_from if plan.call.idempotency_key is None else ()
            names = tool.once_per_arguments if tool.policy.once_per else key_from
            plan.key_needs_results = fills_any(given, names, refers_to)
        plan.has_whole_arguments = not plan.refers_to
        if not plan.key_needs_results:
            self._set_key(plan, tool, bound)
        if tool.resource:
            plan.resource = tool.resource.fill(context, bound)
        if plan.has_whole_arguments:
            plan.send = tool.prepare(bound, context)

    def _note_references(self, plan: Plan) -> None:
        """A call may refer to a later one, so what feeds a write is traced from either end."""
        assert plan.tool is not None
        self._sources[plan.call.id] = plan.refers_to
        policy = plan.tool.policy  # like a write, an approval holds only for the very same arguments
        feeds_write = not policy.read_only or policy.approval or plan.call.id in self._feeding_writes
        pending = list(plan.refers_to) if feeds_write else []
        while pending:
            if (call_id := pending.pop()) not in self._feeding_writes:
                self._feeding_writes.add(call_id)
                pending += self._sources.get(call_id, ())

    def _fill_references(self, plan: Plan) -> None:
        tool, context = plan.tool, self._caller.context
        assert tool is not None
        filled = self._results.fill(plan.arguments, plan.refers_to)
        plan.arguments, plan.has_whole_arguments = tool.bind(tool.read_arguments(filled), context), True
        self._set_key(plan, tool, plan.arguments)
        plan.send = tool.prepare(plan.arguments, context)

    def _set_key(self, plan: Plan, tool: Tool, arguments: Mapping[str, Any]) -> None:
        """Backends and Redis hold these digests, so what goes into them must never change."""
        call, caller, names = plan.call, self._caller, tool.policy.key_from
        if tool.policy.once_per:
            facts = {name: self._fact(name, arguments) for name in tool.policy.once_per}
            plan.key_digest = fingerprint(["once_per", tool.name, facts])
            return
        source: list[Any]
        if call.idempotency_key is not None:
            source = ["call", call.idempotency_key]
        elif names and None not in (values := [lookup(arguments, name) for name in names]):
            source, plan.key_arguments = ["arguments", dict(zip(names, values, strict=True))], names
        elif caller.request_key is not None:
            source = ["request", caller.request_key, call.index if self._key_by_index else call.id]
        else:
            if tool.policy.audit:  # only a key's changes enter the trail
                plan.key_digest = plan.key_digest or secrets.token_hex(32)
            return
        plan.key_digest = fingerprint([caller.client.name, dict(caller.context), tool.name, *source])

    def _fact(self, name: str, arguments: Mapping[str, Any]) -> str:
        """One value of `once_per`, as text: order 7 is the same order when a model writes it as "7"."""
        if name == "client":
            return self._caller.client.name
        if name.startswith("context."):
            return context_value(self._caller.context, name)
        if (value := lookup(arguments, name)) is None:
            raise Refused(Kind.SCHEMA, f"This tool needs the argument {name!r} to recognise a repeated call. Add it.")
        return value if isinstance(value, str) else jsonio.canonical(value).decode()

    def _not_found(self, name: str) -> Refused:
        self._suggestions_left -= 1
        near = suggest(name, self._tools) if self._suggestions_left >= 0 else []
        hint = f"Did you mean {' or '.join(near)}?" if near else "Use a name from the list of tools."
        return Refused(Kind.NOT_FOUND, f"There is no tool named {name[:100]!r}. {hint}")


def fingerprint(value: Any) -> str:
    return hashlib.sha256(jsonio.canonical(value)).hexdigest()
