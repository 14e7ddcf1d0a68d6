"""Prometheus metrics. No label takes a value that a caller chose."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from callgate import tasks
from callgate.dispatch import Answer, BatchInfo, CallInfo, LostWrite, Observer
from callgate.dispatch.load import Load
from callgate.memory import MemoryBudget
from callgate.model import Error
from callgate.registry import Registry
from callgate.store import Store

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that names where a server's workers keep their counts. It is read when the library is imported."""

_NO_TOOL = "(unknown)"
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_UPDATE_S = 0.25


class Metrics(Observer, Collector):
    """Counts what the dispatcher tells it, and reads the rest from the worker's parts."""

    def __init__(self, registry: Registry, store: Store, load: Load, memory: MemoryBudget) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry, self._store, self._load = registry, store, load
        self._memory, self._cut_offs_seen = memory, 0
        self._meters: dict[str | None, _ToolMeters] = {}
        self._client_series: dict[tuple[str, str], Counter] = {}
        self._store_errors_seen, self._skipped_seen, self._crashes_seen = 0, 0, tasks.crashes.total()
        own = self._exposed = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "callgate", registry=own)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["tool"], "callgate", registry=own, buckets=_SECONDS)

        def gauge(name: str, text: str, over_workers: Literal["livesum", "livemin", "livemax"], *labels: str) -> Gauge:
            return Gauge(name, text, labels, "callgate", registry=own, multiprocess_mode=over_workers)

        self.calls = counter("calls", "Answered calls, by `ok` or the error's kind.", "tool", "outcome")
        self.attempts = counter("attempts", "Attempts sent to backends.", "tool")
        self.replays = counter("replays", "Calls answered with the outcome of another under the same key.", "tool")
        self.uncertain = counter("uncertain_writes", "Writes that failed or were lost, and may have run.", "tool")
        self.duration = histogram("call_duration_seconds", "From a call's first attempt to its answer.")
        self.wait = histogram("wait_seconds", "From a call's turn in its batch to its first attempt.")
        self._client_calls = counter("client_calls", "Answered calls of each client.", "client", "outcome")
        self._late = counter("late_answers", "Answers to writes that had timed out.", "tool", "outcome")
        self._lookups = counter("verifications", "Lookups of uncertain writes.", "tool", "verdict")
        self._resolutions = counter("resolutions", "Keys that an admin resolved or freed.", "tool", "outcome")
        self._batches = counter("batches", "Batches, turns and MCP calls taken.")
        self._store_errors = counter("store_errors", "Operations on Redis that failed.")
        self._skipped = counter("store_skipped", "Batches and reads' results that a nearly full Redis did not get.")
        self._store_used = gauge("store_memory_used_ratio", "The share of maxmemory that Redis uses.", "livemax")
        self._waiting = gauge("store_waiting_outcomes", "Changes to keys that wait for Redis, or for room.", "livesum")
        self._crashes = counter("crashes", "Unexpected exceptions in the gateway's own code.")
        self._open = gauge("open_calls", "Calls not yet answered, and attempts that outlived theirs.", "livesum")
        self._buffered = gauge("buffered_bytes", "Memory held for callers, as max_buffered_bytes counts.", "livesum")
        self._cut_offs = counter("cut_offs", "Stalled readers and uploads that were cut off to free memory.")
        self._up = gauge("backend_up", "0 if a worker cannot reach it.", "livemin", "backend")
        if os.environ.get(SHARED_FOLDER):
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed)  # type: ignore[no-untyped-call]
        self._exposed.register(self)

    def batch_opened(self, batch: BatchInfo) -> None:
        self._batches.inc()

    def calls_added(self, calls: Sequence[CallInfo]) -> None:
        self._open.set(self._load.open_calls)

    def attempt_started(self, call: CallInfo, number: int, at_ms: float, ready_ms: float, after: str | None) -> None:
        meters = self._meters_of(call.tool)
        meters.attempts.inc()
        if number == 1:
            meters.wait.observe((at_ms - ready_ms) / 1000)

    def call_answered(self, call: CallInfo, answer: Answer) -> None:
        meters, error = self._meters_of(call.tool), answer.error
        (self.calls.labels(meters.name, error.kind.value) if error else meters.ok).inc()
        self._series_of(call.batch.client, _outcome(error)).inc()
        meters.duration.observe(answer.duration_ms / 1000)
        if answer.is_replay:
            meters.replays.inc()
        elif error and error.may_have_run and call.is_write and answer.attempts:
            meters.uncertain.inc()

    def late_answer(self, call: CallInfo, error: Error | None) -> None:
        self._late.labels(call.tool, _outcome(error)).inc()

    def write_looked_up(self, call: CallInfo, verdict: str, error: Error | None) -> None:
        self._lookups.labels(call.tool, verdict).inc()

    def key_resolved(self, tool: str, outcome: Literal["happened", "not_happened", "freed"]) -> None:
        self._resolutions.labels(tool, outcome).inc()

    def batch_ended(self, batch: BatchInfo, calls: int, failed: int, duration_ms: float) -> None:
        self._open.set(self._load.open_calls)

    def batch_finalized(self, batch: BatchInfo, lost: Sequence[CallInfo], answer: Answer) -> None:
        for call in lost:
            self.call_answered(call, answer)

    def write_lost(self, write: LostWrite) -> None:
        self._meters_of(write.tool).uncertain.inc()

    async def update_forever(self) -> None:
        """Each worker keeps its own figures current, since another may be the one that is scraped."""
        while True:
            self._update()
            await asyncio.sleep(_UPDATE_S)

    async def scrape(self) -> bytes:
        breakers = [self._store.breaker(tool.name, tool.policy.breaker) for tool in self._registry.tools.values()]
        for breaker in breakers:
            breaker.refresh()
        for breaker in breakers:
            await breaker.wait_until_fresh()
        for name in self._registry.tools:
            self._meters_of(name)  # a series must be seen at 0 for its first rise to show
        self._update()
        return generate_latest(self._exposed)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """A breaker's state is Redis's, not a sum over workers."""
        states = GaugeMetricFamily("callgate_breaker_open", "1 while the tool's breaker is open.", labels=["tool"])
        for tool in self._registry.tools.values():
            states.add_metric([tool.name], self._store.breaker(tool.name, tool.policy.breaker).is_open)
        yield states

    def _update(self) -> None:
        self._open.set(self._load.open_calls)
        self._buffered.set(self._memory.used)
        self._cut_offs.inc(self._memory.cut_offs - self._cut_offs_seen)
        self._cut_offs_seen = self._memory.cut_offs
        for name, backend in self._registry.backends.items():
            self._up.labels(name).set(not backend.problem)
        self._store_used.set(self._store.used_share)
        self._waiting.set(len(self._store.context.outcomes))
        self._skipped.inc(self._store.skipped - self._skipped_seen)
        self._skipped_seen = self._store.skipped
        self._store_errors.inc(self._store.errors - self._store_errors_seen)
        self._crashes.inc(tasks.crashes.total() - self._crashes_seen)
        self._store_errors_seen, self._crashes_seen = self._store.errors, tasks.crashes.total()

    def _meters_of(self, tool: str | None) -> "_ToolMeters":
        return self._meters.get(tool) or self._meters.setdefault(tool, _ToolMeters(self, tool or _NO_TOOL))

    def _series_of(self, client: str, outcome: str) -> Counter:
        series = self._client_series.get((client, outcome))
        return series or self._client_series.setdefault((client, outcome), self._client_calls.labels(client, outcome))


def _outcome(error: Error | None) -> str:
    return error.kind.value if error else "ok"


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
