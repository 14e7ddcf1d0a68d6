"""/mcp: the gateway's tools as a stateless MCP server.

It is written without the SDK, which takes a second to import and drops the parts of a result that it does not know.
"""

from callgate.api.mcp.route import router

__all__ = ["router"]
