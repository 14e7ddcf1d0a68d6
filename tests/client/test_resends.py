"""What the client makes of several tries, against a scripted gateway that can also answer as release 0.1.0 does."""

import asyncio

import httpx
import pytest

import callgate
from callgate.formats import FORMATS
from tests.client.scripted import LOST, ScriptedGateway, done, failed, ok, unknown
from tests.formats.providers import stream

NO_SKIP = httpx.Response(422, json={"detail": "calls[0].skip: is not a known field"})
CALLS = [{"name": "check"}, {"name": "pay"}]
TURN_DONE = {"messages": [{"role": "assistant", "content": []}], "stop_reason": None}
TURN_DONE |= {"pending": [], "unhandled": [], "uncertain": []}


@pytest.fixture
def scripted(connect):
    def scripted(*answers):
        gateway = ScriptedGateway(*answers)
        return gateway, connect(http_settings={"transport": httpx.MockTransport(gateway)})

    return scripted


def fates(results):
    return [(it.error.kind, it.error.may_have_run) if it.error else "ok" for it in results]


async def test_a_resend_skips_the_calls_whose_failure_was_reported(scripted):
    gateway, gate = scripted(
        [failed(0, "tool_error"), unknown(1), done(**LOST)], [failed(0, "cancelled"), ok(1), done()]
    )
    assert fates(await (await gate.batch(CALLS)).wait()) == [("tool_error", False), "ok"]
    assert gateway.calls(1) == [{"id": "0", "name": "check", "skip": True}, {"id": "1", "name": "pay"}]


async def test_a_worker_that_refuses_skip_gets_unreadable_arguments_instead(scripted):
    gateway, gate = scripted(
        [failed(0, "tool_error"), failed(1, "cancelled"), done(**LOST)],
        NO_SKIP,
        [failed(0, "schema"), failed(1, "dependency_failed"), done()],
    )
    assert fates(await (await gate.batch(CALLS)).wait()) == [("tool_error", False), ("dependency_failed", False)]
    withdrawn, other = gateway.calls(2)
    assert ("skip" in withdrawn, withdrawn["arguments"][:9], other) == (False, "withdrawn", {"id": "1", "name": "pay"})


async def test_the_callers_own_skip_is_refused_as_any_unknown_field(scripted):
    _, gate = scripted(NO_SKIP)
    with pytest.raises(callgate.RequestRefused, match="skip: is not a known field"):
        await gate.batch([{"name": "pay", "skip": True}])


@pytest.mark.parametrize(
    ("first_try", "kind", "may_have_run"),
    [
        ([unknown(0), done(**LOST)], "dependency_failed", True),
        ([unknown(0), done(**LOST)], "not_found", True),
        ([failed(0, "cancelled", True), done(**LOST)], "circuit_open", True),
        ([failed(0, "cancelled"), done(**LOST)], "timeout", False),
        ([], "rate_limited", True),
        ([], "budget_exceeded", True),
        ([], "schema", False),
        (httpx.Response(504), "dependency_failed", True),
        (httpx.Response(503), "dependency_failed", False),
    ],
)
async def test_a_call_is_not_run_only_if_no_try_can_have_run_it(scripted, first_try, kind, may_have_run):
    _, gate = scripted(first_try, [failed(0, kind), done()])
    assert fates([await gate.call("pay")]) == [(kind, may_have_run)]


async def test_a_doubt_outlasts_a_try_in_between(scripted):
    _, gate = scripted(
        [unknown(0), done(**LOST)], [failed(0, "cancelled"), done(**LOST)], [failed(0, "transient"), done()]
    )
    assert fates([await gate.call("pay")]) == [("transient", True)]


