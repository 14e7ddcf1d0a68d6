"""Callgate for Pydantic AI.

A call to a gateway's tool goes through validation, approval and the `before_tool_execute` hooks like any other. The
tool then defers it, with the arguments that reached it. Pydantic AI hands all the deferred calls of a response to
`handle_deferred_tool_calls` at once, and that sends them as one batch.
"""

import base64
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Unpack
from uuid import uuid4

from pydantic_ai import (
    AgentRunResult,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelResponse,
    RunContext,
    ToolApproved,
    ToolCallPart,
    ToolDefinition,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from callgate.client import AsyncClient, Client
from callgate.client.results import Json
from callgate.integrations.toolbox import Call, Options, Reply, Toolbox

__all__ = ["Callgate"]

_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())  # the gateway validates, against the original schema
_ARGUMENTS, _WAS_APPROVED, _REPLY = "callgate_arguments", "callgate_was_approved", "callgate_reply"
_is_reviewing = ContextVar("is_reviewing", default=False)


class Callgate(AbstractCapability[Any]):
    """The capability that gives an agent the gateway's tools. It lists them when the agent first runs."""

    def __init__(self, gate: Client | AsyncClient, **options: Unpack[Options]) -> None:
        super().__init__()
        self._toolbox = Toolbox(gate, options)
        self._toolset = _GatewayToolset(self._toolbox)

    def get_toolset(self) -> AbstractToolset[Any]:
        return self._toolset

    def get_ordering(self) -> CapabilityOrdering:
        """First, so that no other handler of deferred calls answers ours."""
        return CapabilityOrdering(position="outermost")

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a client, so an agent's spec cannot describe it."""

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        names = self._toolset.gateway_names(ctx)
        deferred = [call for call in requests.calls if call.tool_name in names]
        held = [call for call in requests.approvals if call.tool_name in names]
        if _is_reviewing.get() or not (deferred or held):
            return None
        arguments = {it.tool_call_id: requests.metadata.get(it.tool_call_id, {}).get(_ARGUMENTS) for it in deferred}
        results = await _review(ctx, requests, held)
        if len(results.approvals) < len(held):
            return results  # nothing is sent, as any call might have to follow one that is still held
        arguments |= await _approved_arguments(ctx, held, results)
        calls = _calls_of_turn(ctx.messages, names, [*deferred, *held], arguments)
        replies = await self._toolbox.arun(_identity(_last_response(ctx.messages)[0]), calls, ctx.deps)
        for call, reply in zip(calls, replies, strict=True):
            if call.skip:
                continue
            if call.id in results.approvals:  # Pydantic AI will call its tool, which gives this reply
                results.metadata[call.id] = results.metadata.get(call.id, {}) | {_REPLY: reply}
            elif reply.is_waiting:
                requests.metadata[call.id]["approval_id"] = reply.approval_id
            else:
                results.calls[call.id] = _outcome(reply)
        return results

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        """List the calls that wait under `approvals`. Under `calls`, the application would have to run them."""
        if not isinstance(requests := result.output, DeferredToolRequests):
            return result
        waiting = {id for id, metadata in requests.metadata.items() if _ARGUMENTS in metadata}
        requests.approvals += [call for call in requests.calls if call.tool_call_id in waiting]
        requests.calls = [call for call in requests.calls if call.tool_call_id not in waiting]
        for call in [*_last_response(result.all_messages())[0].tool_calls, *requests.approvals]:
            # The next run reads the call from the history, and would otherwise lose a reviewer's `override_args`.
            if requests.metadata.get(call.tool_call_id, {}).get(_WAS_APPROVED):
                call.args = requests.validated_args[call.tool_call_id]
        return result


