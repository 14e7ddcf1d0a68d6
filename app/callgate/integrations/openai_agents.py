"""Callgate for the OpenAI Agents SDK.

The SDK shows a whole turn only to `on_llm_end`, before any call has been reviewed, and a run can pause only in a tool's
`needs_approval`. So the hook takes note of the turn. The first of its calls to come up then applies the SDK's checks to
them all, sends the batch, and keeps the replies for the others. No call waits for another to come up, which with
`max_function_tool_concurrency` would never happen.
"""

import asyncio
import inspect
import json
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any, Unpack, overload
from uuid import uuid4

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    ModelResponse,
    RunContextWrapper,
    RunResult,
    RunResultStreaming,
    ToolApprovalItem,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputImage,
    ToolOutputText,
    UserError,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from callgate.client import AsyncClient, Client
from callgate.client.results import Json
from callgate.integrations.toolbox import Call, Options, Reply, Toolbox

__all__ = ["approval_ids", "with_callgate"]

Run = RunContextWrapper[Any]
Scope = Callable[[Any], str] | None

_HELD = Reply("Error (approval_required): Not run. This turn is under review.", is_error=True, is_waiting=True)


@overload
def with_callgate(
    agent: Agent[Any], gate: Client, *, scope: Scope = None, **options: Unpack[Options]
) -> Agent[Any]: ...
@overload
def with_callgate(
    agent: Agent[Any], gate: AsyncClient, *, scope: Scope = None, **options: Unpack[Options]
) -> Awaitable[Agent[Any]]: ...
def with_callgate(
    agent: Agent[Any], gate: Client | AsyncClient, *, scope: Scope = None, **options: Unpack[Options]
) -> Any:
    """A copy of `agent` that has the gateway's tools too. Await it if `gate` is an `AsyncClient`.

    `scope` is given the run's context object, and returns a name for that one run, such as a job's id. Without it, keys
    are random and last as long as the run's state.
    """
    toolbox = Toolbox(gate, options)
    return toolbox.load_then(lambda: _Adapter(agent, toolbox, scope).agent)


def approval_ids(result: RunResult | RunResultStreaming) -> list[str]:
    """The gateway's requests for approval at which a run has paused, but for those of agents that are used as tools."""
    adapters = {tool.adapter for tool in result.last_agent.tools if isinstance(tool, _GatewayTool)}
    turns = filter(None, (adapter.find_turn(result.context_wrapper) for adapter in adapters))
    paused = {item.call_id for item in result.interruptions}
    replies = [reply for turn in turns for call_id, reply in turn.replies.items() if call_id in paused]
    return list(dict.fromkeys(reply.approval_id for reply in replies if reply.approval_id))


class _Turn:
    """A run's latest turn. What a resumed run must know of it is also kept in the run's state."""

    def __init__(
        self, agent: Agent[Any], key: str, number: int, calls: list[Json], succeeded: dict[str, bool], waiting: Json
    ) -> None:
        self.agent = agent
        self.key = key
        self.number = number
        self.calls = [ResponseFunctionToolCall(type="function_call", **call) for call in calls]
        self.succeeded = succeeded
        """For each call of the whole run that has ended. The SDK runs no call id twice."""
        self.replies = {call_id: Reply(**reply) for call_id, reply in waiting.items()}
        self.verdicts: dict[tuple[str, int], ToolGuardrailFunctionOutput] = {}
        """What the guardrails have said, by the call's id and the guardrail's."""
        self.lock = asyncio.Lock()

    def save(self, run: Run, name: str) -> None:
        """`RunState` has no place for an extension's data, but keeps the message of a rejected call: one is made up."""
        calls = [call.model_dump(include={"call_id", "name", "arguments"}) for call in self.calls]
        saved = {"key": self.key, "number": self.number, "calls": calls, "succeeded": self.succeeded}
        saved["waiting"] = {call_id: asdict(reply) for call_id, reply in self._waiting().items()}
        made_up = ResponseFunctionToolCall(type="function_call", call_id=name, name=name, arguments="{}")
        run.reject_tool(ToolApprovalItem(self.agent, made_up), rejection_message=json.dumps(saved))

    @classmethod
    def load(cls, run: Run, name: str, agent: Agent[Any]) -> "_Turn | None":
        saved = run.get_rejection_message(name, name)
        return cls(agent, **json.loads(saved)) if saved else None

    def still_paused(self, run: Run) -> set[str]:
        """For a run that is resumed while an interruption is undecided: that call, and any that might follow it."""
        waiting = self._waiting()
        calls = [call for call in self.calls if call.call_id in waiting]
        undecided = {call.call_id for call in calls if run.is_tool_approved(call.name, call.call_id) is None}
        followers = {call_id for call_id, reply in waiting.items() if not reply.owns_approval}
        return undecided | followers if undecided else set()

    def _waiting(self) -> dict[str, Reply]:
        return {id: reply for id, reply in self.replies.items() if reply.is_waiting and id not in self.succeeded}


