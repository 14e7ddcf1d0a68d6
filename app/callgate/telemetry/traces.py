"""A span for each batch and each call, sent over OTLP. A call's span follows the GenAI conventions for tools."""

import asyncio
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from callgate.dispatch import Batch, Observer
from callgate.dispatch.run import Run
from callgate.model import Error, Result

_FLUSH_S = 5
_MAX_ID_CHARS = 256
_W3C = TraceContextTextMapPropagator()


class Traces(Observer):
    """It has a provider of its own, and leaves the global one to a program that embeds the gateway."""

    def __init__(self) -> None:
        logging.getLogger("opentelemetry.util.re").addFilter(_without_header)
        ours = Resource.create({"service.name": "callgate", "service.version": version("callgate")})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("callgate", version("callgate"))
        self._spans: dict[Batch | Run, Span] = {}

    async def close(self) -> None:
        """The SDK would wait half a minute for a collector that is down, and nothing can stop its thread."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH_S)

    def batch_opened(self, batch: Batch) -> None:
        span = self._spans[batch] = self._tracer.start_span(
            "callgate.batch",
            _W3C.extract(batch.caller.trace, Context()),
            SpanKind.SERVER,
            _known({"callgate.batch.id": batch.id, "callgate.client": batch.caller.client.name or None}),
            start_time=time.time_ns() - round(batch.elapsed_ms() * 1e6),
        )
        batch.trace = _headers(span)

    def calls_added(self, batch: Batch, runs: Sequence[Run]) -> None:
        parent = set_span_in_context(self._spans[batch], Context())
        for run in runs:
            plan, tool = run.plan, run.plan.tool
            about = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": tool and tool.name,  # an unknown name is the caller's own text
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": plan.call.id[:_MAX_ID_CHARS],
                "callgate.call.index": plan.call.index,
                "callgate.backend": tool and tool.backend,
                "callgate.key_digest": plan.key_digest,
            }
            name = f"execute_tool {tool.name}" if tool else "execute_tool"
            span = self._spans[run] = self._tracer.start_span(name, parent, SpanKind.INTERNAL, _known(about))
            run.trace = _headers(span)

    def attempt_started(self, run: Run) -> None:
        self._spans.get(run, INVALID_SPAN).add_event("attempt", {"callgate.attempt": len(run.attempts_ms)})

    def retry_planned(self, run: Run, error: Error, pause_ms: int) -> None:
        self._spans.get(run, INVALID_SPAN).add_event("retry", _about_error(error) | {"callgate.pause_ms": pause_ms})

    def call_answered(self, run: Run, result: Result) -> None:
        span = self._spans.pop(run)
        span.set_attributes({"callgate.attempts": len(result.attempts_ms), "callgate.replayed": result.replayed})
        if error := result.outcome.error:
            span.set_attributes(_about_error(error))
            span.set_status(StatusCode.ERROR)
        span.end()

    def batch_ended(self, batch: Batch) -> None:
        span = self._spans.pop(batch)
        span.set_attributes({"callgate.batch.calls": len(batch.results), "callgate.batch.failed": batch.failed})
        span.end()


def _without_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a malformed OTEL_EXPORTER_OTLP_HEADERS, which is where a collector's key goes."""
    record.args = tuple("[redacted]" for _ in record.args or ())
    return True


def _headers(span: Span) -> Mapping[str, str]:
    headers: dict[str, str] = {}
    _W3C.inject(headers, set_span_in_context(span, Context()))
    return headers


def _about_error(error: Error) -> dict[str, Any]:
    """Without its message, which may quote an argument."""
    facts = {"callgate.may_have_run": error.may_have_run, "http.response.status_code": error.http_status}
    return _known({"error.type": error.kind.value, **facts})


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
