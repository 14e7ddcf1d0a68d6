import pytest

from tests.support.gateways import call


@pytest.fixture
async def gateway(start, backend, on_each_store):
    return await start(backends=backend.config(), **on_each_store)


@pytest.mark.parametrize("keyed", [False, True])
async def test_units_go_to_calls_in_list_order(gateway, backend, keyed):
    calls = [call(name, key=name if keyed and name != "c" else None) for name in "abcd"]
    batch = await gateway.batch(*calls, budget=2)
    errors = {it["id"]: (it["error"]["kind"], it["attempts"]) for it in batch["results"] if "error" in it}
    assert errors == dict.fromkeys("cd", ("budget_exceeded", 0))
    assert (sorted(backend.tags), batch["budget_left"]) == (["a", "b"], 0)


async def test_without_budget_a_call_ends_with_its_last_error(gateway):
    error = (await gateway.one(call("a", "read", 503), budget=2))["error"]
    assert (error["kind"], error["attempts"]) == ("transient", 2)


async def test_replays_and_bad_calls_are_free(gateway, backend):
    old = call("old", key="k")
    await gateway.one(old)
    results = await gateway.results(old, {"id": "bad", "name": "nothing"}, call("new"), budget=1)
    assert (results["old"]["replayed"], results["new"]["status"]) == (True, "ok")
    assert (await gateway.one(old, budget=0))["replayed"]
    assert backend.tags == ["old", "new"]


async def test_duplicates_in_one_batch_spend_one_unit(gateway, backend):
    twins = [call(name, key="k", arguments={"tag": "same"}) for name in "abc"]
    assert (await gateway.batch(*twins, call("d"), budget=2))["succeeded"] == 4
    assert sorted(backend.tags) == ["d", "same"]
