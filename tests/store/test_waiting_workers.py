"""The order in which Redis gives the places of a limit to the workers that wait for it."""

import itertools

import pytest

from tests.support.system import eventually

LEASE_MS = 60_000


class Workers:
    """Asks for places in the name of any worker."""

    def __init__(self, store):
        self._run = store.pipeline.run
        self._tokens = map(str, itertools.count())

    async def take(self, worker, *limits):
        """The token, or None if the worker has to wait."""
        token, terms = next(self._tokens), (term for limit in limits for term in (limit.capacity, LEASE_MS))
        full_limit, _ = await self._run("limits_take", keys_of(limits), token, worker, *terms, parse=list)
        return None if full_limit else token

    async def release(self, token, *limits):
        await self._run("limits_release", keys_of(limits), token, *(limit.capacity for limit in limits), parse=bool)


def keys_of(limits):
    return [key for limit in limits for key in (limit.key, limit.waiters_key)]


@pytest.fixture
def workers(store):
    return Workers(store)


async def test_a_dead_worker_loses_its_turn_while_others_keep_the_limit_busy(store, workers):
    limit = store.limiter.slots("shop", "all", "", 2)
    held = [await workers.take("busy", limit) for _ in range(2)]
    assert not await workers.take("dead", limit)

    async def both_places_are_in_use():
        while held:
            await workers.release(held.pop(), limit)
        held.extend(filter(None, [await workers.take("busy", limit) for _ in range(2)]))
        return len(held) == 2

    await eventually(both_places_are_in_use, 10)


async def test_two_workers_never_wait_for_each_others_turn(store, workers):
    resource, backend = (store.limiter.slots("shop", name, "", 1) for name in ("resource", "all"))
    token = await workers.take("holder", backend)
    assert not await workers.take("first", resource, backend)  # it waits for the backend
    other_token = await workers.take("holder", resource)
    assert not await workers.take("second", resource, backend)  # it waits for the resource
    await workers.release(token, backend)
    await workers.release(other_token, resource)

    admitted = [await workers.take(worker, resource, backend) for worker in ("second", "first")]
    assert sum(map(bool, admitted)) == 1
