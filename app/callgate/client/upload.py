"""What a provider's SDK gives, as the body of a turn. A stream is recorded, so that it can be sent again."""

import asyncio
import base64
import inspect
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

OnEvent = Callable[[Any], Any]

# The SDKs' stream helpers add events and members that hold everything so far. Those grow quadratically, and they
# make a cut call look whole.
_ADDED_EVENTS = {"text", "input_json", "citation", "thinking", "signature", "compaction"}
_ADDED_MEMBERS = {"snapshot", "parsed", "sdk_http_response", "automatic_function_calling_history", "ResponseMetadata"}
_ADDED_AT_STOPS = {"content_block_stop": {"content_block"}, "message_stop": {"message"}}
_END = object()


class Upload:
    """The body of a turn. It reads the provider's stream once, and can give the body again for each try."""

    def __init__(self, format: str, source: Any, on_event: OnEvent | None) -> None:
        self.fault: Exception | None = None
        """What the provider's stream, or `on_event`, raised."""
        self.is_complete = False
        self._format = format
        self._on_event = on_event or (lambda _: None)
        self._lines: list[bytes] = []
        self._source = source.get("stream", source) if isinstance(source, Mapping) else source  # as boto3 wraps it
        self.is_stream = not (isinstance(self._source, Mapping) or hasattr(self._source, "model_dump"))
        if not self.is_stream:
            self._record(source)
            self.is_complete = True
        elif isinstance(source, str | bytes) or not isinstance(self._source, Iterable | AsyncIterable):
            raise TypeError(f"a turn is a provider's response or its stream of events, not {type(source).__name__}")

    @property
    def content_type(self) -> str:
        return "application/x-ndjson" if self.is_stream else "application/json"

    @property
    def recorded(self) -> bytes:
        """The body so far."""
        return b"".join(self._lines)

    def blocking(self) -> Callable[[], bytes | Iterator[bytes]]:
        """A function that gives the body for each try."""
        events = iter(self._source)

        def lines() -> Iterator[bytes]:
            yield self.recorded
            while not self.is_complete:
                try:
                    if (event := next(events, _END)) is not _END:
                        self._on_event(event)
                    line = self._record(event)
                except Exception as fault:
                    line = self._abort(fault)
                yield line

        return lines if self.is_stream else lambda: self._lines[0]

    def concurrent(self) -> Callable[[], bytes | AsyncIterator[bytes]]:
        """As `blocking`, for asyncio."""
        source = self._source
        events = aiter(source) if isinstance(source, AsyncIterable) else _read_in_thread(iter(source))

        async def lines() -> AsyncIterator[bytes]:
            yield self.recorded
            while not self.is_complete:
                try:
                    event = await anext(events, _END)
                    if event is not _END and inspect.isawaitable(shown := self._on_event(event)):
                        await shown
                    line = self._record(event)
                except Exception as fault:
                    line = self._abort(fault)
                yield line

        return lines if self.is_stream else lambda: self._lines[0]

    def _record(self, event: Any) -> bytes:
        if event is _END:
            self.is_complete = True
            return b""
        kind = event.get("type") if isinstance(event, Mapping) else getattr(event, "type", None)
        if self.is_stream and _is_added(self._format, str(kind)):
            return b""
        added = _ADDED_MEMBERS.union(_ADDED_AT_STOPS.get(str(kind), ()))
        if isinstance(event, Mapping):
            members = {name: value for name, value in event.items() if name not in added}
        elif hasattr(event, "model_dump"):
            members = event.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=added, warnings=False)
        else:
            raise TypeError(f"an event of a stream is a dict or an SDK's object, not {type(event).__name__}")
        self._lines.append(json.dumps(members, separators=(",", ":"), default=_to_json).encode() + b"\n")
        return self._lines[-1]

    def _abort(self, fault: Exception) -> bytes:
        """End the body with an error event. One that merely ended would be a finished turn, whose writes run."""
        self.fault, self.is_complete = fault, True
        return self._record({"error": {"message": f"the stream raised {type(fault).__name__}"}})


def _is_added(format: str, kind: str) -> bool:
    return kind in _ADDED_EVENTS if format == "anthropic" else format == "openai-chat" and "." in kind


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    raise TypeError(f"a provider's event cannot hold {type(value).__name__}")


async def _read_in_thread(events: Iterator[Any]) -> AsyncIterator[Any]:
    while (event := await asyncio.to_thread(next, events, _END)) is not _END:
        yield event
