"""What a user would otherwise run. `python -m tests.bench.baselines NAME PORT BACKEND_URL REDIS_URL` serves one.

Both take Callgate's request, answer with one JSON document, and run on the same server with the same event loop.
"""

import asyncio
import contextlib
import json
import sys
from typing import Any

import aiohttp
import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from redis.asyncio import BlockingConnectionPool, Redis


class Call(BaseModel):
    id: str
    name: str
    arguments: dict[str, Any]
    idempotency_key: str


class Batch(BaseModel):
    calls: list[Call]


def obvious(backend_url, redis_url):
    """FastAPI, one shared httpx client, `gather`, and a SET NX and a SET for each call."""
    app, http = FastAPI(), httpx.AsyncClient(base_url=backend_url, trust_env=False)
    redis = Redis.from_pool(BlockingConnectionPool.from_url(redis_url))

    async def run(call):
        key = f"obvious:{call.name}:{call.idempotency_key}"
        if not await redis.set(key, "", nx=True, ex=86_400):
            return {"id": call.id, "status": "duplicate"}
        answer = (await http.post(f"/{call.name}", json=call.arguments)).raise_for_status()
        await redis.set(key, answer.content, ex=86_400)
        return {"id": call.id, "status": "ok", "result": answer.json()}

    @app.post("/v1/batches")
    async def run_batch(batch: Batch) -> dict[str, Any]:
        return {"results": await asyncio.gather(*map(run, batch.calls))}

    return app


def forwarder(backend_url, _):
    """FastAPI and aiohttp: no Redis, no validation."""

    @contextlib.asynccontextmanager
    async def lifespan(app):
        connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, cookie_jar=jar, raise_for_status=True) as app.state.http:
            yield

    app = FastAPI(lifespan=lifespan)

    async def run(call):
        async with app.state.http.post(f"{backend_url}/{call['name']}", json=call["arguments"]) as answer:
            return {"id": call["id"], "status": "ok", "result": json.loads(await answer.read())}

    @app.post("/v1/batches")
    async def run_batch(request: Request) -> Response:
        results = await asyncio.gather(*map(run, (await request.json())["calls"]))
        return Response(json.dumps({"results": results}, separators=(",", ":")), media_type="application/json")

    return app


if __name__ == "__main__":
    name, port, *urls = sys.argv[1:]
    app = {"obvious": obvious, "forwarder": forwarder}[name](*urls)
    uvicorn.run(app, port=int(port), log_level="warning", proxy_headers=False, server_header=False)
