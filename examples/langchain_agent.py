"""A LangChain agent with the gateway's tools. Its model is scripted, so it needs no provider.

pip install './clients/python[langchain]'
callgate serve --demo &
python examples/langchain_agent.py
"""

import asyncio

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage

import callgate
from callgate.integrations.langchain import callgate_middleware

# The model asks for these in the wrong order. They go as one batch, which the gateway puts in order.
CALLS = [
    ("read_file", {"path": "notes.txt"}),
    ("append_file", {"path": "notes.txt", "text": "Pack an umbrella."}),
    ("create_file", {"path": "notes.txt"}),
    ("get_weather", {"city": "Tokyo"}),
]


async def build(model, gate: callgate.AsyncClient, **agent_options):
    """`user` is read from the `context` of each run."""
    middleware = [await callgate_middleware(gate, context="user"), *agent_options.pop("middleware", ())]
    return create_agent(model, middleware=middleware, **agent_options)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


async def main():
    calls = [{"id": f"call_{index}", "name": name, "args": args} for index, (name, args) in enumerate(CALLS)]
    model = ScriptedModel(messages=iter([AIMessage("", tool_calls=calls), "Your note is saved."]))
    async with callgate.AsyncClient() as gate:
        agent = await build(model, gate)
        state = await agent.ainvoke({"messages": [("user", "Note what to pack for Tokyo.")]}, context={"user": "u7"})
    for message in state["messages"]:
        if isinstance(message, ToolMessage):
            print(f"{message.name}: {message.text}")
    print(state["messages"][-1].text)


if __name__ == "__main__":
    asyncio.run(main())
