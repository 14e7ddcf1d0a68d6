"""JSON-RPC as MCP has it: reading one message, telling its era, and writing its answer. No I/O."""

from dataclasses import dataclass
from enum import IntEnum
from importlib.metadata import version
from typing import Any

from callgate import jsonio

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
SERVER = {"name": "callgate", "version": version("callgate")}
VERSION_META = "io.modelcontextprotocol/protocolVersion"
_CAPABILITIES_META = "io.modelcontextprotocol/clientCapabilities"
_SERVER_META = "io.modelcontextprotocol/serverInfo"


class Code(IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    HEADER_MISMATCH = -32020
    UNSUPPORTED_VERSION = -32022


class Fault(Exception):
    """A JSON-RPC error, with the HTTP status that the protocol gives it."""

    def __init__(self, code: Code, text: str, status: int = 400, data: Any = None) -> None:
        super().__init__(text)
        self.status = status
        self._error = {"code": code, "message": text} | ({"data": data} if data else {})

    def encode(self, request_id: str | int | None) -> bytes:
        return jsonio.dumps({"jsonrpc": "2.0", "id": request_id, "error": self._error})


@dataclass(frozen=True, slots=True)
class Message:
    id: str | int | None
    """None for a notification."""
    method: str
    params: dict[str, Any]
    meta: dict[str, Any]
    is_modern: bool

    def check_envelope(self) -> None:
        """What a modern request carries in place of a handshake."""
        for key, shape in ((VERSION_META, str), (_CAPABILITIES_META, dict)):
            if not isinstance(self.meta.get(key), shape):
                raise Fault(Code.INVALID_PARAMS, f"params._meta: {key} is missing or has the wrong type")

    def check_version(self) -> None:
        if (requested := self.meta[VERSION_META]) != MODERN:
            versions = {"supported": [MODERN], "requested": requested}
            raise Fault(Code.UNSUPPORTED_VERSION, "Unsupported protocol version", data=versions)

    @property
    def progress_token(self) -> str | int | None:
        token = self.meta.get("progressToken")
        return token if type(token) in (str, int) else None

    def progress_notification(self, event: dict[str, Any]) -> bytes:
        """For the data of one of its call's `progress` events."""
        known = {name: event[name] for name in ("progress", "total", "message") if event[name] is not None}
        params = {"progressToken": self.progress_token, **known}
        return jsonio.dumps({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})

    def answer(self, result: dict[str, Any], **written: bytes) -> bytes:
        """`written` are further members of the result, which are JSON already and are copied as they are."""
        if self.is_modern:
            result = result | {"resultType": "complete", "_meta": result.get("_meta", {}) | {_SERVER_META: SERVER}}
        members = {name: jsonio.dumps(value) for name, value in result.items()} | written
        body = b",".join(b'"%s":%s' % (name.encode(), value) for name, value in members.items())
        return b'{"jsonrpc":"2.0","id":%s,"result":{%s}}' % (jsonio.dumps(self.id), body)


def parse(body: bytes) -> Any:
    try:
        return jsonio.loads(body)
    except ValueError as error:
        raise Fault(Code.PARSE_ERROR, f"body: is not readable as JSON in UTF-8: {error}") from None


def id_of(document: Any) -> str | int | None:
    found = document.get("id") if isinstance(document, dict) else None
    return found if type(found) in (str, int) else None


def read(document: Any, version_header: str | None) -> Message:
    if not (isinstance(document, dict) and document.get("jsonrpc") == "2.0" and type(document.get("method")) is str):
        raise Fault(Code.INVALID_REQUEST, 'body: must be one object, with `"jsonrpc": "2.0"` and a `method`')
    if "id" in document and id_of(document) is None:
        raise Fault(Code.INVALID_REQUEST, "id: must be a string or an integer")
    params = _object(document.get("params"), "params")
    meta = _object(params.get("_meta"), "params._meta")
    is_modern = version_header not in (None, *LEGACY) or meta.get(VERSION_META) not in (None, *LEGACY)
    return Message(id_of(document), document["method"], params, meta, is_modern)


def _object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise Fault(Code.INVALID_PARAMS, f"{place}: must be an object")
    return value or {}
