"""The rules of order, as the backend sees them."""

import json

import pytest

from tests.support.gateways import call

TOOLS = {
    "write": {},
    "create": {},
    "fill": {"after": ["create"]},
    "edit": {"resource": "file:{path}"},
    "view": {"resource": "file:{path}", "read_only": True},
    "alone": {"parallel_safe": False},
    "pay": {"input_schema": {"properties": {"cents": {"type": "integer"}}}, "key_from": ["cents"]},
}
SOURCE = call("source", "write", {"body": json.dumps({"a/b": [{"cents": 900}], "": None, "text": "x" * 1000})})


@pytest.fixture
async def gateway(start, backend):
    return await start(backends=backend.config(TOOLS), limits={"max_body_bytes": 10_000})


def refer(pointer=None):
    return {"$result": "source"} | ({} if pointer is None else {"pointer": pointer})


def kinds(results):
    return {name: result["error"]["kind"] for name, result in results.items() if "error" in result}


async def test_a_call_starts_when_its_own_inputs_are_ready(gateway):
    stream = await gateway.stream(call("slow", "write", "hold"), call("c", depends_on=["b"]), call("b"))
    assert (await stream.next())["id"] == "b"
    assert (await stream.next()).items() >= {"id": "c", "waited_for": "b"}.items()


async def test_after_holds_wherever_the_call_is_listed(gateway, backend):
    await gateway.batch(call("fill", "fill"), call("one", "create", {"after_ms": 30}), call("two", "create"))
    assert backend.hits[-1].tag == "fill"
    assert backend.hits[-1].began >= max(hit.ended for hit in backend.hits[:-1])


async def test_a_failure_reaches_the_calls_below_it_and_no_others(gateway, backend):
    calls = call("create", "create", 422), call("fill", "fill"), call("below", depends_on=["fill"]), call("beside")
    results = await gateway.results(*calls, call("alone", "alone"))
    assert kinds(results) == {"create": "tool_error", "fill": "dependency_failed", "below": "dependency_failed"}
    assert sorted(backend.tags) == ["alone", "beside", "create"]


async def test_calls_on_one_resource_take_turns_unless_both_only_read(gateway, backend):
    plan = [("r1", "view", "a"), ("r2", "view", "a"), ("w", "edit", "a"), ("r3", "view", "a"), ("other", "edit", "b")]
    stream = await gateway.stream(*(call(name, tool, "hold", arguments={"path": path}) for name, tool, path in plan))
    for started, release in [({"r1", "r2", "other"}, ["r1", "r2"]), ({"w"}, ["w"]), ({"r3"}, ["r3", "other"])]:
        for name in started:
            await backend.reached(name)
        assert set(backend.tags[-len(started) :]) == started
        for name in release:
            backend.release(name)
    assert not kinds(await stream.rest())


async def test_a_call_that_is_not_parallel_safe_overlaps_none_on_its_backend(gateway, backend):
    slow = {"after_ms": 20}
    await gateway.batch(call("before", "write", slow), call("alone", "alone", slow), call("behind", "write", slow))
    assert (backend.tags, backend.peak) == (["before", "alone", "behind"], 1)


async def test_with_a_concurrency_of_one_a_retry_keeps_its_place(gateway, backend):
    await gateway.batch(call("a", "write", [429, "ok"]), call("b"), max_concurrency=1)
    assert backend.tags == ["a", "a", "b"]


async def test_a_reference_is_replaced_by_the_typed_value(gateway, backend):
    arguments = {
        "cents": refer("/a~1b/0/cents"),
        "deep": [{"all": refer(), "null": refer("/")}],
        "data": {"$result": "x"},
    }
    results = await gateway.results(call("pay", "pay", arguments=arguments), SOURCE)
    assert backend.hits[-1].arguments == {
        "tag": "pay",
        "cents": 900,
        "deep": [{"all": results["source"]["result"], "null": None}],
        "data": {"$result": "x"},
    }
    plain = await gateway.one(call("pay", "pay", arguments=backend.hits[-1].arguments))
    assert (plain["replayed"], plain["key_digest"]) == (True, results["pay"]["key_digest"])


@pytest.mark.parametrize(
    ("tool", "arguments", "kind"),
    [
        ("write", {"x": refer("/missing")}, "dependency_failed"),
        ("write", {"x": refer("/a~1b/1")}, "dependency_failed"),
        ("write", {"x": refer("/text/0")}, "dependency_failed"),
        ("write", {"x": refer("text")}, "schema"),
        ("pay", {"cents": refer("/text")}, "schema"),
        ("edit", {"path": refer("/text")}, "schema"),
        ("write", {"copies": [refer("/text")] * 11}, "schema"),
    ],
)
async def test_a_reference_that_cannot_be_used_runs_nothing(gateway, backend, tool, arguments, kind):
    assert kinds(await gateway.results(SOURCE, call("user", tool, arguments=arguments))) == {"user": kind}
    assert backend.tags == ["source"]