@pytest.mark.parametrize("format", FORMATS)
async def test_a_turns_messages_keep_an_earlier_success_and_an_earlier_doubt(scripted, format):
    _, gate = scripted(
        [ok(0, "receipt " * 100), unknown(1), done(**LOST)],
        [
            failed(0, "dependency_failed"),
            failed(1, "dependency_failed"),
            done(**TURN_DONE | {"pending": [{"index": 2}]}),
        ],
    )
    events = stream(format, ("0", "pay", {"n": 0}), ("1", "pay", {"n": 1}), ("2", "ask", {"n": 2}))
    turn = await gate.turn(format, iter(events), local={"ask": lambda n: "asked"}, max_result_chars=200)
    assert fates(turn.results) == ["ok", ("dependency_failed", True), "ok"]
    assert [result.id for result in turn.uncertain] == ["1"]
    text = str(turn.messages)
    places = [text.index(it) for it in ("receipt", "[cut: the result has 800", "may have taken effect", "asked")]
    assert (places == sorted(places), text.count("Error (")) == (True, 1)


async def test_a_resent_turn_that_runs_out_of_time_during_its_upload_loses_no_call(scripted):
    too_late = {"error": {"kind": "timeout", "message": "The deadline has passed."}}
    _, gate = scripted([ok(0), unknown(1), done(**LOST)], [done(**TURN_DONE | too_late)])
    events = stream("openai-chat", ("0", "pay", {"n": 0}), ("1", "pay", {"n": 1}), ("2", "ask", {"n": 2}))
    turn = await gate.turn("openai-chat", iter(events), local={"ask": lambda n: "asked"})
    assert (fates(turn.results), turn.error.kind) == (["ok", ("timeout", True), ("timeout", False)], "timeout")
    assert [message["content"] for message in turn.messages[1:]] == [result.text for result in turn.results]


async def test_a_batch_that_an_old_worker_closes_as_lost_is_not_sent_again_after_a_cancel(scripted):
    gateway, gate = scripted([ok(0), unknown(1), done(**LOST)])
    batch = await gate.batch(CALLS)
    await batch.cancel()
    assert (fates([result async for result in batch]), len(gateway.posts)) == (["ok", ("cancelled", True)], 1)


async def test_a_cancelled_batch_that_the_gateway_no_longer_has_ends_as_cancelled(scripted):
    gateway, gate = scripted([ok(0)])
    batch = await gate.batch(CALLS)
    await batch.cancel()
    assert (fates(await batch.wait()), len(gateway.posts)) == (["ok", ("cancelled", True)], 1)


async def test_anothers_cancel_that_shows_in_a_result_stops_the_resend(scripted):
    gateway, gate = scripted([failed(0, "cancelled", message="The batch was cancelled."), unknown(1), done(**LOST)])
    results = await (await gate.batch(CALLS)).wait()
    assert (fates(results), len(gateway.posts)) == ([("cancelled", False), ("cancelled", True)], 1)


@pytest.mark.parametrize(("stored", "fate"), [(done(), ("cancelled", True)), (done(**LOST), "ok")])
async def test_anothers_cancel_that_shows_only_in_the_stored_batch_stops_the_resend(scripted, stored, fate):
    gateway, gate = scripted([unknown(0), done(**LOST)], [ok(0), done()])
    gateway.stored = [stored]
    assert fates([await gate.call("pay")]) == [fate]


async def test_a_cancel_that_crosses_a_resend_cancels_the_new_batch_too():
    gateway = ScriptedGateway([unknown(0), done(**LOST)], [failed(0, "cancelled"), done()])
    is_resending, is_cancelled = asyncio.Event(), asyncio.Event()

    async def hold_the_resend(request):
        if request.url.path.endswith("/cancel"):
            is_cancelled.set()
        elif request.method == "POST" and gateway.posts:
            is_resending.set()
            await is_cancelled.wait()
        return gateway(request)

    async with callgate.AsyncClient(http=httpx.AsyncClient(transport=httpx.MockTransport(hold_the_resend))) as gate:
        batch = await gate.batch(CALLS[:1])
        results = asyncio.create_task(batch.wait())
        await is_resending.wait()
        await batch.cancel()
        assert (gateway.cancelled, fates(await results)) == (["batch-1", "batch-2"], [("cancelled", True)])
