"""Real Redis in the forms that outlive a server: a primary and its replica under Sentinel, and a cluster.

In both, `settings` are a gateway's, `primary` can be killed, and `replica` then takes its place.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import redis

from tests.support.redis_server import RedisServer
from tests.support.system import eventually, free_port, program

_SLOTS = 16384


class Secrets:
    """A password, and a certificate for 127.0.0.1 that is its own authority."""

    password = "pass/word@1"

    def __init__(self, folder):
        self.certificate, self._key = folder / "redis.crt", folder / "redis.key"
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        kind = ["-x509", "-nodes", "-days", "2", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command = [program("openssl"), "req", *kind, *subject, "-keyout", self._key, "-out", self.certificate]
        subprocess.run(command, check=True, capture_output=True)

    def url(self, port):
        return f"rediss://:pass%2Fword%401@127.0.0.1:{port}/0?ssl_ca_certs={self.certificate}"

    def directives(self, port):
        files = {"tls-cert-file": self.certificate, "tls-key-file": self._key, "tls-ca-cert-file": self.certificate}
        uses = {"tls-auth-clients": "no", "tls-replication": "yes", "tls-cluster": "yes"}
        return {"port": 0, "tls-port": port, "requirepass": self.password, **files, **uses}


class Node(RedisServer):
    """A server with a configuration file in a folder of its own, as Sentinel and the cluster need."""

    def __init__(self, folder, *lines, secrets=None, is_sentinel=False):
        folder = Path(tempfile.mkdtemp(dir=folder))
        super().__init__(folder)
        directives = {"bind": "127.0.0.1", "port": self.port, "dir": folder}
        if secrets:
            directives |= secrets.directives(self.port)
            self.url = secrets.url(self.port)
            self.client = redis.Redis.from_url(self.url, protocol=2)
        if not is_sentinel:
            directives |= {
                "save": '""',
                "repl-diskless-sync-delay": 0,
                "masterauth": secrets.password if secrets else '""',
            }
        path = folder / "redis.conf"
        path.write_text("\n".join([*(f"{name} {value}" for name, value in directives.items()), *lines, ""]))
        self._command = [program("redis-server"), str(path), *(["--sentinel"] if is_sentinel else [])]


async def start_sharded_endpoint(stack, folder):
    """One address with all the slots, which refuses a command that spans two, as a proxy in front of shards does."""
    node = stack.enter_context(Node(folder, "cluster-enabled yes", f"cluster-port {free_port()}"))
    _cluster(node, "ADDSLOTSRANGE", 0, _SLOTS - 1)
    await eventually(lambda: b"cluster_state:ok" in _cluster(node, "INFO"))
    return node


class _Topology:
    def __init__(self, folder, *, secrets=None, down_after_ms=2000):
        self._folder = folder
        self._secrets = secrets
        self._down_after_ms = down_after_ms
        self._stack = contextlib.ExitStack()

    async def __aenter__(self):
        with self._stack:
            await self._form()
            await self.replicated()
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_):
        self._stack.close()

    async def replicated(self):
        """Wait until the replica has all that the primary has now."""
        offset = self.primary.client.info("replication")["master_repl_offset"]

        def has_caught_up():
            info = self.replica.client.info("replication")
            return info.get("master_link_status") == "up" and info["slave_repl_offset"] >= offset

        await eventually(has_caught_up)

    def _start(self, *lines, is_sentinel=False):
        return self._stack.enter_context(Node(self._folder, *lines, secrets=self._secrets, is_sentinel=is_sentinel))


class SentinelGroup(_Topology):
    async def _form(self):
        self.primary = self._start()
        self.replica = self._start(f"replicaof 127.0.0.1 {self.primary.port}")
        await self.replicated()
        password = self._secrets and self._secrets.password
        watch = [
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 2",
            f"sentinel down-after-milliseconds main {self._down_after_ms}",
            f"sentinel failover-timeout main {2 * self._down_after_ms}",
            *([f"sentinel auth-pass main {password}"] if password else []),
        ]
        self.sentinels = [self._start(*watch, is_sentinel=True) for _ in range(3)]
        await eventually(lambda: all(map(self._knows_all, self.sentinels)))
        nodes = [f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels]
        self.settings = {
            "redis_url": self.primary.url,
            "redis_sentinel": {"service": "main", "nodes": nodes, "password": password},
        }

    def _knows_all(self, sentinel):
        others, replicas = sentinel.client.sentinel_sentinels("main"), sentinel.client.sentinel_slaves("main")
        is_linked = not any(node["is_disconnected"] for node in [*others, *replicas])
        return is_linked and len(others) == 2 and [it["master-link-status"] for it in replicas] == ["ok"]


class Cluster(_Topology):
    """Three primaries, of which the first has a replica."""

    async def _form(self):
        bus_ports = [free_port() for _ in range(4)]
        shared = ["cluster-enabled yes", f"cluster-node-timeout {self._down_after_ms}"]
        shared += ["cluster-require-full-coverage no", "cluster-replica-validity-factor 0"]
        self.nodes = [self._start(*shared, f"cluster-port {port}") for port in bus_ports]
        *self.primaries, self.replica = self.nodes
        self.primary = self.nodes[0]
        for place, node in enumerate(self.primaries):
            _cluster(node, "SET-CONFIG-EPOCH", place + 1)
            _cluster(node, "ADDSLOTSRANGE", _SLOTS * place // 3, _SLOTS * (place + 1) // 3 - 1)
        for place, node in enumerate(self.nodes):
            for other, bus_port in list(zip(self.nodes, bus_ports, strict=True))[:place]:
                _cluster(node, "MEET", "127.0.0.1", other.port, bus_port)
        primary_id = _cluster(self.primary, "MYID")
        await eventually(lambda: primary_id in _cluster(self.replica, "NODES"))
        _cluster(self.replica, "REPLICATE", primary_id)
        await eventually(lambda: all(map(self._knows_all, self.nodes)))
        self.settings = {"redis_url": self.primary.url, "redis_cluster": True}

    def owner_of(self, key):
        """As the slots were first dealt."""
        slot = _cluster(self.replica, "KEYSLOT", key)
        return next(node for place, node in enumerate(self.primaries) if slot < _SLOTS * (place + 1) // 3)

    def move_slot_of(self, key, source, target, *, finish=True):
        slot, target_id = _cluster(source, "KEYSLOT", key), _cluster(target, "MYID")
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", target_id)
        if keys := _cluster(source, "GETKEYSINSLOT", slot, 1000):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000)
        for node in dict.fromkeys([target, *self.primaries]) if finish else ():
            _cluster(node, "SETSLOT", slot, "NODE", target_id)

    def _knows_all(self, node):
        info, roles = _cluster(node, "INFO"), _cluster(node, "NODES")
        is_whole = b"cluster_state:ok" in info and b"cluster_slots_ok:%d" % _SLOTS in info
        return is_whole and (roles.count(b"master"), roles.count(b"slave")) == (3, 1)


def _cluster(node, *words):
    return node.client.execute_command("CLUSTER", *words)
