"""Prometheus metrics. No label takes a value that a caller chose."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from callgate.dispatch import Batch, Observer
from callgate.dispatch.run import Run
from callgate.model import Kind, Result
from callgate.registry import Registry, Tool
from callgate.store import Store

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that names where a server's workers keep their counts. It is read when the library is imported."""

_NO_TOOL = "(unknown)"
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_BACKEND_CHECK_S = 1


class Metrics(Observer, Collector):
    def __init__(self, registry: Registry, store: Store) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry, self._store = registry, store
        self._meters: dict[str, _ToolMeters] = {}
        own = self._exposed = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "callgate", registry=own)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["tool"], "callgate", registry=own, buckets=_SECONDS)

        self.calls = counter("calls", "Answered calls, by `ok` or the error's kind.", "tool", "outcome")
        self.attempts = counter("attempts", "Attempts sent to backends.", "tool")
        self.replays = counter("replays", "Calls answered with the outcome of another under the same key.", "tool")
        self.uncertain = counter("uncertain_writes", "Writes that failed and may have run.", "tool")
        self.duration = histogram("call_duration_seconds", "From a call's first attempt to its answer.")
        self.wait = histogram("wait_seconds", "From a call's turn in its batch to its first attempt.")
        self._batches = counter("batches", "Batches, turns and MCP calls taken.")
        self._open = Gauge("callgate_open_calls", "Calls not yet answered.", registry=own, multiprocess_mode="livesum")
        self._up = Gauge(
            "callgate_backend_up",
            "0 if a worker cannot reach it.",
            ["backend"],
            registry=own,
            multiprocess_mode="livemin",
        )
        store.pipeline.on_error = counter("store_errors", "Operations on Redis that failed.").inc
        if os.environ.get(SHARED_FOLDER):
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed)  # type: ignore[no-untyped-call]
        self._exposed.register(self)

    def batch_opened(self, batch: Batch) -> None:
        self._batches.inc()

    def calls_added(self, batch: Batch, runs: Sequence[Run]) -> None:
        self._open.inc(len(runs))

    def attempt_started(self, run: Run) -> None:
        meters = self._meters_of(run.plan.tool)
        meters.attempts.inc()
        if len(run.attempts_ms) == 1:
            meters.wait.observe((run.attempts_ms[0][0] - (run.ready_ms or 0)) / 1000)

    def call_answered(self, run: Run, result: Result) -> None:
        self._open.dec()
        self._count(run.plan.tool, result)

    def batch_sealed(self, batch_id: str, client: str, lost: Sequence[Result]) -> None:
        for result in lost:
            self._count(self._registry.tools.get(result.call.name), result)

    async def watch_backends(self) -> None:
        """Each worker keeps its own view current, since another may be the one that is scraped."""
        while True:
            self._note_backends()
            await asyncio.sleep(_BACKEND_CHECK_S)

    async def scrape(self) -> bytes:
        self._note_backends()
        breakers = [self._store.breaker(tool.name, tool.policy.breaker) for tool in self._registry.tools.values()]
        for breaker in breakers:
            breaker.refresh()
        for breaker in breakers:
            await breaker.catch_up()
        for tool in self._registry.tools.values():
            self._meters_of(tool)  # a series must be seen at 0 for its first rise to show
        return generate_latest(self._exposed)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """A breaker's state is Redis's, not a sum over workers."""
        states = GaugeMetricFamily("callgate_breaker_open", "1 while the tool's breaker is open.", labels=["tool"])
        for tool in self._registry.tools.values():
            states.add_metric([tool.name], self._store.breaker(tool.name, tool.policy.breaker).is_open)
        yield states

    def _count(self, tool: Tool | None, result: Result) -> None:
        meters, error = self._meters_of(tool), result.outcome.error
        (self.calls.labels(meters.name, error.kind.value) if error else meters.ok).inc()
        meters.duration.observe(result.duration_ms / 1000)
        if result.replayed:
            meters.replays.inc()
        elif error and error.may_have_run and tool and tool.is_write:
            meters.uncertain.inc(bool(result.attempts_ms) or error.kind is Kind.OUTCOME_UNKNOWN)

    def _meters_of(self, tool: Tool | None) -> "_ToolMeters":
        name = tool.name if tool else _NO_TOOL
        return self._meters.get(name) or self._meters.setdefault(name, _ToolMeters(self, name))

    def _note_backends(self) -> None:
        for name, backend in self._registry.backends.items():
            self._up.labels(name).set(not backend.problem)


class _ToolMeters:
    """One tool's series, looked up once. Its histograms are many series, so they appear only when it is used."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.name = name
        self.ok = metrics.calls.labels(name, "ok")
        self.attempts = metrics.attempts.labels(name)
        self.replays = metrics.replays.labels(name)
        self.uncertain = metrics.uncertain.labels(name)
        self._metrics = metrics

    @cached_property
    def duration(self) -> Histogram:
        return self._metrics.duration.labels(self.name)

    @cached_property
    def wait(self) -> Histogram:
        return self._metrics.wait.labels(self.name)
