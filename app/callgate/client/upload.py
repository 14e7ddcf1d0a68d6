"""What a provider's SDK gives, as the body of a turn. A stream is kept as it passes, so that it can be sent again."""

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
            self._keep(source)
            self.is_complete = True
        elif isinstance(source, str | bytes) or not isinstance(self._source, Iterable | AsyncIterable):
            raise TypeError(f"a turn is a provider's response or its stream of events, not {type(source).__name__}")

    def blocking(self) -> Callable[[], bytes | Iterator[bytes]]:
        """What gives the body for each try."""
        events = iter(self._source)

        def lines() -> Iterator[bytes]:
            yield b"".join(self._lines)
            while not self.is_complete:
                try:
                    if (event := next(events, _END)) is not _END:
                        self._on_event(event)
                    line = self._keep(event)
                except Exception as fault:
                    line = self._break_off(fault)
                yield line

        return lines if self.is_stream else lambda: self._lines[0]

    def concurrent(self) -> Callable[[], bytes | AsyncIterator[bytes]]:
        source = self._source
        events = aiter(source) if isinstance(source, AsyncIterable) else _off_the_loop(iter(source))

        async def lines() -> AsyncIterator[bytes]:
            yield b"".join(self._lines)
            while not self.is_complete:
                try:
                    event = await anext(events, _END)
                    if event is not _END and inspect.isawaitable(shown := self._on_event(event)):
                        await shown
                    line = self._keep(event)
                except Exception as fault:
                    line = self._break_off(fault)
                yield line

        return lines if self.is_stream else lambda: self._lines[0]

    def _keep(self, event: Any) -> bytes:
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
        self._lines.append(json.dumps(members, separators=(",", ":"), default=_plain).encode() + b"\n")
        return self._lines[-1]

    def _break_off(self, fault: Exception) -> bytes:
        """A body that merely ended would be a finished turn, and its writes would run."""
        self.fault, self.is_complete = fault, True
        return self._keep({"error": {"message": f"the stream raised {type(fault).__name__}"}})


def _is_added(format: str, kind: str) -> bool:
    return kind in _ADDED_EVENTS if format == "anthropic" else format == "openai-chat" and "." in kind


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    raise TypeError(f"a provider's event cannot hold {type(value).__name__}")


async def _off_the_loop(events: Iterator[Any]) -> AsyncIterator[Any]:
    while (event := await asyncio.to_thread(next, events, _END)) is not _END:
        yield event
