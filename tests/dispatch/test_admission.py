"""Who gets a limit's next place, in simulated time. Each attempt takes a second unless the test says otherwise."""

import random
from collections import Counter

import pytest

from tests.dispatch.simulation import Worker

LONG = {"max_wait_ms": 10**7}
PER_TENANT = {"context.tenant": {"max_concurrency": 100}}


def names(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


def owners(worker):
    return "".join(name[0] for name in worker.started)


async def test_one_tenants_calls_go_in_order_of_arrival():
    worker = Worker(max_concurrency=1, **LONG)
    for n, prefix in enumerate("abc"):
        worker.batch(names(prefix, 3), at=n / 10)
    await worker.run()
    assert list(worker.started) == [*names("a", 3), *names("b", 3), *names("c", 3)]


@pytest.mark.parametrize("who", ["client", "tenant"])
@pytest.mark.parametrize("slots", [1, 4])
async def test_a_first_call_waits_for_one_attempt_however_long_anothers_queue_is(who, slots):
    worker = Worker(max_concurrency=slots, per=PER_TENANT, **LONG)
    worker.batch(names("a", 100), **{"tenant": "t", who: "busy"})
    worker.batch(["first"], at=0.2, **{"tenant": "t", who: "quiet"})
    await worker.run()
    assert worker.started["first"] == pytest.approx(1, abs=0.05)


async def test_a_client_gets_no_more_turns_for_having_more_tenants():
    worker = Worker(max_concurrency=1, per=PER_TENANT, **LONG)
    for tenant in "abc":
        worker.batch(names(tenant, 4), client="many", tenant=tenant)
    worker.batch(names("z", 12), client="one", tenant="z", at=0.1)
    await worker.run()
    assert Counter(owners(worker)[1:13]) == {"z": 6, "a": 2, "b": 2, "c": 2}


async def test_a_stream_of_new_tenants_does_not_starve_a_busy_one():
    worker = Worker(max_concurrency=1, per=PER_TENANT, **LONG)
    worker.batch(names("a", 5), tenant="a")
    for n in range(30):
        worker.batch([f"n{n}"], tenant=str(n), at=n + 0.5)
    await worker.run()
    assert worker.started["a2"] < 10


async def test_a_tenant_at_its_own_limit_holds_up_no_other():
    worker = Worker(max_concurrency=3, per={"context.tenant": {"max_concurrency": 2}}, **LONG)
    worker.batch(names("a", 20), tenant="a")
    worker.batch(["b"], tenant="b", at=0.2)
    await worker.run()
    assert worker.started["b"] == pytest.approx(0.2, abs=0.05)
    assert worker.started["a19"] == pytest.approx(9, abs=0.2)


async def test_a_tenant_that_frees_both_its_limits_does_not_overtake_one_that_waits():
    worker = Worker(max_concurrency=1, per={"context.tenant": {"max_concurrency": 1}}, **LONG)
    worker.batch(names("a", 20), tenant="a")
    worker.batch(["b"], tenant="b", at=0.2)
    await worker.run()
    assert worker.started["b"] == pytest.approx(1, abs=0.05)


async def test_waiting_for_a_slot_of_the_batch_does_not_count_towards_max_wait():
    worker = Worker(max_concurrency=4, max_wait_ms=1500)
    worker.batch(names("a", 4))
    worker.batch(names("b", 20), concurrency=2, at=0.1)
    await worker.run()
    assert (worker.refused, worker.started["b19"]) == ({}, pytest.approx(10, abs=0.2))


async def test_a_call_is_refused_when_its_own_wait_is_over():
    worker = Worker(max_concurrency=1, max_wait_ms=2000)
    worker.batch(["held"], takes=10)
    worker.batch(["early"], at=1)
    worker.batch(["late"], at=2)
    await worker.run()
    assert worker.refused == {
        "early": ("rate_limited", pytest.approx(3, abs=0.05)),
        "late": ("rate_limited", pytest.approx(4, abs=0.05)),
    }


async def test_questions_to_redis_grow_with_the_calls_and_no_faster():
    worker = Worker(max_concurrency=5, per={"context.tenant": {"max_concurrency": 2}}, **LONG)
    for tenant in "abcd":
        worker.batch(names(tenant, 50), tenant=tenant, concurrency=3)
    await worker.run()
    assert len(worker.started) == 200
    assert worker.questions < 4 * 200


@pytest.mark.parametrize("seed", range(40))
async def test_whatever_happens_every_call_ends_and_nothing_is_kept(seed):
    chance = random.Random(seed)
    tools = {"own": {"max_concurrency": chance.randint(1, 2)}, "plain": {}}
    per = {name: {"max_concurrency": chance.randint(1, 3)} for name in ("context.tenant", "client")}
    max_wait_ms = chance.choice([0, 700, 10**7, 10**7])
    worker = Worker(tools, max_concurrency=chance.randint(1, 4), per=per, max_wait_ms=max_wait_ms)
    batches = [
        worker.batch(
            names(prefix, chance.randint(1, 8)),
            chance.choice(list(tools)),
            at=chance.choice([0, 0.001, 1, chance.random()]),
            takes=chance.choice([0.001, 0.5, 1]),
            client=chance.choice("xy"),
            tenant=chance.choice("stu"),
            concurrency=chance.randint(1, 3),
            budget=chance.choice([None, None, 3]),
        )
        for prefix in "abcdefg"
    ]
    for name in chance.sample(sorted(worker.tasks), 5):
        worker.clock.call_later(chance.choice([0.001, 1.002, 3 * chance.random()]), worker.tasks[name].cancel)
    await worker.run()
    assert not any(it.held or it.budget.reserved for it in batches)
    assert max_wait_ms < 10**7 or {kind for kind, _ in worker.refused.values()} <= {"budget_exceeded"}
    assert max(worker.started.values()) < 60  # nobody had to wait for a timer in place of a signal
