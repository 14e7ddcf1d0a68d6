"""Approvals in the two Python clients."""

import asyncio
import copy

import pytest

import callgate
from tests.approvals.people import CLIENTS
from tests.client.conftest import connect  # noqa: F401
from tests.support.gateways import call

TOOLS = {"write": {"approval": True}, "mail": {"after": ["write"]}, "plain": {}}


@pytest.fixture
async def people(start, backend, connect):  # noqa: F811
    gateway = await start(backends=backend.config(TOOLS), clients=CLIENTS)
    return connect(gateway.url, "agent-key").with_context(user="alice"), connect(gateway.url, "finance-key")


async def resumed(turn):
    again = await asyncio.to_thread(turn.resume)
    return await again if asyncio.iscoroutine(again) else again


async def test_a_batch_is_resumed_and_no_finished_call_runs_again(people, backend):
    agent, finance = people
    batch = await agent.batch([call("mail", "mail"), call("a"), call("ok", "plain"), call("failed", "plain", 422)])
    first = await batch.wait()
    assert [it["approval_id"] for it in await finance.approvals()] == batch.approvals == [first[1].error.approval_id]
    with pytest.raises(callgate.RequestRefused, match="403"):
        await agent.decide(*batch.approvals, approve=True)
    assert (await finance.decide(*batch.approvals, approve=True, note="Fine"))["state"] == "approved"

    for _ in range(2):
        results = await (again := await batch.resume()).wait()
        assert ([it.ok for it in results], results[3], again.approvals) == ([True, True, True, False], first[3], [])
    assert sorted(backend.tags) == ["a", "failed", "mail", "ok"]
    assert (await agent.approval(*batch.approvals))["state"] == "spent"


async def test_a_turn_is_resumed_and_keeps_its_local_answers(people, backend):
    (agent, finance), asked = people, []
    uses = [{"type": "tool_use", "id": it, "name": it, "input": {"tag": it}} for it in ("mail", "write", "ask")]
    local = {"ask": lambda tag: asked.append(tag) or "yes"}
    turn = await agent.turn("anthropic", {"role": "assistant", "content": uses}, local=local)
    assert (await resumed(turn)).approvals == turn.approvals != []
    await finance.decide(*turn.approvals, approve=True)

    for _ in range(2):
        again = await resumed(turn)
        assert not any(block.get("is_error") for block in again.messages[-1]["content"])
    assert (backend.tags, asked, again.approvals, again.results[2].result) == (["write", "mail"], ["ask"], [], "yes")
    assert copy.deepcopy(again) == again


async def test_a_call_can_wait_and_a_denial_can_be_withdrawn(people):
    agent, finance = people
    held = await agent.call("write", {}, approval_wait_ms=10)
    await finance.decide(held.error.approval_id, approve=False, note="No")
    assert (await agent.call("write", {})).error.kind == "denied"
    await finance.withdraw(held.error.approval_id)
    assert (await agent.call("write", {})).error.approval_id != held.error.approval_id
    with pytest.raises(callgate.RequestRefused, match="404"):
        await finance.decide("no?such#id", approve=True)
