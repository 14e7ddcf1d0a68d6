"""The kinds of Redis that a gateway can stand on, behind one interface: one server, Sentinel, Cluster or embedded."""

import asyncio
import contextlib
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import hiredis
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.client import PubSub
from redis.asyncio.connection import Connection, SSLConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisClusterException

from callgate.config import Config

SCRIPT = "\n".join(
    (files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")
    for name in ("prelude", "keys", "breaker", "limits", "batches", "main")
)
_SHA = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
_SWEEP_S = 30
_ASK_SENTINEL_S = 0.2

Invocation = tuple[list[str], list[Any]]
"""The keys and the arguments of one run of the script."""


class Server:
    """One Redis."""

    can_hang = True

    def __init__(self, client: Any) -> None:
        self._client = client

    def node_of(self, key: str) -> str:
        """Keys on different nodes travel, and fail, apart."""
        return ""

    def slot_of(self, key: str) -> str:
        """Keys in one slot may share a run of the script."""
        return ""

    async def run(self, invocations: Sequence[Invocation]) -> list[Any]:
        ((keys, arguments),) = invocations
        pool = self._client.connection_pool
        connection = await pool.get_connection()
        try:
            return [await self._ask(connection, ("EVALSHA", _SHA, len(keys), *keys, *arguments))]
        except NoScriptError:
            return [await self._ask(connection, ("EVAL", SCRIPT, len(keys), *keys, *arguments))]
        finally:
            await pool.release(connection)

    async def reconnect(self) -> None:
        """Forget idle connections, which may lead to a server that is no longer the primary."""
        await self._client.connection_pool.disconnect(inuse_connections=False)

    def subscriber(self) -> PubSub:
        subscriber: PubSub = self._client.pubsub()
        return subscriber

    async def eviction_policies(self) -> set[str]:
        return {(await self._client.info("memory")).get("maxmemory_policy", "noeviction")}

    async def maintain(self) -> None:
        """The background work that this kind of server needs, until it is cancelled."""

    async def close(self) -> None:
        await self._client.aclose()

    async def _ask(self, connection: Connection, command: tuple[Any, ...]) -> Any:
        """Packed in C: the client's own way looks at each argument in Python, which costs a tenth of a call."""
        await connection.send_packed_command(hiredis.pack_command(command))
        return await connection.read_response()


class Embedded(Server):
    can_hang = False

    def __init__(self) -> None:
        from fakeredis import FakeAsyncRedis, FakeServer

        super().__init__(FakeAsyncRedis(server=FakeServer(), protocol=2, max_connections=1024))

    async def eviction_policies(self) -> set[str]:
        return {"noeviction"}

    async def maintain(self) -> None:
        """It drops expired keys only when it is asked about them."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            await self._client.dbsize()


class Primary(Server):
    """The one that Sentinel names."""

    async def maintain(self) -> None:
        """A primary that is replaced while it lives goes on taking writes for ten seconds, and then loses them."""
        while True:
            await asyncio.sleep(_ASK_SENTINEL_S)
            with contextlib.suppress(Exception):  # the primary can be used without its sentinels
                await self._client.connection_pool.get_master_address()  # a new one makes the pool reconnect


class Cluster(Server):
    def node_of(self, key: str) -> str:
        try:
            return str(self._client.get_node_from_key(key).name)
        except RedisClusterException:  # the slots are not known yet
            return ""

    def slot_of(self, key: str) -> str:
        return key.partition("{")[2].partition("}")[0]

    async def run(self, invocations: Sequence[Invocation]) -> list[Any]:
        replies = await self._pipeline("EVALSHA", _SHA, invocations)
        if unknown := [place for place, reply in enumerate(replies) if isinstance(reply, NoScriptError)]:
            again = await self._pipeline("EVAL", SCRIPT, [invocations[place] for place in unknown])
            for place, reply in zip(unknown, again, strict=True):
                replies[place] = reply
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    async def reconnect(self) -> None:
        await self._client.nodes_manager.initialize()

    async def eviction_policies(self) -> set[str]:
        await self._client.initialize()
        nodes = [await self._client.info("memory", target_nodes=node) for node in self._client.get_primaries()]
        return {info.get("maxmemory_policy", "noeviction") for info in nodes}

    async def _pipeline(self, command: str, script: str, invocations: Sequence[Invocation]) -> list[Any]:
        pipeline = self._client.pipeline()
        for keys, arguments in invocations:
            pipeline.execute_command(command, script, len(keys), *keys, *arguments)
        return list(await pipeline.execute(raise_on_error=False))


def connect(config: Config) -> Server:
    """Opens no connection yet."""
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),  # by default a script whose reply is lost is silently run again
        "socket_timeout": None,  # the pipeline keeps the time itself
        "socket_connect_timeout": 1,
        "max_connections": 1024,
        "protocol": 2,
    }
    if parse_url(config.redis_url or "redis://").get("decode_responses") is not None:
        raise ValueError("decode_responses is not supported, as records are read as bytes")
    if sentinel := config.redis_sentinel:
        primary = dict(parse_url(config.redis_url or "redis://"))
        primary.pop("host", None)
        primary.pop("port", None)
        tls = {name: value for name, value in primary.items() if name.startswith("ssl_")}
        if primary.pop("connection_class", None) is SSLConnection:
            tls["ssl"] = True
        own = options | tls | {"socket_timeout": 0.5, "socket_connect_timeout": 0.5, "password": sentinel.password}
        sentinels: Any = Sentinel(sentinel.nodes, sentinel_kwargs=own)
        return Primary(sentinels.master_for(sentinel.service, **options | primary | tls))
    if not config.redis_url:
        return Embedded()
    if config.redis_cluster:
        # Asking for the slots must give up on a hung node, to get to the next.
        options |= {"socket_timeout": 2, "require_full_coverage": False}
        return Cluster(RedisCluster.from_url(config.redis_url, **options))
    client: Any = Redis.from_url(config.redis_url, **options)
    client.connection_pool.make_connection()  # raises for an unknown option in the URL
    return Server(client)
