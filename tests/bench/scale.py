"""Whether cost grows faster than the work: with open calls, batch size, tools, result size and time."""

import json
import secrets
import sys
import time

import httpx

from tests.bench.report import heading, judge, show
from tests.bench.rig import HERE, Rig
from tests.support.system import free_port

ROUNDS = 21


def main():
    heading("Growth")
    verdicts = []
    for measure in (open_calls, batch_size, tool_count, result_size, long_use):
        with Rig() as rig:
            verdicts += measure(rig)
    return all(verdicts)


def open_calls(rig):
    port = free_port()
    gateway = rig.gateway(backend=rig.start(port, sys.executable, HERE / "slow_backend.py", port))
    gateway.load(1, 2)
    idle_kb = gateway.memory_kb()

    def cpu_us(connections):
        """Counted by the gateway, up to its rest, as many calls are still open when the load ends."""
        before = gateway.cpu_s(), answered(gateway)
        gateway.load(connections, 5)
        while count(gateway, "callgate_open_calls"):
            time.sleep(0.2)
        return (gateway.cpu_s() - before[0]) / (answered(gateway) - before[1]) * 1e6

    ratios = [cpu_us(250) / cpu_us(25) for _ in range(3)]
    return (
        judge("CPU per call with 2,000 slow calls open, against 200", ratios, at_most=1.2),
        judge(
            "Memory per open call, at the peak", [(gateway.memory_kb("VmHWM") - idle_kb) / 2000], at_most=40, unit="kB"
        ),
    )


def batch_size(rig):
    gateway = rig.gateway()
    with httpx.Client(base_url=gateway.url, trust_env=False) as http:
        ratios = [
            seconds(http, "charge", 1000) / sum(seconds(http, "charge", 100) for _ in range(10)) for _ in range(ROUNDS)
        ]
    return [judge("Time per call in a batch of 1,000, against one of 100", ratios, at_most=1.2)]


def tool_count(rig):
    few, many = (rig.gateway({f"tool_{n}": {} for n in range(1, count)} | {"charge": {}}) for count in (10, 1000))
    ratios = [few.load(16).rate / many.load(16).rate for _ in range(ROUNDS)]
    return [judge("Time per call with 1,000 tools, against 10", ratios, at_most=1.2)]


def result_size(rig):
    row = {"id": "ch_1", "note": "x" * 60, "cents": 900}
    for name, size in (("small", 400_000), ("large", 4_000_000)):
        (rig.folder / name).write_text(json.dumps([row] * (size // len(f"{json.dumps(row)}, "))))
    gateway = rig.gateway({name: {"method": "GET", "path": f"/files/{name}"} for name in ("small", "large")})
    with httpx.Client(base_url=gateway.url, trust_env=False) as http:
        ratios = [seconds(http, "large", 1) / sum(seconds(http, "small", 1) for _ in range(10)) for _ in range(ROUNDS)]
    return [judge("Time per byte of a 4 MB result, against one of 400 kB", ratios, at_most=1.2)]


def long_use(rig):
    gateway, calls, memory_kb = rig.gateway(), 0, []
    goal = 10_000
    for _ in range(2):
        while calls < goal:
            calls += gateway.load(16).calls
        memory_kb.append(gateway.memory_kb())
        show(f"Memory after {calls:,} calls", f"{memory_kb[-1] / 1000:.1f} MB")
        goal = calls * 10
    return [judge("Memory after ten times as many calls", [memory_kb[1] / memory_kb[0]], at_most=1.1)]


def seconds(http, tool, size):
    calls = [{"id": str(n), "name": tool, "arguments": {"order_id": "a", "cents": 900}} for n in range(size)]
    request = http.build_request(
        "POST", "/v1/batches", json={"calls": calls}, headers={"Idempotency-Key": secrets.token_hex(8)}
    )
    began = time.perf_counter()
    answer = http.send(request)
    took = time.perf_counter() - began
    assert answer.content.count(b'"status":"ok"') == size
    return took


def answered(gateway):
    return count(gateway, 'callgate_calls_total{outcome="ok",tool="charge"}')


def count(gateway, series):
    return float(httpx.get(f"{gateway.url}/metrics", trust_env=False).text.split(f"\n{series} ")[1].split()[0])
