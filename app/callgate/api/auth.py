"""Who is asking. This is settled before a route is chosen, and before any of the body is read."""

import hashlib
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Receive, Scope, Send

from callgate.api.problems import Problem
from callgate.config import Config
from callgate.model import Identity

_PUBLIC = {"/metrics", "/healthz", "/readyz", "/docs", "/openapi.json", "/ui"}
_IDENTITY = "callgate.identity"
_ANYONE = Identity()


class AuthMiddleware:
    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app = app
        # Found by digest, so the time that a lookup takes says nothing about how close a guess came.
        self._clients = {
            _digest(key.encode()): Identity(name, client.tools, client.admin)
            for name, client in (config.clients or {}).items()
            for key in client.api_key
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            try:
                self._check_origin(headers)
                if get_route_path(scope) not in _PUBLIC:
                    scope[_IDENTITY] = self._client(headers) if self._clients else _anyone(headers)
            except Problem as problem:
                await problem.response()(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _check_origin(self, headers: dict[bytes, bytes]) -> None:
        if (origin := headers.get(b"origin")) is None or _is_loopback_url(origin):
            return
        # Without keys, a page whose own name was made to point here must not pass as ours.
        if not (self._clients and origin.partition(b"://")[2] == headers.get(b"host")):
            raise Problem(403, "Origin: a web page from elsewhere may not call this gateway")

    def _client(self, headers: dict[bytes, bytes]) -> Identity:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and (client := self._clients.get(_digest(key.strip()))):
            return client
        cause = "holds no key of this gateway" if scheme else "is missing"
        raise Problem(401, f"Authorization: {cause}. Send `Bearer` and an API key.", {"WWW-Authenticate": "Bearer"})


def client_of(request: Request) -> Identity:
    client: Identity = request.scope[_IDENTITY]
    return client


async def require_admin(request: Request) -> None:
    if not client_of(request).admin:
        raise Problem(403, "Authorization: this route is for clients with `admin: true`")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _anyone(headers: dict[bytes, bytes]) -> Identity:
    """A browser sends no Origin when a page reads from its own name, which may have been made to point here."""
    is_browser = headers.get(b"user-agent", b"").startswith(b"Mozilla/")
    if is_browser and not _is_loopback_url(b"//" + headers.get(b"host", b"")):
        raise Problem(403, "Host: without `clients`, a browser may use this gateway only as localhost")
    return _ANYONE


def _is_loopback_url(url: bytes) -> bool:
    try:
        return is_loopback(urlsplit(url.decode()).hostname or "")
    except ValueError:
        return False


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
