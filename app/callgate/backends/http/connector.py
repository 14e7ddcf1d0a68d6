"""Opening a connection: name lookup, TCP, a proxy's tunnel and TLS. Nothing of a request is sent here."""

import asyncio
import math
import socket
import ssl
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar
from urllib.parse import unquote_to_bytes

import aiohappyeyeballs
from aiohappyeyeballs import AddrInfoType
from yarl import URL

from callgate.backends.http import tls
from callgate.backends.http.reader import ExchangeError, ResponseReader

CONNECT_S = 10
DNS_TTL_S = 5
_NEXT_ADDRESS_S = 0.25  # RFC 8305's delay before the next address is tried as well

P = TypeVar("P", bound=asyncio.Protocol)


class Unreachable(ExchangeError):
    """The backend got no request. `detail` is a cause that an operator can act on, and names no address."""

    def __init__(self, cause: BaseException | None = None, detail: str = "") -> None:
        if isinstance(cause, ssl.SSLError):
            detail = f"the TLS handshake failed: {tls.describe(cause)}"
        super().__init__(detail)
        self.detail = detail
        self.cause = type(cause or self).__name__

    @classmethod
    def from_proxy(cls, status: int) -> "Unreachable":
        if status in (401, 407):
            return cls(detail=f"the proxy refused the gateway's credentials, or wants some (HTTP {status})")
        return cls(detail=f"the proxy opened no tunnel (HTTP {status})")


class Connector:
    """Opens connections to one origin, directly or through an HTTP proxy."""

    def __init__(self, origin: URL, context: ssl.SSLContext | None = None, proxy: URL | None = None) -> None:
        """`context` is used for https only."""
        self._origin = origin
        self._context = (context or ssl.create_default_context()) if origin.scheme == "https" else None
        self._proxy = proxy
        self._resolver = Resolver(proxy or origin)
        self.is_forwarded = bool(proxy and not self._context)
        """The proxy reads and forwards each request, as it does for http. For https it only relays a tunnel."""
        self.proxy_headers = b""
        if proxy and (proxy.raw_user or proxy.raw_password):
            credentials = unquote_to_bytes(f"{proxy.raw_user or ''}:{proxy.raw_password or ''}")
            self.proxy_headers = b"Proxy-Authorization: Basic %b\r\n" % b64encode(credentials)

    async def connect(self, protocol: Callable[[socket.socket], P]) -> P:
        """A connection that is ready for a request. Raises `Unreachable`."""
        loop = asyncio.get_running_loop()
        hostname = (self._origin.raw_host or "").rstrip(".") if self._context else None
        is_handshaking = False
        try:
            async with asyncio.timeout(CONNECT_S):
                sock = await self._open_socket()
                if self._proxy and self._context:
                    await self._open_tunnel(sock)
                is_handshaking = self._context is not None
                _, connection = await loop.create_connection(
                    lambda: protocol(sock), sock=sock, ssl=self._context, server_hostname=hostname
                )
        except OSError as error:  # which includes timeouts, failed lookups and TLS errors
            if is_handshaking:
                detail = "the TLS handshake timed out" if isinstance(error, TimeoutError) else tls.CLOSED_WITHOUT_ALERT
            else:
                detail = "the proxy did not answer" if self._proxy else ""
            raise Unreachable(error, detail) from error
        return connection

    async def _open_socket(self) -> socket.socket:
        addresses = await self._resolver.addresses()
        try:
            return await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_S)
        except OSError:
            current = await self._resolver.addresses(max_age_s=0)  # the host may have moved since the lookup
            if set(current) <= set(addresses):
                raise
        return await aiohappyeyeballs.start_connection(current, happy_eyeballs_delay=_NEXT_ADDRESS_S)

    async def _open_tunnel(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        target = f"{self._origin.host_subcomponent}:{self._origin.port}".encode()
        request = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self.proxy_headers)
        reader = ResponseReader(0, head_only=True)
        try:
            await loop.sock_sendall(sock, request)
            while (data := await loop.sock_recv(sock, 65_536)) and not reader.feed(data):
                pass
            reader.feed_eof(is_clean=False)
            if isinstance(answer := reader.result(), ExchangeError):
                raise Unreachable(answer, "the proxy gave no HTTP answer to CONNECT")
            if not 200 <= answer.status < 300:
                raise Unreachable.from_proxy(answer.status)
        except BaseException:
            sock.close()
            raise


class Resolver:
    """The addresses of one host. They are kept for a few seconds, and concurrent callers share one lookup."""

    def __init__(self, url: URL) -> None:
        self._host, self._port = url.raw_host, url.port
        self._addresses: Sequence[AddrInfoType] = ()
        self._found_at = -math.inf
        self._lookup: asyncio.Task[None] | None = None
        with suppress(OSError, UnicodeError):  # an IP address needs no lookup, and never expires
            flags = socket.AI_NUMERICHOST
            self._addresses = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM, flags=flags)
            self._found_at = math.inf

    async def addresses(self, max_age_s: float | None = None) -> Sequence[AddrInfoType]:
        if time.monotonic() - self._found_at >= (DNS_TTL_S if max_age_s is None else max_age_s):
            if not self._lookup or self._lookup.done():
                self._lookup = asyncio.create_task(self._look_up())
                # Mark a failure as seen: every caller may have been cancelled by then.
                self._lookup.add_done_callback(lambda lookup: lookup.cancelled() or lookup.exception())
            await asyncio.shield(self._lookup)
        return self._addresses

    async def _look_up(self) -> None:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except UnicodeError as error:  # an OpenAPI document may name a host that DNS cannot spell
            raise socket.gaierror from error
        self._addresses, self._found_at = found, time.monotonic()
