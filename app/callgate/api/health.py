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
    if gateway_of(request).dispatcher.is_draining:
        raise Problem(503, "This worker is shutting down.", {"Retry-After": "1"})
    return {"status": "ready"}


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, openapi_extra=_NO_KEY
)
async def metrics(request: Request) -> Response:
    """For Prometheus. One scrape covers all of a server's workers."""
    return Response(await gateway_of(request).metrics.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
