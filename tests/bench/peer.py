"""The same backend behind FastMCP. It runs in an environment of its own: `python peer.py PORT BACKEND_URL SCHEMA`."""

import json
import sys

import httpx2
import uvicorn
from fastmcp import FastMCP

port, backend_url, schema = sys.argv[1:]
operation = {
    "operationId": "charge",
    "requestBody": {"required": True, "content": {"application/json": {"schema": json.loads(schema)}}},
    "responses": {"200": {"description": "Charged"}},
}
document = {"openapi": "3.1.0", "info": {"title": "shop", "version": "1"}, "paths": {"/charge": {"post": operation}}}
server = FastMCP.from_openapi(document, httpx2.AsyncClient(base_url=backend_url, trust_env=False))
uvicorn.run(server.http_app(json_response=True, stateless_http=True), port=int(port), log_level="warning")
