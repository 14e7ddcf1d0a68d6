"""A server's tools, over all pages of its list."""

from dataclasses import dataclass, field
from typing import Any

from mcp import types
from mcp.client.session import ClientSession
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp_types.methods import validate_server_result
from pydantic import ValidationError
from pydantic_core import to_json

from callgate.backends.mcp.exchange import Down

MAX_PAGES = 1000


@dataclass
class Listing:
    tools: list[types.Tool] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)
    """Names, with reasons."""
    _size: int = field(default=0, compare=False)

    async def read(self, session: ClientSession, max_bytes: int) -> None:
        params = None
        for _ in range(MAX_PAGES):
            page = await session.list_tools(params=params)
            self.tools += page.tools
            if self._size > max_bytes:
                break
            if not page.next_cursor:
                return
            params = types.PaginatedRequestParams(cursor=page.next_cursor)
        raise Down(f"The server's list of tools is over {MAX_PAGES} pages or {max_bytes} bytes.")

    def sift(self, page: dict[str, Any], version: str) -> dict[str, Any]:
        """The page without its unusable tools. The SDK would refuse all of it for one of them."""
        self._size += len(to_json(page))
        if not isinstance(page.get("tools"), list):
            return page
        kept = []
        for tool in page["tools"]:
            if reason := _flaw(tool, page, version):
                self.unusable[str(tool.get("name") if isinstance(tool, dict) else None)] = reason
            else:
                kept.append(tool)
        return page | {"tools": kept}


def _flaw(tool: Any, page: dict[str, Any], version: str) -> str | None:
    try:
        validate_server_result("tools/list", version, page | {"tools": [tool]})
    except ValidationError as error:
        fault = error.errors()[0]
        return f"is not a valid MCP tool: {'.'.join(map(str, fault['loc'][2:]))}: {fault['msg']}"
    match tool:
        case {"execution": {"taskSupport": "required"}}:
            return "runs only as an MCP task, which the gateway does not start"
    if fault_of_header := find_invalid_x_mcp_header(tool["inputSchema"]):
        return f"has an invalid x-mcp-header: {fault_of_header}"
    return None