class _Adapter:
    """Connects one agent to a toolbox, for any number of runs at once."""

    def __init__(self, agent: Agent[Any], toolbox: Toolbox, scope: Scope) -> None:
        self._toolbox = toolbox
        self._scope = scope
        self._name = f"callgate:{agent.name}:{min(toolbox.tools, default='')}"  # the same in every process
        # By the id of `usage`, which lives as long as a run and is shared with its nested runs, and then by key.
        self._turns: dict[int, dict[str, _Turn]] = {}
        tools = [
            _GatewayTool(name, description, schema, self._invoke, strict_json_schema=False, adapter=self)
            for name, description, schema in toolbox.tools.values()
        ]
        self.agent = agent.clone(tools=[*agent.tools, *tools], hooks=_Hooks(self, agent.hooks or AgentHooks()))

    def begin_turn(self, run: Run, agent: Agent[Any], response: ModelResponse) -> None:
        tools, last = self._tools_of(agent), _Turn.load(run, self._name, agent)
        calls = [
            item.model_dump(include={"call_id", "name", "arguments"})
            for item in response.output
            if isinstance(item, ResponseFunctionToolCall) and item.name in tools and not item.namespace
        ]
        if not calls:
            return
        key, number, succeeded = (last.key, last.number, last.succeeded) if last else (self._new_key(run, agent), 0, {})
        turn = self._keep(run, _Turn(agent, key, number + 1, calls, succeeded, {}))
        turn.save(run, self._name)
        for call in turn.calls:
            # The SDK would pause for arguments that it cannot show to `needs_approval`. The gateway's error is better.
            if _parse(call.arguments) is None and tools[call.name].review is False:
                run.approve_tool(ToolApprovalItem(agent, call))

    def find_turn(self, run: Run) -> _Turn | None:
        if not (saved := _Turn.load(run, self._name, getattr(run, "agent", None) or self.agent)):
            return None
        kept = self._turns.get(id(run.usage), {}).get(saved.key)
        return kept if kept and kept.number == saved.number else self._keep(run, saved)

    def turn_of(self, run: Run) -> _Turn:
        if turn := self.find_turn(run):
            return turn
        raise UserError("The agent has lost the hooks that `with_callgate` gave it. Set `hooks` before that call.")

    async def needs_approval(self, run: Run, _: Json, call_id: str) -> bool:
        return (await self._reply(run, self.turn_of(run), call_id, can_pause=True)).is_waiting

    async def _invoke(self, run: ToolContext[Any], _: str) -> Any:
        turn = self.turn_of(run)
        reply = await self._reply(run, turn, run.tool_call_id, can_pause=False)
        if reply.is_waiting:  # it was approved too early, and the SDK cannot pause again. The model gets the error
            turn.succeeded[run.tool_call_id] = False
            turn.save(run, self._name)
        urls = [f"data:{image['media_type']};base64,{image['base64']}" for image in reply.images]
        text = [ToolOutputText(text=reply.text)] if reply.text else []
        return [*text, *(ToolOutputImage(image_url=url) for url in urls)] if urls else reply.text

    async def _reply(self, run: Run, turn: _Turn, call_id: str, *, can_pause: bool) -> Reply:
        async with turn.lock:
            known = turn.replies.get(call_id)
            if known is None or (known.is_waiting and not can_pause):  # it may be from before the pause
                await self._send(run, turn, call_id)
            return turn.replies[call_id]

    async def _send(self, run: Run, turn: _Turn, call_id: str) -> None:
        """`call_id` has come up without a reply. It is sent even if it has ended, in a run that was then cut short."""
        turn.succeeded.pop(call_id, None)
        tools = self._tools_of(turn.agent)
        open_calls = [call for call in turn.calls if call.call_id not in turn.succeeded]
        if any([await _is_held(run, tools[call.name], call) for call in open_calls]):
            turn.replies |= {call.call_id: _HELD for call in open_calls}  # any might have to follow the held one
            turn.save(run, self._name)
            return
        paused = turn.still_paused(run)
        due = [call for call in open_calls if call.call_id not in paused]
        let_through = {call.call_id for call in due if await _is_let_through(run, turn, tools[call.name], call)}
        calls = [
            Call(call.call_id, call.name, call.arguments or None, skip=call.call_id not in let_through)
            for call in turn.calls
            if not turn.succeeded.get(call.call_id)
        ]
        replies = await self._toolbox.arun([turn.key, turn.number], calls, run.context)
        for call, reply in zip(calls, replies, strict=True):
            if call.id not in turn.succeeded and call.id not in paused:
                turn.replies[call.id] = reply
                if not reply.is_waiting:
                    turn.succeeded[call.id] = not reply.is_error
        turn.save(run, self._name)

    def _new_key(self, run: Run, agent: Agent[Any]) -> str:
        """An agent that is another's tool has a run for each call to it, and they all have the same scope."""
        outer_call = [run.tool_call_id, run.tool_arguments] if isinstance(run, ToolContext) else []
        return json.dumps([self._scope(run.context), agent.name, *outer_call]) if self._scope else uuid4().hex

    def _keep(self, run: Run, turn: _Turn) -> _Turn:
        if id(run.usage) not in self._turns:
            weakref.finalize(run.usage, self._turns.pop, id(run.usage))
        self._turns.setdefault(id(run.usage), {})[turn.key] = turn
        return turn

    def _tools_of(self, agent: Agent[Any]) -> "dict[str, _GatewayTool]":
        return {tool.name: tool for tool in agent.tools if isinstance(tool, _GatewayTool) and tool.adapter is self}


