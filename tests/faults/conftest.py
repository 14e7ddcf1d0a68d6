import pytest

from tests.support.proxy import RedisProxy
from tests.support.redis_server import RedisServer


@pytest.fixture
def redis(stack, tmp_path):
    """The test's own, to do harm to. What it holds survives a restart."""
    return stack.enter_context(RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "no"))


@pytest.fixture
async def proxy(stack, shared_redis):
    return await stack.enter_async_context(RedisProxy(shared_redis.port))


@pytest.fixture
def start_on(start, backend):
    """`await start_on(redis or proxy, **settings)` gives a gateway to the counting backend, in the test's process."""

    async def start_on(server, **settings):
        return await start(**{"backends": backend.config(), "drain_s": 0} | settings | {"redis_url": server.url})

    return start_on


@pytest.fixture
async def proxied(start_on, proxy, on_redis):
    return await start_on(proxy, **on_redis)


@pytest.fixture
async def direct(start_on, shared_redis, on_redis):
    """Another worker beside `proxied`, whose way to Redis is clear."""
    return await start_on(shared_redis, **on_redis)


@pytest.fixture
def start_pair(start, start_process, backend, on_redis):
    """A gateway process to do harm to, and a gateway that survives it. Leases are short."""

    async def start_pair(tools=None, **victim):
        settings = on_redis | {"backends": backend.config(tools), "lease_ms": 1500}
        return await start_process(**settings | victim), await start(**settings)

    return start_pair
