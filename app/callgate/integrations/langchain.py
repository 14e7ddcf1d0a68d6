"""Callgate for LangChain's `create_agent`, and for LangGraph graphs that are built by hand.

`create_agent` runs each call as a task of its own, inside every middleware's `wrap_tool_call`, where it can be edited,
refused or held for review. Only the end of that step shows what became of them all. So a gateway's tool does not call
the gateway. It returns a placeholder that records the arguments that reached it, and the graph's next step sends the
placeholders as one batch and replaces them with the results.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, Unpack, overload
from uuid import uuid4

from langchain.agents.middleware import AgentMiddleware, AgentState
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.func import task
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command, interrupt

from callgate.client import AsyncClient, Client
from callgate.client.results import Json
from callgate.integrations.toolbox import Call, Options, Reply, Toolbox, with_unique_ids

__all__ = ["CallgateMiddleware", "CallgateNode", "callgate_middleware", "callgate_node"]

_PLACEHOLDER = "[This call's result is not here yet.]"
_ABANDONED = Reply("Error (outcome_unknown, and the call may have taken effect): The run stopped at this call.", True)
_RECORDED = "callgate_call"

OwnTools = Sequence[BaseTool | Callable[..., Any]]


@overload
def callgate_middleware(gate: Client, **options: Unpack[Options]) -> "CallgateMiddleware": ...
@overload
def callgate_middleware(gate: AsyncClient, **options: Unpack[Options]) -> "Awaitable[CallgateMiddleware]": ...
def callgate_middleware(gate: Client | AsyncClient, **options: Unpack[Options]) -> Any:
    """The gateway's tools for `create_agent`. Put it first in `middleware`. Await it if `gate` is an `AsyncClient`."""
    toolbox = Toolbox(gate, options)
    return toolbox.load_then(lambda: CallgateMiddleware(toolbox))


@overload
def callgate_node(gate: Client, tools: OwnTools = (), **options: Unpack[Options]) -> "CallgateNode": ...
@overload
def callgate_node(gate: AsyncClient, tools: OwnTools = (), **options: Unpack[Options]) -> "Awaitable[CallgateNode]": ...
def callgate_node(gate: Client | AsyncClient, tools: OwnTools = (), **options: Unpack[Options]) -> Any:
    """A node in place of `ToolNode(tools)` that has the gateway's tools too. Await it if `gate` is an `AsyncClient`."""
    toolbox = Toolbox(gate, options)
    return toolbox.load_then(lambda: CallgateNode(toolbox, tools))


class CallgateMiddleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Adds the gateway's tools to an agent, and runs each turn's calls to them before the model is asked again."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.tools = _tools(toolbox)
        self._toolbox = toolbox

    def before_agent(self, state: AgentState[Any], runtime: Runtime[Any]) -> Json | None:
        """A thread that is given new input, and is not resumed, must not run the calls at which it stopped."""
        return _replace(state["messages"], [(it, _ABANDONED) for it in self._placeholders(state["messages"])])

    def before_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> Json | None:
        if not (placeholders := self._placeholders(state["messages"])):
            return None
        replies = self._turn(state["messages"], placeholders).run()
        return _replace(state["messages"], list(zip(placeholders, replies, strict=True)))

    async def abefore_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> Json | None:
        if not (placeholders := self._placeholders(state["messages"])):
            return None
        replies = await self._turn(state["messages"], placeholders).arun()
        return _replace(state["messages"], list(zip(placeholders, replies, strict=True)))

    # A turn can also end the run, with a structured response or a tool that has `return_direct`.
    after_agent = before_model
    aafter_agent = abefore_model

    def _placeholders(self, messages: Sequence[AnyMessage]) -> list[ToolMessage]:
        return [
            message
            for message in _last_turn(messages)[1]
            if isinstance(message.artifact, dict) and message.artifact.get(_RECORDED) in self._toolbox.tools
        ]

    def _turn(self, messages: Sequence[AnyMessage], placeholders: list[ToolMessage]) -> "_Turn":
        calls = [Call(it.tool_call_id, it.artifact[_RECORDED], it.artifact["arguments"]) for it in placeholders]
        return _Turn(self._toolbox, _last_turn(messages)[0], calls)


