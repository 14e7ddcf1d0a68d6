"""Cuts a body into the texts of its events. A chunk may end anywhere, inside a character too."""

import codecs
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

from callgate.formats.nesting import Nesting
from callgate.formats.values import NotJson, WrongShape

_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
_FIELD_NAME = re.compile(rb"[\w-]*")
_BEFORE_JSON = codecs.BOM_UTF8 + b" \t\r\n"


class Framing(ABC):
    is_stream = True
    """False while the body may be one whole value."""

    @abstractmethod
    def feed(self, chunk: bytes) -> Iterator[bytes]: ...

    @abstractmethod
    def end(self) -> Iterator[bytes]: ...


def framing_for(content_type: str) -> Framing:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "text/event-stream":
        return ServerSentEvents()
    if media_type in {"application/x-ndjson", "application/ndjson", "application/jsonl"}:
        return JsonLines()
    return JsonBody()


class JsonLines(Framing):
    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for piece in chunk.splitlines(keepends=True):
            rest_of_crlf = self._after_cr and piece == b"\n"
            self._after_cr = piece.endswith(b"\r")
            if not rest_of_crlf:
                self._partial.append(piece)
                if piece.endswith((b"\r", b"\n")):
                    yield from self._read(self._take_line())

    def end(self) -> Iterator[bytes]:
        yield from self._read(self._take_line())
        yield from self._read(b"")

    def _take_line(self) -> bytes:
        pieces, self._partial = self._partial, []
        return b"".join(pieces).removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")

    def _read(self, line: bytes) -> Iterator[bytes]:
        if line.strip():
            yield line


class ServerSentEvents(JsonLines):
    """A server that fails in mid-stream may write its error bare, or in a field of its own. Neither may be skipped."""

    def __init__(self) -> None:
        super().__init__()
        self._name = b""
        self._data: list[bytes] = []

    def _read(self, line: bytes) -> Iterator[bytes]:
        field, _, value = line.lstrip().partition(b":")
        if field == b"data":
            self._data.append(value)
        elif field == b"event":
            self._name = value.strip()
        elif not line:
            name, data = self._name, b"\n".join(self._data).strip()
            self._name, self._data = b"", []
            if name == b"error":
                yield _as_error(data)
            elif data:
                yield data
        elif field == b"error":
            yield _as_error(value.strip())
        elif not _FIELD_NAME.fullmatch(field):
            self._data.append(line)


def _as_error(report: bytes) -> bytes:
    if not report.startswith(b"{"):
        report = json.dumps(report.decode(errors="replace")).encode()
    return b'{"type":"error","error":%b}' % report


class JsonBody(Framing):
    """One whole value, or an array of events, each of which is given as soon as it closes."""

    is_stream = False

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._nesting = Nesting()
        self._expected = b"["
        """What may come next between two events; nothing once the array has closed."""

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if not self.is_stream and not self._partial:
            chunk = chunk.lstrip(_BEFORE_JSON)
            self.is_stream = chunk.startswith(b"[")
        if self.is_stream:
            return self._elements(chunk)
        if chunk:
            self._partial.append(chunk)
        return iter(())

    def end(self) -> Iterator[bytes]:
        if not self.is_stream:
            yield b"".join(self._partial)
        elif self._expected:
            raise NotJson("the array of events is not closed")

    def _elements(self, chunk: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(chunk):
            if not self._partial:
                if not (found := _NOT_SPACE.search(chunk, at)):
                    return
                self._step(found[0])
                at = found.start()
                if found[0] != b"{":
                    at += 1
                    continue
            end = next(self._nesting.ends(chunk, at), None)
            self._partial.append(chunk[at:end])
            if end is None:
                return
            pieces, self._partial, at = self._partial, [], end
            yield b"".join(pieces)

    def _step(self, mark: bytes) -> None:
        if mark not in self._expected:
            if b"{" in self._expected and mark in b'["-0123456789tfn':
                raise WrongShape("an event must be a JSON object")
            expected = " or ".join(f"`{chr(byte)}`" for byte in self._expected) or "nothing more"
            raise NotJson(f"expected {expected} in the array of events")
        self._expected = {b"[": b"{]", b"{": b",]", b",": b"{", b"]": b""}[mark]
