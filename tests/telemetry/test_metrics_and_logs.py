import io
import json
import sys

import pytest
from prometheus_client import CollectorRegistry, Histogram

from callgate.telemetry.histograms import DurationHistogram
from tests.support.gateways import call
from tests.support.system import eventually

TRACE_ID = "a" * 32
CALLS = [
    call("PRIVATE-id", key="PRIVATE-key", arguments={"card": "PRIVATE-argument"}),
    call("again", key="PRIVATE-key", arguments={"card": "PRIVATE-argument", "tag": "PRIVATE-id"}),
    call("retried", "read", [503, {"body": '"PRIVATE-result"'}]),
    call("refused", "read", {"status": 422, "body": "PRIVATE-words"}),
    call("uncertain", "write", 500),
    call("unknown", "PRIVATE-name"),
]
CARELESS = """
import asyncio

async def careless(card: str):
    async def fail():
        raise ValueError(card)

    asyncio.create_task(fail())
    asyncio.get_running_loop().call_soon(int, card)
"""


@pytest.fixture
def run_calls(start, backend):
    async def run_calls(**settings):
        shop = backend.config({"read": {"read_only": True}, "write": {"breaker": {"failures": 1}}})
        gateway = await start(backends=shop, clients={"agent": {"api_key": "PRIVATE-api-key"}}, **settings)
        headers = {"Authorization": "Bearer PRIVATE-api-key", "traceparent": f"00-{TRACE_ID}-{'b' * 16}-01"}
        return gateway, await gateway.batch(*CALLS, headers=headers, max_concurrency=1)

    return run_calls


async def test_metrics(run_calls):
    gateway, _ = await run_calls()
    expected = [
        ("calls_total", {}, 6),
        ("calls_total", {"tool": "write", "outcome": "ok"}, 2),
        ("calls_total", {"tool": "read", "outcome": "tool_error"}, 1),
        ("calls_total", {"outcome": "not_found"}, 1),
        ("call_duration_seconds_count", {"tool": "read"}, 2),
        ("attempts_total", {"tool": "read"}, 3),
        ("replays_total", {"tool": "write"}, 1),
        ("wait_seconds_count", {"tool": "write"}, 2),
        ("uncertain_writes_total", {}, 1),
        ("breaker_open", {"tool": "write"}, 1),
        ("backend_up", {"backend": "shop"}, 1),
        ("open_calls", {}, 0),
        ("batches_total", {}, 1),
    ]
    assert [
        (name, labels, await gateway.metric(f"callgate_{name}", **labels)) for name, labels, _ in expected
    ] == expected
    text = (await gateway.http.get("/metrics")).text
    assert "callgate_store_errors_total 0" in text
    assert "PRIVATE" not in text


async def test_logs(run_calls, capsys):
    _, batch = await run_calls(log_level="debug")
    text = capsys.readouterr().err
    assert "PRIVATE" not in text
    lines = [json.loads(line) for line in text.splitlines()]
    counts = {"attempt": 5, "retry": 1, "failed": 3, "breaker": 1, "batch": 1}
    assert sorted(line["event"] for line in lines) == sorted(
        f"dispatch.{it}" for it in counts for _ in range(counts[it])
    )
    assert {(it["client"], it["batch_id"], it["trace_id"]) for it in lines} == {("agent", batch["batch_id"], TRACE_ID)}
    assert (lines[0]["tool"], lines[0]["key_digest"]) == ("write", batch["results"][0]["key_digest"])


async def test_attempts_are_logged_only_at_debug_level(run_calls, capsys):
    await run_calls(log_format="text")
    text = capsys.readouterr().err
    assert "dispatch.retry" in text
    assert "dispatch.attempt" not in text


async def test_a_log_that_cannot_be_written_costs_no_answer(run_calls, monkeypatch):
    class FullDisk(io.StringIO):
        def write(self, _):
            raise OSError("No space left on device")

    monkeypatch.setattr(sys, "stderr", FullDisk())
    _, batch = await run_calls(log_level="debug")
    assert (batch["succeeded"], batch["failed"]) == (3, 3)


async def test_what_a_tool_leaves_to_the_event_loop_is_logged_without_its_values(start_process, tmp_path):
    (tmp_path / "tools.py").write_text(CARELESS)
    gateway = await start_process(backends={"own": {"type": "python", "module": "tools", "tools": {"careless": {}}}})
    await gateway.one({"id": "a", "name": "careless", "arguments": {"card": "PRIVATE"}})
    await eventually(lambda: [line.get("error") for line in gateway.logs()].count("ValueError") == 2)
    assert "PRIVATE" not in gateway.log_path.read_text()


def test_a_histogram_that_takes_values_in_bulk_reads_as_the_librarys_own():
    registry, durations_ms = CollectorRegistry(), [0, 5, 5.1, 700, 700, 10**6]
    ours = DurationHistogram("ours", "", registry)
    bounds = 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300
    theirs = Histogram("ours", "", ["tool"], buckets=bounds, registry=None)
    for _ in range(2):
        ours.add("pay", durations_ms)
        for ms in durations_ms:
            theirs.labels("pay").observe(ms / 1000)
    (counter,), (expected,) = registry.collect(), theirs.collect()
    counter.samples = [it for it in counter.samples if not it.name.endswith("_created")]
    assert [it[:3] for it in ours.from_counter(counter).samples] == [
        (it.name, it.labels, pytest.approx(it.value)) for it in expected.samples if not it.name.endswith("_created")
    ]