class CallgateNode(RunnableLambda[Any, Any]):
    """Answers the last AI message in a state's `messages`: the calls to the gateway first, and then the others.

    In that order, a pause for an approval repeats none of the graph's own tools.
    """

    def __init__(self, toolbox: Toolbox, own_tools: OwnTools) -> None:
        super().__init__(self._answer, self._aanswer, name="tools")
        self._toolbox = toolbox
        self._own = ToolNode([*_tools(toolbox), *own_tools])  # with all, for its answer to an unknown name
        self.tools = list(self._own.tools_by_name.values())
        """For the model's `bind_tools`."""

    def _answer(self, state: Any, config: RunnableConfig) -> Any:
        turn, others = self._split(state)
        replies = turn.run()
        return _with_replies(self._own.invoke(others, config) if others else [], turn.calls, replies)

    async def _aanswer(self, state: Any, config: RunnableConfig) -> Any:
        turn, others = self._split(state)
        replies = await turn.arun()
        return _with_replies(await self._own.ainvoke(others, config) if others else [], turn.calls, replies)

    def _split(self, state: Any) -> tuple["_Turn", list[Any]]:
        """A call that an earlier node has answered, such as one that a reviewer refused, is not run."""
        message, answers = _last_turn(state["messages"] if isinstance(state, dict) else state.messages)
        answered = {answer.tool_call_id for answer in answers}
        unanswered = [call for call in message.tool_calls if call["id"] not in answered]
        ours = [Call(it["id"] or "", it["name"], it["args"]) for it in unanswered if it["name"] in self._toolbox.tools]
        return _Turn(self._toolbox, message, ours), [it for it in unanswered if it["name"] not in self._toolbox.tools]


class _Turn:
    """Runs the calls that were let through, and interrupts the graph for as long as any waits for an approval.

    A node starts again from its top when it is resumed. Each batch is therefore a LangGraph task, whose result is in
    the checkpoint: the resumed node gets the earlier batches' replies back, and sends only what still waits.
    """

    def __init__(self, toolbox: Toolbox, message: AIMessage, calls: list[Call]) -> None:
        self.calls = calls
        self._toolbox = toolbox
        self._message = message
        self._replies: dict[int, Reply] = {}  # by index in `calls`
        runtime: Runtime[Any] = get_runtime()
        self._run_context = runtime.context
        # A replay from a checkpoint has a new checkpoint id, so that serves only for a message without an id.
        info = runtime.execution_info
        thread_id = str(info and info.thread_id)  # one that was given as a number comes back from a checkpoint as text
        self._identity = [thread_id, message.id or (info.checkpoint_id if info else uuid4())]

    def run(self) -> list[Reply]:
        @task
        def callgate_batch() -> list[Json]:
            return [asdict(it) for it in self._toolbox.run(self._identity, list(batch.values()), self._run_context)]

        while batch := self._next_batch():
            self._note(batch, callgate_batch().result())
        return [self._replies[index] for index in range(len(self.calls))]

    async def arun(self) -> list[Reply]:
        @task
        async def callgate_batch() -> list[Json]:
            replies = await self._toolbox.arun(self._identity, list(batch.values()), self._run_context)
            return [asdict(reply) for reply in replies]

        while batch := self._next_batch():
            self._note(batch, await callgate_batch())
        return [self._replies[index] for index in range(len(self.calls))]

    def _next_batch(self) -> dict[int, Call]:
        """What is to be sent, by index in `calls`. Refused calls follow, under negative numbers.

        Calls that are given up are sent as skipped. If a resume that was lost has run them, that gives their outcomes.
        """
        waiting = [(self.calls[index], reply) for index, reply in self._replies.items() if reply.is_waiting]
        if not self.calls or (self._replies and not waiting):
            return {}
        is_given_up = bool(waiting) and not _pause(waiting)
        batch = {}
        for index, call in enumerate(with_unique_ids(self.calls)):
            reply = self._replies.get(index)
            if reply is None or reply.is_error:
                batch[index] = replace(call, skip=is_given_up or not (reply is None or reply.is_waiting))
        asked = [*self._message.tool_calls, *self._message.invalid_tool_calls]
        refused = Counter((call["id"] or "", call["name"] or "") for call in asked)
        refused -= Counter((call.id, call.name) for call in self.calls)
        for index, (id, name) in enumerate(refused):
            if name in self._toolbox.tools:
                batch[~index] = Call(f"{id} (not run)", name, skip=True)
        return batch

    def _note(self, batch: dict[int, Call], replies: list[Json]) -> None:
        for index, reply in zip(batch, replies, strict=True):
            if index >= 0 and (index not in self._replies or self._replies[index].is_waiting):
                self._replies[index] = Reply(**reply)


