"""What a user would otherwise run. `python -m tests.bench.baselines NAME PORT BACKEND_URL REDIS_URL` serves one.

All take Callgate's request, answer with one JSON document, and run on the same server with the same event loop.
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
from yarl import URL

from callgate.backends.base import Attempt
from callgate.backends.http.connector import Connector
from callgate.backends.http.pool import Pool
from callgate.config.policy import Policy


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


def pool_forwarder(backend_url, _):
    """The same on Callgate's own pool. What Callgate costs beyond this is the price of its promises."""
    app, url, attempt = FastAPI(), URL(backend_url), Attempt(1, Policy(), None, {})
    pool = Pool(Connector(url), max_bytes=4 * 1024 * 1024)
    headers = f"Host: {url.host_port_subcomponent}\r\nContent-Type: application/json\r\n"

    def send(call):
        def result_of(response):
            assert response.status == 200
            return {"id": call["id"], "status": "ok", "result": json.loads(response.body)}

        body = json.dumps(call["arguments"])  # ASCII, so its length is that in bytes
        request = f"POST /{call['name']} HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}"
        return pool.send(request.encode(), attempt, result_of)

    @app.post("/v1/batches")
    async def run_batch(request: Request) -> Response:
        results = await asyncio.gather(*map(send, (await request.json())["calls"]))
        return Response(json.dumps({"results": results}, separators=(",", ":")), media_type="application/json")

    return app


if __name__ == "__main__":
    name, port, *urls = sys.argv[1:]
    app = {"obvious": obvious, "forwarder": forwarder, "pool_forwarder": pool_forwarder}[name](*urls)
    uvicorn.run(app, port=int(port), log_level="warning", proxy_headers=False, server_header=False)
