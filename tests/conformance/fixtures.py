"""The tools that the suite calls by name, as an MCP server on stdio. Each result so crosses the gateway twice."""

import asyncio

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

TEXT = {"type": "text", "text": "This is a simple text response for testing."}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "mimeType": "image/png", "data": PIXEL}
AUDIO = {
    "type": "audio",
    "mimeType": "audio/wav",
    "data": "UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAAB9AAACABAAZGF0YQIAAAA=",
}
RESOURCE = {"type": "resource", "resource": {"uri": "test://embedded-resource", "mimeType": "text/plain", "text": "A"}}
CONTENT = {
    "test_simple_text": [TEXT],
    "test_image_content": [IMAGE],
    "test_audio_content": [AUDIO],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": [TEXT, IMAGE, RESOURCE],
    "test_error_handling": [TEXT],
}
SCHEMAS = {name: {} for name in CONTENT} | {
    "test_header": {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": {"type": "string"}}}},
        "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
        "allOf": [{"anyOf": [{"required": ["name"]}, {"required": ["address"]}]}],
        "if": {"required": ["address"]},
        "then": {"required": ["name"]},
        "else": {"maxProperties": 1},
        "additionalProperties": False,
    },
}


async def list_tools(context, params):
    tools = [types.Tool(name=it, description=it, input_schema={"type": "object"} | SCHEMAS[it]) for it in SCHEMAS]
    return types.ListToolsResult(tools=tools)


async def call_tool(context, params):
    return types.CallToolResult(content=CONTENT.get(params.name, [TEXT]), is_error=params.name == "test_error_handling")


async def main():
    server = Server("fixtures", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