class _GatewayTool(BaseTool):
    """Records that a call has come through all middleware, and with which arguments."""

    def run(self, tool_input: Any, *args: Any, tool_call_id: str | None = None, **kwargs: Any) -> ToolMessage:
        # `_run` would get the arguments as keywords, among which names such as `self` and `config` are taken.
        if tool_call_id is None:
            return self._run()
        artifact = {_RECORDED: self.name, "arguments": tool_input}
        return ToolMessage(_PLACEHOLDER, tool_call_id=tool_call_id, name=self.name, artifact=artifact)

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> ToolMessage:
        return self.run(tool_input, *args, **kwargs)

    def _run(self) -> ToolMessage:
        raise TypeError(f"{self.name} runs only through its middleware or node. For one call, use the client's `call`")


def _tools(toolbox: Toolbox) -> list[BaseTool]:
    specs = toolbox.tools.values()
    return [_GatewayTool(name=spec.name, description=spec.description, args_schema=spec.schema) for spec in specs]


def _last_turn(messages: Sequence[AnyMessage]) -> tuple[AIMessage, list[ToolMessage]]:
    """The last AI message, or an empty one, and the answers to it so far."""
    for index in reversed(range(len(messages))):
        if isinstance(message := messages[index], AIMessage):
            return message, [later for later in messages[index + 1 :] if isinstance(later, ToolMessage)]
    return AIMessage(""), []


def _pause(waiting: list[tuple[Call, Reply]]) -> bool:
    """Interrupt the graph. Returns whether to run the calls, which any resume value but False asks for."""
    calls = [{"id": c.id, "name": c.name, "args": c.arguments, "approval_id": r.approval_id} for c, r in waiting]
    approval_ids = list(dict.fromkeys(reply.approval_id for _, reply in waiting if reply.approval_id))
    return interrupt({"type": "callgate_approval", "approval_ids": approval_ids, "calls": calls}) is not False


def _message(call_id: str, name: str | None, reply: Reply) -> ToolMessage:
    images = [{"type": "image", "base64": it["base64"], "mime_type": it["media_type"]} for it in reply.images]
    text = [{"type": "text", "text": reply.text}] if reply.text else []
    content: Any = text + images if images else reply.text
    return ToolMessage(content, tool_call_id=call_id, name=name, status="error" if reply.is_error else "success")


def _replace(messages: Sequence[AnyMessage], answered: list[tuple[ToolMessage, Reply]]) -> Json | None:
    """The results are new messages, because LangGraph streams no message whose id it has streamed before.

    But new messages go to the end, and providers refuse a result that does not follow its call. So if another kind of
    message has been added since, each result takes its placeholder's id, and with that its place.
    """
    is_last = bool(answered) and all(isinstance(it, ToolMessage) for it in messages[messages.index(answered[0][0]) :])
    update: list[BaseMessage] = []
    for placeholder, reply in answered:
        before, found, after = placeholder.text.partition(_PLACEHOLDER)
        # Keep what other middleware wrote around it, such as the notice of a reviewer's edit.
        reply = replace(reply, text=before + reply.text + after) if found else reply
        result = _message(placeholder.tool_call_id, placeholder.name, reply)
        result.id = None if is_last else placeholder.id
        update += [RemoveMessage(placeholder.id or ""), result] if is_last else [result]
    return {"messages": update} if update else None


def _with_replies(own_output: Any, calls: list[Call], replies: list[Reply]) -> Any:
    """`ToolNode` gives an update, or a list of commands and updates if a tool has returned a command."""
    messages = [_message(call.id, call.name, reply) for call, reply in zip(calls, replies, strict=True)]
    if isinstance(own_output, dict):
        return {"messages": messages + own_output["messages"]}
    return [Command(update={"messages": messages}), *own_output] if own_output else {"messages": messages}
