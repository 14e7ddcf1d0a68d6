"""Following a batch to its end: a dropped stream is resumed, and an unfinished batch is sent again under its key."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import httpx

from callgate.client.events import Event, EventReader
from callgate.client.exchange import Exchange, Gateway
from callgate.client.results import Json, Result

_UNFINISHED = {"outcome_unknown", "upload_lost"}
_NEVER_SENT = httpx.ConnectError, httpx.ConnectTimeout
_MAX_RESENDS = 3  # a call that kills its worker must not be sent round for ever


class Following(Exchange, ABC):
    def __init__(self, gateway: Gateway, path: str, context: Mapping[str, str], key: str | None, options: Json) -> None:
        super().__init__(gateway, "POST", path)
        self.idempotency_key = key = uuid.uuid4().hex if key is None else key
        self.batch_id = ""
        self.done: Json = {}
        self.is_cancelled = False
        self._headers: Json = {"Accept": "text/event-stream", "Idempotency-Key": key.encode()}
        if context:
            self._headers["Callgate-Context"] = json.dumps(dict(context))
        self._options = {name: value for name, value in options.items() if value is not None}
        self._sent_at: float | None = None
        self._results: dict[int, Result] = {}
        self._last_id = ""
        self._is_resuming = False
        self._resends = 0
        self._was_sent = self._is_resend = False
        self._doubted: set[str] = set()
        self._events: EventReader | None = None

    @abstractmethod
    def _post(self, options: Json) -> Json:
        """The request that starts the batch, or starts it again."""

    def request(self) -> Json:
        self._events = None
        if self._is_resuming:
            return self._request("GET", f"/v1/batches/{self.batch_id}/events", headers={"Last-Event-ID": self._last_id})
        self._results, self._last_id, self._is_resend = {}, "", self._was_sent
        return self._post(self._options_left())

    def begin(self, response: httpx.Response) -> None:
        super().begin(response)
        if response.status_code == 200 and "callgate-batch-id" in response.headers:
            self._events, self._is_resuming = EventReader(), self._can_resume()
            self.batch_id = response.headers["callgate-batch-id"]

    def feed(self, chunk: bytes) -> bool:
        if not self._events:
            return super().feed(chunk)
        for event in self._events.feed(chunk):
            self._take(event)
        if chunk.startswith(b":"):  # a quiet batch on a live connection
            self._setbacks = 0
        return True

    def end(self, error: httpx.TransportError | None = None) -> None:
        if self.is_over:
            return
        turned_away = isinstance(error, _NEVER_SENT) if error else self._response.status_code == 503
        self._was_sent |= not turned_away
        if self._events:
            self._try_again("its stream of events ended early")
        elif not error and self._is_resuming and self._response.status_code in (204, 404) and not self.is_cancelled:
            self._is_resuming = False
            self._try_again("it no longer has the batch")
        elif not error and self._response.is_success:
            raise self._unreachable("its answer is no stream of events")
        else:
            super().end(error)

    def _can_resume(self) -> bool:
        return bool(self._options.get("resumable", True))

    def _take(self, event: Event) -> None:
        self._gateway.listener(event)
        if event.id and event.id != "0":
            self._setbacks = 0
        self._last_id = event.id or self._last_id
        if event.name == "result":
            self._results.setdefault(event.data["index"], result := self._with_doubt(Result.of(event.data)))
            self._answered(result)
        elif event.name == "done":
            is_unfinished = event.data.get("error", {}).get("kind") in _UNFINISHED
            if is_unfinished and not self.is_cancelled and self._resends < _MAX_RESENDS:
                self._resends, self._is_resuming = self._resends + 1, False
            else:
                self.done, self.is_over = event.data, True
                self._ended()

    def _with_doubt(self, result: Result) -> Result:
        """A resent call that ended before it could read its key cannot speak for the try before."""
        kinds = {"timeout", "transient", *(["cancelled"] if self.is_cancelled else [])}
        if not (self._is_resend and (error := result.error) and error.kind in kinds and not result.attempts):
            return result
        self._doubted.add(result.id)
        return replace(result, error=replace(error, may_have_run=True))

    def _answered(self, result: Result) -> None: ...

    def _ended(self) -> None: ...

    def _options_left(self) -> Json:
        """A resend is a new batch, but the caller's deadline still counts from the first."""
        now, first = time.monotonic(), self._sent_at
        self._sent_at = first or now
        if first is None or "deadline_ms" not in self._options:
            return self._options
        return self._options | {"deadline_ms": max(1, self._options["deadline_ms"] - int((now - first) * 1000))}
