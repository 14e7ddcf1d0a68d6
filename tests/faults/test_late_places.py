"""A place under a rate whose attempt is held up must count from when that attempt really starts."""

import asyncio

import pytest

from callgate.store import limits, node_queue
from tests.support.gateways import call
from tests.support.system import eventually


@pytest.fixture
def held_up(start_on, on_redis, shared_redis, proxy, backend, monkeypatch):
    """Runs a call whose place is granted, but heard of only once `is_time` of its score. Gives how far that moved."""
    monkeypatch.setattr(node_queue, "_TIMEOUT_TICKS", 1000)

    async def held_up(rate, is_time):
        gateway = await start_on(proxy, backends=backend.config(rate_limit=rate), **on_redis)
        trap, key = proxy.trap("limits_take", "reply"), f"{on_redis['key_prefix']}:rate:{{shop}}:all:v1"
        answer = asyncio.create_task(gateway.one(call("a")))
        await trap.sprung()
        first = free_at(shared_redis, key)
        await eventually(lambda: is_time(first))
        await trap.deliver()
        assert (await answer)["status"] == "ok"
        await gateway.parts.store.pipeline.flush()
        return free_at(shared_redis, key) - first

    return held_up


def free_at(redis, key):
    return max((score for _, score in redis.client.zrange(key, 0, -1, withscores=True)), default=float("inf"))


def now_ms(redis):
    seconds, micros = redis.client.time()
    return seconds * 1000 + micros // 1000


async def test_a_late_attempt_moves_its_window(held_up, shared_redis):
    granted_before = 60_000 + limits._RATE_MARGIN_MS
    assert await held_up("1/m", lambda free_at: now_ms(shared_redis) > free_at - granted_before + 200) >= 200


async def test_a_place_whose_window_has_passed_is_taken_anew(held_up, shared_redis):
    shared_redis.client.config_resetstat()
    await held_up("1/s", lambda free_at: now_ms(shared_redis) > free_at)
    assert shared_redis.client.info("commandstats")["cmdstat_zremrangebyscore"]["calls"] == 2
