"""One HTTP request to a backend, sent once, and what came of it."""

import time
from collections.abc import Mapping
from functools import cached_property, partial
from urllib.parse import unquote

import aiohttp
from yarl import URL

from callgate.backends.base import Attempt, Send, failure, too_large
from callgate.backends.http.encoding import escape, header_value
from callgate.backends.http.messages import Request, Response
from callgate.backends.http.results import outcome_of, unreadable
from callgate.config.template import Template
from callgate.model import Kind, Outcome

_IDLE_S = 4  # servers commonly close at 5 s, and a write sent as they do so is left uncertain
_CONNECT_S = 10
_REFUSAL_BYTES = 16_384
_HEADER_BYTES = 65_536  # cookies and security policies outgrow the usual 8 KiB
_DOWN_S = 60


class Sender:
    """Holds a backend's address, credentials and connections. What is configured wins over any argument."""

    def __init__(self, base_url: str, headers: Mapping[str, str], query: Mapping[str, str], max_bytes: int) -> None:
        base = URL(base_url)
        if "authorization" in map(str.lower, headers):  # aiohttp refuses to choose between the two
            base = base.with_user(None)
        self._base = str(base.with_query(None).with_fragment(None)).rstrip("/")
        self._bare_path = "/" if base.path.endswith("/") else ""
        self._headers = {name.title(): Template(value) for name, value in headers.items()}
        self._query = {name: Template(value) for name, value in {**base.query, **query}.items()}
        self._max_bytes = max_bytes
        self._unreachable_at: float | None = None

    @property
    def problem(self) -> str | None:
        """Nothing probes an HTTP backend, so it counts as down only for a while after a connection failed."""
        recent = self._unreachable_at is not None and time.monotonic() - self._unreachable_at < _DOWN_S
        return "The last attempt made no connection." if recent else None

    def prepare(self, request: Request, context: Mapping[str, str]) -> Send:
        headers = {name.title(): value for name, value in request.headers.items()}
        for name, template in self._headers.items():
            headers[name] = template.fill(context, write=header_value)
        query = [f"{name}={value}" for name, value in request.query if not self._is_configured(name)]
        query += (f"{escape(name)}={escape(template.fill(context))}" for name, template in self._query.items())
        url = self._base + (request.path or self._bare_path) + ("?" + "&".join(query) if query else "")
        return partial(self._send, request, URL(url, encoded=True), headers)

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    def _is_configured(self, escaped_name: str) -> bool:
        name = unquote(escaped_name)
        return name in self._query or name.partition("[")[0] in self._query

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            headers={"User-Agent": "callgate"},
            max_field_size=_HEADER_BYTES,
        )
        session._retry_connection = False  # else it resends a GET, PUT or DELETE whose connection dies
        return session

    async def _send(self, request: Request, url: URL, headers: dict[str, str], attempt: Attempt) -> Outcome:
        method, body = request.method, request.body
        headers = {**headers, **attempt.trace}
        if attempt.idempotency_key:
            headers["Idempotency-Key"] = attempt.idempotency_key
        unwanted = ("Content-Type",) if body is None else None  # else a POST claims a body of bytes
        attempt.mark_sent()
        try:
            async with self._session.request(
                method, url, headers=headers, data=body, skip_auto_headers=unwanted, allow_redirects=False
            ) as answer:
                self._unreachable_at = None
                fields = {name.lower(): value for name, value in answer.headers.items()}
                if not 200 <= answer.status < 300:
                    return outcome_of(request, Response(answer.status, fields, await _read_words(answer)), attempt)
                data = await read_body(answer, self._max_bytes)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            self._unreachable_at = time.monotonic()
            return failure(Kind.TRANSIENT, "The backend could not be reached.", may_have_run=False, cause=_name(error))
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            if isinstance(error.__cause__, aiohttp.http_exceptions.ContentEncodingError):
                return unreadable(error)
            message = "The connection to the backend was lost after the call was sent."
            return failure(Kind.TRANSIENT, message, may_have_run=True, cause=_name(error))
        except aiohttp.ClientError as error:
            return unreadable(error)
        if len(data) > self._max_bytes:
            return too_large(self._max_bytes)
        return outcome_of(request, Response(answer.status, fields, data), attempt)


async def read_body(answer: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, or as much of it as shows that it is over `limit`."""
    chunks, size = [], 0
    while size <= limit and (chunk := await answer.content.readany()):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


async def _read_words(answer: aiohttp.ClientResponse) -> bytes:
    try:
        return (await read_body(answer, _REFUSAL_BYTES))[:_REFUSAL_BYTES]
    except aiohttp.ClientError:
        return b""  # the status has already said what happened


def _name(error: Exception) -> str:
    return type(error).__name__
