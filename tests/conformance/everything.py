"""server-everything, a legacy server on the TypeScript SDK, behind the gateway."""

from mcp import Client, StdioServerParameters

from tests.support.gateways import LocalGateway

CALLS = {
    "echo": {"message": "東京"},
    "get-sum": {"a": 1, "b": 2},
    "get-tiny-image": {},
    "get-resource-links": {"count": 2},
    "get-annotated-message": {"messageType": "success", "includeImage": True},
    "get-structured-content": {"location": "Chicago"},
    "trigger-long-running-operation": {"duration": 0.1, "steps": 2},
}


async def check():
    """Each result is the same through the gateway as from the server itself."""
    server = {"type": "mcp", "command": ["mcp-server-everything", "stdio"]}
    async with (
        LocalGateway({"backends": {"everything": server}, "log_level": "error"}) as gateway,
        Client(f"{gateway.url}/mcp") as through,
        Client(StdioServerParameters(command="mcp-server-everything", args=["stdio"])) as direct,
    ):
        registry = gateway.parts.registry
        offered = {tool.name for tool in (await direct.list_tools()).tools}
        assert offered - registry.tools.keys() == registry.skipped["everything"].keys() == {"simulate-research-query"}
        for name, arguments in CALLS.items():
            ours, theirs = await through.call_tool(name, arguments), await direct.call_tool(name, arguments)
            assert not ours.is_error, ours
            assert (ours.content, ours.structured_content) == (theirs.content, theirs.structured_content), name
        print(
            f"server-everything: {len(registry.tools)} of {len(offered)} tools imported, {len(CALLS)} results unchanged"
        )
