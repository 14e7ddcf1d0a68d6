"""The memory budget's rules, without sockets."""

import asyncio
import json
import tracemalloc

import pytest

from callgate import jsonio, memory
from callgate.memory import Account, CallerWait, CutOff, MemoryBudget, Patience, Reservation, parsed_size
from tests.support.system import eventually

MB = 1_000_000


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(memory.budget, "_TICK_S", 0.01)


def holding(budget, size, client=""):
    account = Account(budget, client)
    account.add(size)
    return account


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_one_request_at_a_time_goes_on_past_the_budget_and_the_oldest_is_next():
    budget = MemoryBudget(10 * MB, 10 * MB)
    holding(budget, 10 * MB)
    first, older, younger = (holding(budget, 1) for _ in range(3))
    await first.wait_for_room()
    waits = {it: asyncio.create_task(it.wait_for_room()) for it in (younger, older)}
    await settle()
    assert not any(wait.done() for wait in waits.values())
    first.end_request()
    await waits[older]
    assert not waits[younger].done()
    older.end_request()
    await waits[younger]


async def test_the_overdraft_takes_large_results_one_after_another():
    budget = MemoryBudget(10 * MB, 10 * MB)
    account = holding(budget, 10 * MB)
    first, second = Reservation(account), Reservation(account)
    await first.wait_for(4 * MB)
    waiting = asyncio.create_task(second.wait_for(4 * MB))
    await settle()
    assert not waiting.done()
    first.release()
    await waiting


async def test_a_client_over_its_share_leaves_the_last_fifth_to_others_even_with_the_overdraft():
    budget = MemoryBudget(10 * MB, 8 * MB)
    holding(budget, 30 * MB, "greedy")
    assert not budget.has_room("greedy")
    assert budget.has_room("modest")
    holding(budget, 2 * MB, "modest")
    assert not budget.has_room("modest")


async def test_all_is_given_back_once_the_request_its_batch_and_its_attempts_have_ended():
    budget = MemoryBudget()
    account = holding(budget, 100)
    account.begin_batch()
    (late := Reservation(account)).set_to(10)
    account.end_request()
    assert budget.used == 120
    account.end_batch()
    account.add(5)
    assert budget.used == 20
    late.release()
    assert budget.used == 0


async def test_a_paused_attempt_goes_on_if_the_request_with_the_overdraft_stands_still():
    budget = MemoryBudget(MB, MB)
    await Reservation(holding(budget, MB)).wait_for(1)
    paused = Reservation(Account(budget))
    assert not paused.try_for(MB)
    await budget.wait(paused.account, lambda: paused.try_for(MB), lambda: paused.set_to(MB))
    assert paused.account.reserved == 2 * MB


async def test_a_request_that_stands_still_and_expects_no_result_gives_up_the_overdraft():
    budget = MemoryBudget(MB, MB)
    batch, follower = holding(budget, MB), Account(budget)
    await follower.wait_for_room()
    await asyncio.wait_for(batch.wait_for_room(), 10)
    assert budget.overdraft is batch


async def test_callers_are_cut_off_in_the_order_of_what_they_lose_and_only_if_they_hold_much():
    budget, cut = MemoryBudget(10 * MB, 10 * MB), []

    async def lag(size, patience):
        account = holding(budget, size)
        try:
            with (wait := CallerWait(account, patience)):
                wait.lag_s = 1000
                await asyncio.Event().wait()
        except CutOff:
            cut.append(patience)
            account.end_request()

    order = [Patience.CAN_RESUME, Patience.CAN_RESEND, Patience.CANNOT_RESUME]
    tasks = [asyncio.create_task(lag(3 * MB, it)) for it in (Patience.WOULD_LOSE_A_WRITE, *reversed(order))]
    tasks.append(asyncio.create_task(lag(1000, Patience.CANNOT_RESUME)))
    await settle()
    budget.note_shortage("")
    await eventually(lambda: cut)
    assert cut == order
    assert budget.used == 3 * MB + 1000
    for task in tasks:
        task.cancel()


def test_a_forecast_follows_a_large_result_at_once_and_fades_with_small_ones():
    budget = MemoryBudget()
    budget.note_result("export", 4 * MB)
    assert (budget.forecasts.of("export"), budget.forecasts.of("other")) == (4 * MB, 0)
    for _ in range(8):
        budget.note_result("export", 10)
    assert budget.forecasts.of("export") == 0


@pytest.mark.parametrize("item", [{}, [], [[[[]]]], {"a": 1}, 1.5, 1000, "ab", "x" * 500, {"id": 7, "name": "Ada"}])
def test_parsed_size_is_no_less_than_what_parsing_takes(item):
    text = json.dumps([item] * 5000, separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        value = jsonio.loads(text)
        assert tracemalloc.get_traced_memory()[0] <= parsed_size(text)
    finally:
        tracemalloc.stop()
    assert len(value) == 5000
