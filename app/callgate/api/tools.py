"""GET /v1/tools."""

from typing import Any

from fastapi import APIRouter, Request, Response

from callgate import jsonio
from callgate.api import schemas
from callgate.api.auth import client_of, snapshot_of
from callgate.formats import Format, tool_list
from callgate.registry import Tool

router = APIRouter(tags=["tools"])


@router.get("/v1/tools", response_model=schemas.ToolList, responses=schemas.problems(401, 422))
async def list_tools(request: Request, format: Format | None = None) -> Response:
    """The tools that this client may call. With `format`, `tools` is what that provider's request takes."""
    tools = snapshot_of(request).tools_of(client_of(request)).values()
    listed = tool_list(format, map(_for_a_model, tools)) if format else [tool.describe() for tool in tools]
    return Response(jsonio.dumps({"tools": listed}), media_type="application/json")


def _for_a_model(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.published.description, "input_schema": tool.published.schema}
