"""An OpenAI Agents SDK agent with the gateway's tools. Its model is scripted, so it needs no provider.

pip install './clients/python[openai-agents]'
callgate serve --demo &
python examples/openai_agents_agent.py
"""

import asyncio

from agents import Agent, Runner, ToolCallOutputItem, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

import callgate
from callgate.integrations.openai_agents import with_callgate

# The model asks for these in the wrong order. They go as one batch, which the gateway puts in order.
CALLS = [
    ("read_file", {"path": "notes.txt"}),
    ("append_file", {"path": "notes.txt", "text": "Pack an umbrella."}),
    ("create_file", {"path": "notes.txt"}),
    ("get_weather", {"city": "Tokyo"}),
]


async def build(model, gate: callgate.AsyncClient, **agent_options):
    """`user` is read from the `context` of each run."""
    agent = Agent(model=model, **{"name": "Assistant"} | agent_options)
    return await with_callgate(agent, gate, context="user")


async def main():
    set_tracing_disabled(True)  # traces would be sent to OpenAI
    calls = [function_call(name, args, call_id=f"call_{index}") for index, (name, args) in enumerate(CALLS)]
    model = ScriptedModel([calls, [assistant_message("Your note is saved.")]])
    async with callgate.AsyncClient() as gate:
        agent = await build(model, gate)
        result = await Runner.run(agent, "Note what to pack for Tokyo.", context={"user": "u7"})
    outputs = [item.output for item in result.new_items if isinstance(item, ToolCallOutputItem)]
    for (name, _), output in zip(CALLS, outputs, strict=True):
        print(f"{name}: {output}")
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())
