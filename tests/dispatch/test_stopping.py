"""A batch that is left, cancelled or runs out of time, while all else is well."""

import pytest

from tests.support.gateways import call
from tests.support.system import eventually


@pytest.fixture
async def gateways(start, backend, on_redis):
    return [await start(backends=backend.config(), **on_redis) for _ in range(2)]


def errors(results):
    return {name: (it["error"]["kind"], it["error"]["may_have_run"]) for name, it in results.items() if "error" in it}


async def test_a_batch_outlives_its_connection_and_is_resumed_elsewhere(gateways, backend):
    stream = await gateways[0].stream(call("a"), call("b", "write", "hold"), call("c", depends_on=["b"]))
    await stream.next()
    await stream.close()
    so_far = (await gateways[1].http.get(f"/v1/batches/{stream.batch_id}")).json()
    assert (so_far["state"], [result["id"] for result in so_far["results"]]) == ("running", ["a"])

    resumed = await gateways[1].follow(stream.batch_id, after=stream.events[-1].id)
    backend.release()
    assert list(await resumed.rest()) == ["b", "c"]
    after_done = {"Last-Event-ID": resumed.events[-1].id}
    assert (await gateways[1].http.get(f"/v1/batches/{stream.batch_id}/events", headers=after_done)).status_code == 204


async def test_a_large_batch_is_read_whole_in_pages(gateways):
    calls = [call(str(n), "read", {"body": "x" * 2000, "type": "text/plain"}) for n in range(600)]
    batch = await gateways[0].batch(*calls, max_concurrency=64)
    assert list((await (await gateways[1].follow(batch["batch_id"])).rest()).values()) == batch["results"]
    assert (await gateways[1].http.get(f"/v1/batches/{batch['batch_id']}")).json() == batch


async def test_a_follower_that_leaves_is_forgotten(gateways):
    stream = await gateways[0].stream(call("a", "read", "hold"))
    follower = await gateways[1].follow(stream.batch_id)
    await follower.next("accepted")
    assert gateways[1].requests
    await follower.close()
    await eventually(lambda: not gateways[1].requests)


@pytest.mark.parametrize("how", ["cancelled", "timeout"])
async def test_open_calls_are_answered_at_once_and_a_running_write_is_recorded(gateways, backend, how):
    write = call("write", "write", "hold", key="w")
    calls = write, call("read", "read", "hold"), call("queued"), call("after", depends_on=["write"])
    stream = await gateways[0].stream(*calls, max_concurrency=2, deadline_ms=1000 if how == "timeout" else None)
    await backend.reached(times=2)
    if how == "cancelled":
        assert (await gateways[1].http.post(f"/v1/batches/{stream.batch_id}/cancel")).status_code == 202
    found = errors(await stream.rest())
    assert found == {"write": (how, True), "read": (how, True), "queued": (how, False), "after": (how, False)}

    backend.release()
    assert (await gateways[1].one(write)).items() >= {"status": "ok", "replayed": True}.items()
    assert sorted(backend.tags) == ["read", "write"]
    assert (await gateways[1].http.post(f"/v1/batches/{stream.batch_id}/cancel")).status_code == 202


async def test_a_call_that_waited_on_a_cancelled_read_takes_over(gateways, backend):
    read = call("a", "read", ["hold", "ok"], key="k")
    owner = await gateways[0].stream(read)
    await backend.reached("a")
    waiting = await gateways[1].stream(read)
    await gateways[1].http.post(f"/v1/batches/{owner.batch_id}/cancel")
    assert (await waiting.next()).items() >= {"result": {"tag": "a", "n": 2}, "replayed": False}.items()


async def test_a_write_that_is_stopped_between_attempts_frees_its_key(gateways, backend):
    write = call("a", "write", [{"status": 429, "headers": {"Retry-After": "1"}}, "ok"], key="k")
    stream = await gateways[0].stream(write, progress=True)
    await stream.next("retry")
    await gateways[0].http.post(f"/v1/batches/{stream.batch_id}/cancel")
    assert errors(await stream.rest()) == {"a": ("cancelled", False)}
    assert (await gateways[1].one(write))["result"]["n"] == 2


async def test_a_batch_that_is_not_resumable_cannot_be_found(gateways, shared_redis):
    stream = await gateways[0].stream(call("a"), resumable=False)
    await stream.rest()
    assert not any(event.id for event in stream.events)
    assert not shared_redis.client.keys(f"*{stream.batch_id}*")
    for method, route in [("GET", ""), ("GET", "/events"), ("POST", "/cancel")]:
        assert (await gateways[0].http.request(method, f"/v1/batches/{stream.batch_id}{route}")).status_code == 404
