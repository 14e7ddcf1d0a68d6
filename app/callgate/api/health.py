"""What an orchestrator and Prometheus ask. None of it needs a key."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from callgate.api import schemas
from callgate.api.gateway import gateway_of
from callgate.api.problems import Problem

_NO_KEY: dict[str, Any] = {"security": []}

router = APIRouter(tags=["operations"])


@router.get("/healthz", openapi_extra=_NO_KEY)
async def liveness() -> dict[str, str]:
    """The process is alive."""
    return {"status": "ok"}


@router.get("/readyz", responses=schemas.problems(503), openapi_extra=_NO_KEY)
async def readiness(request: Request) -> dict[str, str]:
    """The worker takes batches. It stays ready without Redis, as it can still run most calls."""
    gateway = gateway_of(request)
    if gateway.dispatcher.is_draining:
        raise Problem(503, "This worker is shutting down.", {"Retry-After": "1"})
    if failing := gateway.store.loops.failing:
        raise Problem(503, f"Background work keeps crashing: {', '.join(failing)}. See the log.", {"Retry-After": "1"})
    return {"status": "ready"}


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, openapi_extra=_NO_KEY
)
async def metrics(request: Request) -> Response:
    """For Prometheus. One scrape covers all of a server's workers."""
    gateway = gateway_of(request)
    await gateway.orphans.sweep()
    return Response(await gateway.metrics.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
