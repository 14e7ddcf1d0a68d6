"""Looking at what an idempotency key holds, and freeing it: how an admin resolves an uncertain write."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import structlog
from fastapi import APIRouter, Depends, Request, Response

from callgate.api import schemas
from callgate.api.auth import client_of, require_admin
from callgate.api.gateway import gateway_of
from callgate.api.problems import Problem
from callgate.model import Kind
from callgate.store import KeyRecord

_DIGEST = re.compile(r"[0-9a-f]{64}")
_FREE = "key_digest: this key is free. It was never used, has expired, or its call left nothing to keep."

log = structlog.get_logger()
router = APIRouter(
    prefix="/v1/keys/{key_digest}",
    tags=["operations"],
    dependencies=[Depends(require_admin)],
    responses=schemas.problems(401, 403, 404, 503),
)


class KeptError(schemas.Shape):
    kind: Kind
    message: str
    jsonrpc_code: int
    may_have_run: bool
    http_status: int | None = None
    retry_after_ms: int | None = None


class KeySummary(schemas.Shape):
    key_digest: str
    """What the backend was sent as `Idempotency-Key`."""
    state: Literal["running", "lapsed", "ended"]
    """`lapsed`: its worker was lost before it recorded an outcome."""
    status: Literal["ok", "error"] | None
    """Once it has ended."""
    tool: str
    client: str
    claimed_at: datetime
    ended_at: datetime | None
    expires_in_ms: int
    error: KeptError | None

    @classmethod
    def of(cls, record: KeyRecord) -> Self:
        ended, error = record.ended_at_ms, record.error
        return cls(
            key_digest=record.digest,
            state=record.state,
            status=None if ended is None else "error" if error else "ok",
            tool=record.tool,
            client=record.client,
            claimed_at=moment(record.claimed_at_ms),
            ended_at=None if ended is None else moment(ended),
            expires_in_ms=record.expires_in_ms,
            error=KeptError(**error.fields()) if error else None,
        )


class KeyContents(KeySummary):
    result: Any = None
    """The tool's answer, if `status` is `ok`."""


def moment(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


async def _digest(key_digest: str) -> str:
    if not _DIGEST.fullmatch(key_digest):
        raise Problem(404, "key_digest: must be the 64 hexadecimal digits from a result or a log, not the key itself")
    return key_digest


@router.get("", response_model=KeyContents)
async def read_key(request: Request, digest: Annotated[str, Depends(_digest)]) -> Response:
    """What a key holds. 404 if it is free."""
    if not (record := await gateway_of(request).store.keys.inspect(digest)):
        raise Problem(404, _FREE)
    body = KeySummary.of(record).model_dump_json().encode()
    if record.result is not None:  # copied, so that its numbers stay as the tool wrote them
        body = b'%s,"result":%s}' % (body[:-1], record.result)
    return Response(body, media_type="application/json")


@router.delete("", status_code=204, responses=schemas.problems(409))
async def free_key(request: Request, digest: Annotated[str, Depends(_digest)]) -> None:
    """Free a key, so that the next call with it runs. First ask the backend whether the earlier one took effect."""
    state = await gateway_of(request).store.keys.free(digest)
    if state is None:
        raise Problem(404, _FREE)
    if state == "running":
        raise Problem(409, "key_digest: its call is still running. Wait until it has ended.")
    log.warning("keys.freed", key_digest=digest, state=state, client=client_of(request).name)
