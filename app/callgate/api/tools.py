"""GET /v1/tools."""

from fastapi import APIRouter, Request, Response

from callgate import jsonio
from callgate.api import schemas
from callgate.api.auth import client_of
from callgate.api.gateway import gateway_of
from callgate.formats import Format, tool_list

router = APIRouter(tags=["tools"])


@router.get("/v1/tools", response_model=schemas.ToolList, responses=schemas.problems(401, 422))
async def list_tools(request: Request, format: Format | None = None) -> Response:
    """The tools that this client may call. With `format`, `tools` is what that provider's request takes."""
    tools = [tool.describe() for tool in gateway_of(request).registry.visible_to(client_of(request)).values()]
    return Response(
        jsonio.dumps({"tools": tool_list(format, tools) if format else tools}), media_type="application/json"
    )
