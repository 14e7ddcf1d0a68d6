"""A Pydantic AI agent with the gateway's tools. Its model is scripted, so it needs no provider.

pip install './clients/python[pydantic-ai]'
callgate serve --demo &
python examples/pydantic_ai_agent.py
"""

import asyncio
import os

from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import callgate
from callgate.integrations.pydantic_ai import Callgate

# The model asks for these in the wrong order. They go as one batch, which the gateway puts in order.
CALLS = [
    ("read_file", {"path": "notes.txt"}),
    ("append_file", {"path": "notes.txt", "text": "Pack an umbrella."}),
    ("create_file", {"path": "notes.txt"}),
    ("get_weather", {"city": "Tokyo"}),
]


async def build(model, gate: callgate.AsyncClient, **agent_options):
    """`user` is read from the `deps` of each run. A run that pauses for an approval gives `DeferredToolRequests`."""
    capabilities = [Callgate(gate, context="user"), *agent_options.pop("capabilities", ())]
    return Agent(model, capabilities=capabilities, **{"output_type": [str, DeferredToolRequests]} | agent_options)


def scripted_model(messages, info):
    is_first_request = len(messages) == 1
    return ModelResponse(
        [ToolCallPart(*call) for call in CALLS] if is_first_request else [TextPart("Your note is saved.")]
    )


async def main():
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")  # it would look for a newer release online
    async with callgate.AsyncClient() as gate:
        agent = await build(FunctionModel(scripted_model), gate)
        result = await agent.run("Note what to pack for Tokyo.", deps={"user": "u7"})
    for part in (part for message in result.all_messages() for part in message.parts):
        if isinstance(part, ToolReturnPart):
            print(f"{part.tool_name}: {part.content}")
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
