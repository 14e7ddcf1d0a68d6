"""A client that goes away, and a worker that is told to."""

import signal

import pytest

from tests.faults.checks import RESENDABLE, UNKNOWN, fates, stored
from tests.support.gateways import call
from tests.support.system import eventually

UNSTOPPABLE = """
import asyncio, contextlib, threading

async def deaf():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

async def threaded():
    await asyncio.to_thread(threading.Event().wait)
"""


async def is_draining(gateway):
    return (await gateway.http.get("/readyz")).status_code == 503


async def test_a_batch_outlives_its_client_and_is_resumed_on_another_worker(proxied, direct, backend):
    stream = await proxied.stream(call("quick"), call("slow", "write", "hold"), call("last", depends_on=["slow"]))
    assert (await stream.next())["id"] == "quick"
    await stream.close()

    resumed = await direct.follow(stream.batch_id, after=stream.events[-1].id)
    backend.release()
    assert fates(await resumed.rest()) == {"slow": "ran", "last": "ran"}
    assert [event.id for event in resumed.events] == ["2", "3", "4"]
    after_done = await direct.http.get(f"/v1/batches/{stream.batch_id}/events", headers={"Last-Event-ID": "4"})
    assert after_done.status_code == 204


async def test_sigterm_refuses_new_batches_and_finishes_running_ones_with_or_without_a_listener(start_pair, backend):
    victim, survivor = await start_pair()
    heard = await victim.stream(call("heard", "write", "hold", key="a"))
    unheard = await victim.stream(call("unheard", "write", "hold", key="b"), call("next", depends_on=["unheard"]))
    await unheard.close()
    await backend.reached(times=2)

    victim.signal(signal.SIGTERM)
    await eventually(lambda: is_draining(victim))
    refusal = await victim.http.post("/v1/batches", json={"calls": [call("new")]})
    assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
    backend.release("heard")
    assert fates(await heard.rest()) == {"heard": "ran"}
    assert (await victim.http.get("/healthz")).status_code == 200

    backend.release("unheard")
    assert await victim.exit_status() == 0
    assert (await stored(survivor, unheard.batch_id)).items() >= {"succeeded": 2, "failed": 0}.items()
    assert sorted(backend.tags) == ["heard", "next", "unheard"]


@pytest.mark.parametrize("workers", [1, 2])
async def test_what_remains_after_the_drain_is_answered_and_a_resend_finishes_it(
    start_process, direct, on_redis, backend, workers
):
    victim = await start_process("--workers", workers, backends=backend.config(), drain_s=0.1, **on_redis)
    calls = call("write", "write", "hold"), call("read", "read", ["hold", "ok"]), call("waits", depends_on=["read"])
    stream = await victim.stream(*calls, headers=RESENDABLE)
    await backend.reached(times=2)

    victim.signal(signal.SIGTERM)
    results = await stream.rest()
    assert fates(results) == {"write": UNKNOWN, "read": ("cancelled", True), "waits": ("cancelled", False)}
    assert stream.done["error"]["kind"] == "outcome_unknown"
    assert await victim.exit_status() == 0

    assert (await stored(direct, stream.batch_id))["results"] == list(results.values())
    assert fates(await direct.results(*calls, headers=RESENDABLE)) == {"write": UNKNOWN, "read": "ran", "waits": "ran"}
    assert backend.count("write") == 1


async def test_a_worker_that_stops_during_an_outage_waits_to_record_its_outcomes(
    start_process, start_on, redis, backend
):
    victim = await start_process(backends=backend.config(), redis_url=redis.url)
    write = call("a", "write", "hold", key="k")
    stream = await victim.stream(write)
    await backend.reached()
    redis.kill()
    backend.release()
    assert fates(await stream.rest()) == {"a": "ran"}

    victim.signal(signal.SIGTERM)
    await eventually(lambda: victim.logs("store.waiting") or victim.process.poll() is not None)
    redis.start()
    assert await victim.exit_status() == 0
    survivor = await start_on(redis)
    assert fates(await survivor.results(write)) == {"a": "replayed"}
    assert (await stored(survivor, stream.batch_id))["succeeded"] == 1


async def test_a_tool_that_cannot_be_stopped_does_not_hold_up_the_exit(start_process, tmp_path):
    (tmp_path / "tools.py").write_text(UNSTOPPABLE)
    backends = {"own": {"type": "python", "module": "tools", "tools": {"deaf": {}, "threaded": {}}}}
    victim = await start_process(backends=backends, drain_s=0)
    stream = await victim.stream({"id": "a", "name": "deaf"}, {"id": "b", "name": "threaded"}, progress=True)
    for _ in range(2):
        await stream.next("attempt")

    victim.signal(signal.SIGTERM)
    assert fates(await stream.rest()) == {"a": UNKNOWN, "b": UNKNOWN}
    assert await victim.exit_status() == 0
