"""Workers that are killed or frozen."""

import asyncio
import signal

from tests.faults.checks import RESENDABLE, UNKNOWN, fate, fates, stored
from tests.support.gateways import call
from tests.support.system import eventually


async def test_a_killed_workers_batch_is_sealed_once_and_a_resend_finishes_the_job(start_pair, backend):
    victim, survivor = await start_pair()
    calls = [
        call("ended"),
        call("writing", "write", "hold"),
        call("reading", "read", ["hold", "ok"]),
        call("unstarted", depends_on=["reading"]),
    ]
    stream = await victim.stream(*calls, headers=RESENDABLE)
    ended = await stream.next()
    unfollowed = await victim.stream(call("other", "write", "hold"))
    await backend.reached(times=4)
    readers = [await survivor.follow(stream.batch_id) for _ in range(3)]
    victim.kill()

    first, *others = await asyncio.gather(*(reader.rest() for reader in readers))
    assert fates(first) == {"ended": "ran", "writing": UNKNOWN, "reading": UNKNOWN, "unstarted": UNKNOWN}
    assert (first["ended"], others) == (ended, [first, first])
    assert readers[0].done.items() >= {"succeeded": 1, "failed": 3}.items()
    assert readers[0].done["error"]["kind"] == "outcome_unknown"
    assert [fate(result) for result in (await stored(survivor, unfollowed.batch_id))["results"]] == [UNKNOWN]

    again = await survivor.results(*calls, headers=RESENDABLE)
    assert fates(again) == {"ended": "replayed", "writing": UNKNOWN, "reading": "ran", "unstarted": "ran"}
    assert again["writing"]["key_digest"] == first["writing"]["key_digest"]
    assert [backend.count(tag) for tag in ("ended", "writing", "reading", "unstarted")] == [1, 1, 2, 1]


async def test_all_that_a_killed_worker_held_comes_back(start_pair, backend):
    tools = {
        "slot": {"max_concurrency": 1},
        "file": {"resource": "the-file"},
        "fragile": {"breaker": {"failures": 1, "cooldown_ms": 1}},
    }
    victim, survivor = await start_pair(tools)
    await victim.one(call("failure", "fragile", 500))

    async def is_probing():
        await victim.stream(call("fragile", "fragile", "hold"))
        return backend.count("fragile")

    await eventually(is_probing)
    await victim.stream(call("slot", "slot", "hold"), call("file", "file", "hold"))
    await backend.reached(times=4)
    waiting = await survivor.stream(call("next-slot", "slot"), call("next-file", "file"))
    assert fate(await survivor.one(call("shut-out", "fragile"))) == ("circuit_open", False)
    assert backend.count() == 4
    victim.kill()

    async def may_probe():
        return fate(await survivor.one(call("next-probe", "fragile"))) == "ran"

    assert fates(await waiting.rest()) == {"next-slot": "ran", "next-file": "ran"}
    await eventually(may_probe)


async def test_an_owner_that_wakes_to_a_sealed_batch_starts_nothing_but_records_what_it_did(start_pair, backend):
    victim, survivor = await start_pair()
    writing = call("writing", "write", "hold", key="k")
    later = [call(name, name, depends_on=["writing"]) for name in ("read", "write")]
    stream = await victim.stream(writing, *later, call("keyed", key="l", depends_on=["writing"]))
    await backend.reached()
    victim.signal(signal.SIGSTOP)
    backend.release()

    sealed = await stored(survivor, stream.batch_id)
    assert {fate(result) for result in sealed["results"]} == {UNKNOWN}
    assert fate(await survivor.one(writing)) == UNKNOWN
    victim.signal(signal.SIGCONT)

    assert len(await stream.rest()) == 4
    assert [event.id for event in stream.events if event.event != "accepted"] == ["0"] * 5  # no new id was sent
    assert stream.done["error"]["kind"] == "outcome_unknown"
    victim.signal(signal.SIGTERM)
    assert await victim.exit_status() == 0
    assert backend.tags == ["writing"]
    assert await stored(survivor, stream.batch_id) == sealed
    assert fate(await survivor.one(writing)) == "replayed"
    assert fate(await survivor.one(call("keyed", key="l"))) == "ran"


async def test_an_owner_that_wakes_before_anyone_has_sealed_its_batch_goes_on(start_pair, backend):
    victim, survivor = await start_pair()
    read, write = call("read", "read", ["hold", "ok"], key="r"), call("write", "write", "hold", key="w")
    stream = await victim.stream(read, write, call("next", key="n", depends_on=["write"]))
    await backend.reached(times=2)
    victim.signal(signal.SIGSTOP)
    assert fate(await survivor.one(write)) == UNKNOWN
    taken_over = await survivor.one(read)
    backend.release()
    victim.signal(signal.SIGCONT)

    assert fates(await stream.rest()) == {"read": "ran", "write": "ran", "next": "ran"}
    assert "error" not in await stored(survivor, stream.batch_id)
    assert (await survivor.one(read))["result"] == taken_over["result"]
