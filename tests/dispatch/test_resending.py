"""A request that is sent again: `skip`, and the look that a write takes at its key before it says "not run"."""

import pytest

from tests.faults.checks import RESENDABLE, fate, fates
from tests.support.gateways import call
from tests.support.system import free_port

TOOLS = {"check": {"read_only": True}, "find": {"read_only": True}, "pay": {"after": ["check"]}, "write": {}}
NEEDS_FAILED = "dependency_failed"


@pytest.fixture
async def gateway(start, backend, on_each_store):
    tools = TOOLS | {"refund": {"after": ["check"], "key_from": ["order"]}}
    return await start(backends=backend.config(tools), **on_each_store)


def failing_check(attempt):
    """Its key is new each time, as if its outcome had been lost. It succeeds only the first time."""
    return call("check", "check", ["ok", 422], key=f"try-{attempt}")


async def test_a_write_that_has_run_is_replayed_though_what_it_needs_now_fails(gateway, backend):
    later = call("later", depends_on=["pay"])
    await gateway.batch(failing_check(1), call("pay", "pay"), headers=RESENDABLE)
    again = await gateway.results(failing_check(2), call("pay", "pay"), later, headers=RESENDABLE)
    assert fates(again) == {"check": ("tool_error", False), "pay": "replayed", "later": "ran"}
    assert backend.count("pay") == 1


async def test_a_write_that_is_running_elsewhere_may_have_run(gateway, backend):
    await gateway.stream(failing_check(1), pay := call("pay", "pay", "hold"), headers=RESENDABLE)
    await backend.reached("pay")
    assert fate((await gateway.results(failing_check(2), pay, headers=RESENDABLE))["pay"]) == (NEEDS_FAILED, True)


async def test_a_write_whose_key_is_free_has_not_run(gateway):
    results = await gateway.results(call("check", "check", 422), call("pay", "pay"), headers=RESENDABLE)
    assert fate(results["pay"]) == (NEEDS_FAILED, False)


async def test_a_write_is_replayed_though_the_result_that_it_refers_to_is_gone(gateway):
    pay = call("pay", "write", arguments={"from": {"$result": "check"}})
    await gateway.batch(failing_check(1), pay, headers=RESENDABLE)
    assert fate((await gateway.results(failing_check(2), pay, headers=RESENDABLE))["pay"]) == "replayed"


async def test_a_write_whose_reference_now_gives_unfit_arguments_says_that_it_may_have_run(start, backend):
    schema = {"type": "object", "properties": {"number": {"type": "integer", "maximum": 1}}}
    gateway = await start(backends=backend.config({"find": {"read_only": True}, "pay": {"input_schema": schema}}))
    arguments = {"number": {"$result": "find", "pointer": "/n"}}  # 1 the first time, and then 2
    find, pay = call("find", "find"), call("pay", "pay", key="k", arguments=arguments)
    assert fate((await gateway.results(find, pay))["pay"]) == "ran"
    again = await gateway.results(find, pay, call("new", "pay", key="other", arguments=arguments))
    assert (fate(again["pay"]), fate(again["new"])) == (("schema", True), ("schema", False))


@pytest.mark.parametrize("repeatable", ["idempotent", "backend_dedupes"])
@pytest.mark.parametrize(("first", "resent"), [("ok", "replayed"), ("hold", (NEEDS_FAILED, True))])
async def test_a_repeatable_call_with_an_effect_looks_at_its_key_too(start, backend, repeatable, first, resent):
    gateway = await start(backends=backend.config(TOOLS | {"pay": {"after": ["check"], repeatable: True}}))
    stream = await gateway.stream(failing_check(1), pay := call("pay", "pay", first), headers=RESENDABLE)
    await (backend.reached("pay") if first == "hold" else stream.rest())
    assert fate((await gateway.results(failing_check(2), pay, headers=RESENDABLE))["pay"]) == resent


async def test_a_write_waits_for_the_result_that_its_key_is_made_of(gateway, backend):
    refund = call("refund", "refund", arguments={"order": {"$result": "find", "pointer": "/tag"}})
    find = call("find", "find", ["ok", "hold"])
    await gateway.batch(failing_check(1), find, refund)
    again = await gateway.stream(failing_check(2), find, refund)
    assert (await again.next())["id"] == "check"
    backend.release()
    assert fate((await again.rest())["refund"]) == "replayed"


async def test_a_write_that_cannot_look_does_not_say_that_it_has_not_run(start, backend):
    gateway = await start(backends=backend.config(TOOLS), redis_url=f"redis://127.0.0.1:{free_port()}", drain_s=0)
    results = await gateway.results(call("check", "check", 422), call("pay", "pay", key="k"), call("plain", "pay"))
    assert (fate(results["pay"]), fate(results["plain"])) == ((NEEDS_FAILED, True), (NEEDS_FAILED, False))


async def test_a_skipped_call_is_cancelled_and_fails_what_needs_it(gateway, backend):
    calls = call("check", "check", skip=True), call("pay", "pay"), call("other", skip=False)
    unfit = {"id": "unfit", "name": "write", "arguments": "{", "skip": True}, {"id": "no", "name": "no", "skip": True}
    assert fates(await gateway.results(*calls, *unfit, headers=RESENDABLE)) == {
        **dict.fromkeys(["check", "unfit", "no"], ("cancelled", False)),
        "pay": (NEEDS_FAILED, False),
        "other": "ran",
    }
    assert backend.tags == ["other"]


@pytest.mark.parametrize(
    ("first", "skipped"),
    [("ok", "replayed"), (500, ("internal", True)), (422, ("cancelled", False)), ("hold", ("cancelled", True))],
)
async def test_a_skipped_write_says_what_its_key_holds(gateway, backend, first, skipped):
    stream = await gateway.stream(write := call("a", "write", first, key="k"))
    await (backend.reached() if first == "hold" else stream.rest())
    assert (fate(await gateway.one(write | {"skip": True})), backend.count()) == (skipped, 1)


async def test_a_conflict_on_the_arguments_key_asks_for_nothing_that_a_model_cannot_do(gateway):
    results = [await gateway.one(call(tag, "refund", arguments={"order": 7})) for tag in "ab"]
    assert "same order" in (message := results[1]["error"]["message"])
    assert "key" not in message
