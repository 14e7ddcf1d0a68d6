"""The breaker on one worker. What holds over several is in e2e."""

import pytest

from tests.support.gateways import call
from tests.support.system import eventually


@pytest.fixture
def start_shop(start, backend, on_each_store):
    async def start_shop(max_attempts=1, **breaker):
        shop = backend.config(max_attempts=max_attempts, breaker={"failures": 2, "cooldown_ms": 60_000} | breaker)
        return await start(backends=shop, **on_each_store)

    return start_shop


async def fail_twice(gateway):
    await gateway.batch(call("x", "read", 500), call("y", "read", 500), max_concurrency=1)


async def first_let_through(gateway, script):
    async def attempted():
        return result if (result := await gateway.one(call("probe", "read", script)))["attempts"] else None

    return await eventually(attempted)


async def test_while_it_is_open_only_replays_and_other_tools_are_served(start_shop, backend):
    gateway = await start_shop()
    await gateway.one(call("old", "read", key="old"))
    await fail_twice(gateway)
    results = await gateway.results(call("old", "read", key="old"), call("new", "read", key="new"), call("w", "write"))
    assert (results["old"]["replayed"], results["w"]["status"], backend.count("new")) == (True, "ok", 0)
    assert results["new"]["error"].items() >= {"kind": "circuit_open", "may_have_run": False, "attempts": 0}.items()
    assert 0 < results["new"]["error"]["retry_after_ms"] <= 60_000
    assert await gateway.metric("callgate_breaker_open", tool="read") == 1


async def test_failures_must_be_a_large_enough_share(start_shop):
    gateway = await start_shop()
    await gateway.batch(*(call(name, "read") for name in "abc"))
    await fail_twice(gateway)
    assert (await gateway.one(call("d", "read")))["status"] == "ok"


async def test_a_probe_reopens_or_closes_it(start_shop):
    gateway = await start_shop(cooldown_ms=50)
    await fail_twice(gateway)
    await first_let_through(gateway, 500)
    assert await gateway.metric("callgate_breaker_open") == 1
    await first_let_through(gateway, "ok")
    assert (await gateway.batch(*(call(name, "read") for name in "abc")))["succeeded"] == 3
    assert await gateway.metric("callgate_breaker_open") == 0


async def test_a_probe_that_says_nothing_frees_the_place(start_shop):
    gateway = await start_shop(cooldown_ms=50)
    await fail_twice(gateway)
    await first_let_through(gateway, 429)
    assert await gateway.metric("callgate_breaker_open") == 1
    assert (await gateway.one(call("next", "read")))["status"] == "ok"


async def test_attempts_from_before_a_change_of_state_do_not_count(start_shop, backend):
    gateway = await start_shop(cooldown_ms=50)
    old = await gateway.stream(*(call(name, "read", {"status": 500, "hold": True}) for name in "abc"))
    await backend.reached(times=3)
    await fail_twice(gateway)
    await first_let_through(gateway, "ok")
    backend.release()
    await old.rest()
    assert await gateway.metric("callgate_breaker_open") == 0


async def test_a_call_that_meets_it_between_attempts_ends_with_its_last_error(start_shop):
    error = (await (await start_shop(max_attempts=3)).one(call("a", "read", 503)))["error"]
    assert (error["kind"], error["attempts"]) == ("transient", 2)


async def test_it_can_be_switched_off(start, backend):
    gateway = await start(backends=backend.config(breaker=False))
    await gateway.batch(*(call(str(n), "write", 500) for n in range(10)), max_concurrency=1)
    assert backend.count() == 10