@dataclass(init=False)
class _GatewayTool(FunctionTool):
    """A tool on which `needs_approval` and `tool_input_guardrails` can be set as usual, although the adapter has both.

    The application's `needs_approval` is kept as `review`. Its guardrails run before the batch, and not again after it.
    """

    adapter: _Adapter = None  # type: ignore[assignment]
    review: bool | Callable[..., Any] = False

    def __init__(self, *args: Any, adapter: _Adapter, review: Any = False, **kwargs: Any) -> None:
        self.adapter, self.review = adapter, review
        super().__init__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "needs_approval" and value != self.adapter.needs_approval:
            self.review, value = value, self.adapter.needs_approval
        elif name == "tool_input_guardrails" and value:
            value = [it if isinstance(it, _Guardrail) else _Guardrail(it, self.adapter) for it in value]
        super().__setattr__(name, value)


class _Guardrail(ToolInputGuardrail[Any]):
    """Gives one verdict for a call. A second one could tell the model that a call which has run was refused."""

    def __init__(self, guardrail: ToolInputGuardrail[Any], adapter: _Adapter) -> None:
        super().__init__(guardrail.guardrail_function, guardrail.get_name())
        self._guardrail = guardrail
        self._adapter = adapter

    async def run(self, data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        verdicts, key = self._adapter.turn_of(data.context).verdicts, (data.context.tool_call_id, id(self))
        if key not in verdicts:
            verdicts.setdefault(key, await self._guardrail.run(data))
        return verdicts[key]


class _Hooks(AgentHooks[Any]):
    """The agent's own hooks, with the adapter added to `on_llm_end`."""

    def __init__(self, adapter: _Adapter, own: AgentHooks[Any]) -> None:
        self._adapter = adapter
        self._own = own
        vars(self).update({name: getattr(own, name) for name in dir(own) if name.startswith("on_")})
        del self.on_llm_end

    async def on_llm_end(self, context: Run, agent: Agent[Any], response: ModelResponse) -> None:
        await self._own.on_llm_end(context, agent, response)
        self._adapter.begin_turn(context, agent, response)


async def _is_held(run: Run, tool: _GatewayTool, call: ResponseFunctionToolCall) -> bool:
    """Whether the call needs the application's own approval, and nobody has decided."""
    if run.is_tool_approved(call.name, call.call_id) is not None:
        return False
    arguments = _parse(call.arguments)
    return arguments is None or await _evaluate(tool.review, run, arguments, call.call_id)


async def _is_let_through(run: Run, turn: _Turn, tool: _GatewayTool, call: ResponseFunctionToolCall) -> bool:
    if run.is_tool_approved(call.name, call.call_id) is False or not await _evaluate(tool.is_enabled, run, turn.agent):
        return False
    context = ToolContext.from_agent_context(run, call.call_id, tool_call=call, agent=turn.agent)
    for guardrail in tool.tool_input_guardrails or ():
        verdict = await guardrail.run(ToolInputGuardrailData(context, turn.agent))
        if verdict.behavior["type"] == "raise_exception":
            raise ToolInputGuardrailTripwireTriggered(guardrail, verdict)
        if verdict.behavior["type"] != "allow":
            return False
    return True


async def _evaluate(setting: bool | Callable[..., Any], *arguments: Any) -> bool:
    """A setting of the SDK is a boolean, a function or a coroutine function."""
    value = setting(*arguments) if callable(setting) else setting
    return bool(await value if inspect.isawaitable(value) else value)


def _parse(arguments: str) -> Json | None:
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