class _GatewayToolset(AbstractToolset[Any]):
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._mark = f"callgate-{uuid4().hex}"  # finds these tools again after a wrapper has renamed them

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if not self._toolbox.tools:
            await self._toolbox.load()
        tools = {}
        for name, description, schema in self._toolbox.tools.values():
            definition = ToolDefinition(
                name=name,
                description=description,
                parameters_json_schema=schema,
                strict=False,
                metadata={self._mark: name},
            )
            tools[name] = ToolsetTool(
                toolset=self, tool_def=definition, max_retries=ctx.max_retries, args_validator=_ANY_OBJECT
            )
        return tools

    async def call_tool(self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        reply = (ctx.tool_call_metadata or {}).get(_REPLY)
        if reply and not reply.is_waiting:
            if isinstance(outcome := _outcome(reply), ToolFailed):
                raise outcome
            return outcome
        metadata = {_ARGUMENTS: tool_args, _WAS_APPROVED: ctx.tool_call_approved}
        # Only the answer to a question goes through the `after_tool_execute` hooks, as a tool's result should.
        raise CallDeferred(metadata | {"approval_id": reply and reply.approval_id}, kind="question")

    def gateway_names(self, ctx: RunContext[Any]) -> dict[str, str]:
        """The gateway's name for each of these tools, by the name that the model uses."""
        tools = ctx.tool_manager and ctx.tool_manager.tools
        marks = {name: tool.tool_def.metadata or {} for name, tool in (tools or {}).items()}
        return {name: metadata[self._mark] for name, metadata in marks.items() if self._mark in metadata}


async def _review(
    ctx: RunContext[Any], requests: DeferredToolRequests, held: list[ToolCallPart]
) -> DeferredToolResults:
    """Ask the agent's other handlers about the held calls now. Pydantic AI would ask them after the batch has gone."""
    if not (held and ctx.tool_manager):
        return DeferredToolResults()
    token = _is_reviewing.set(True)
    try:
        results = await ctx.tool_manager.resolve_deferred_tool_calls(replace(requests, calls=[], approvals=held))
    finally:
        _is_reviewing.reset(token)
    return results or DeferredToolResults()


async def _approved_arguments(ctx: RunContext[Any], held: list[ToolCallPart], results: DeferredToolResults) -> Json:
    """Take each approved call through the hooks to its tool. Returns the arguments of those that arrive, by id."""
    arguments, decisions = {}, results.to_tool_call_results()
    for call in held:
        if not (isinstance(decision := decisions[call.tool_call_id], ToolApproved) and ctx.tool_manager):
            continue
        edited = call if decision.override_args is None else replace(call, args=decision.override_args)
        metadata = results.metadata.get(call.tool_call_id)
        validated = await ctx.tool_manager.validate_tool_call(edited, approved=True, metadata=metadata)
        try:
            await ctx.tool_manager.execute_tool_call(validated)
        except CallDeferred as deferral:
            arguments[call.tool_call_id] = (deferral.metadata or {}).get(_ARGUMENTS)
        except (ApprovalRequired, ToolFailedError, ToolRetryError):
            pass  # a hook has refused it, and will tell the model when Pydantic AI calls the tool
    return arguments


def _calls_of_turn(
    messages: list[ModelMessage], names: Mapping[str, str], open_calls: list[ToolCallPart], arguments: Json
) -> list[Call]:
    """The response's calls to the gateway in the model's order, and any that another tool has made inside itself."""
    response, answers = _last_response(messages)
    succeeded = {answer.tool_call_id for answer in answers if answer.outcome == "success"}
    parts = {part.tool_call_id: part for part in [*response.tool_calls, *open_calls] if part.tool_name in names}
    return [
        Call(id, names[part.tool_name], arguments.get(id), skip=arguments.get(id) is None)
        for id, part in parts.items()
        if id not in succeeded
    ]


def _last_response(messages: list[ModelMessage]) -> tuple[ModelResponse, list[ToolReturnPart]]:
    """With the answers that its calls got before a pause."""
    answers: list[ToolReturnPart] = []
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message, answers
        answers += [part for part in message.parts if isinstance(part, ToolReturnPart)]
    return ModelResponse([]), answers


def _identity(response: ModelResponse) -> list[object]:
    """`ctx.run_id` changes on a resume, and the response's own does not. A provider may give whole seconds as time."""
    times = [time and time.timestamp() for time in (response.timestamp, response.request_timestamp)]
    return [response.run_id, response.provider_response_id, *times]


def _outcome(reply: Reply) -> ToolReturn[Any] | ToolFailed:
    """`ToolFailed` tells the model. `ModelRetry` would also count against the tool's retries, and end the run."""
    if reply.is_error:
        return ToolFailed(reply.text)
    images = [BinaryContent(base64.b64decode(it["base64"]), media_type=it["media_type"]) for it in reply.images]
    return ToolReturn([*filter(None, [reply.text]), *images] if images else reply.text)
