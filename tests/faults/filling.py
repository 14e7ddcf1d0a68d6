"""Making a Redis full."""

from redis.exceptions import ResponseError

from tests.support.system import eventually

_BALLAST_BYTES = 20_000_000


async def fill(redis, share, *gateways):
    """Make Redis use this share of a `maxmemory` of some 25 MB, and wait until the gateways have seen that."""
    for name in range(100):
        try:
            redis.client.setrange(f"ballast:{name}", _BALLAST_BYTES, "x")
            break
        except ResponseError:  # in a cluster, that key is another node's
            continue
    memory = redis.client.info("memory")
    redis.client.config_set("maxmemory", round((memory["used_memory"] - memory["mem_not_counted_for_evict"]) / share))
    for gateway in gateways:
        await eventually(lambda store=gateway.parts.store: store.used_share > min(share, 1) - 0.03)


def make_room(redis):
    redis.client.config_set("maxmemory", 0)
