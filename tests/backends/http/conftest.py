import asyncio
import socket
import ssl
import subprocess
from types import SimpleNamespace

import pytest
import trustme
import uvloop

from callgate.backends.http import connection, connector, pool
from tests.backends.http.servers import Client, RawServer
from tests.support.system import eventually


def pytest_asyncio_loop_factories(config, item):
    """`callgate serve` runs on uvloop, and an embedded gateway may not. Their transports differ in the details."""
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_callback_fails(caplog):
    """An exception in a protocol's callback fails no test by itself: the loop only logs it."""
    yield
    assert [it.getMessage() for it in caplog.get_records("call") if it.name == "asyncio" and it.levelno >= 40] == []


@pytest.fixture
def serve(stack):
    return lambda *args, **options: stack.enter_async_context(RawServer(*args, **options))


@pytest.fixture
def connect(stack):
    def connect(*args, **options):
        client = Client(*args, **options)
        stack.push_async_callback(client.backend.close)
        return client

    return connect


@pytest.fixture
def clock(monkeypatch):
    """The time that the pool sees. It stands still until the test adds to `now`."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    for module in (connection, connector, pool):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
async def dns(monkeypatch):
    """`dns.hosts` has the loopback addresses of each name. No other name resolves."""
    dns = SimpleNamespace(hosts={}, lookups=0)

    def find(host, port, **_):
        if host not in dns.hosts:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [it for ip in dns.hosts[host] for it in socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM)]

    loop = asyncio.get_running_loop()
    real = loop.getaddrinfo

    async def getaddrinfo(host, port, **options):
        if not host.rstrip(".").endswith(".test"):
            return await real(host, port, **options)
        dns.lookups += 1
        await asyncio.sleep(0)
        return find(host, port)

    monkeypatch.setattr(loop, "getaddrinfo", getaddrinfo)
    return dns


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """PEM files by name: `ca`, and `server`, `client` and a `stranger` of another authority, each with its `_key`."""
    folder, authority, other = tmp_path_factory.mktemp("pki"), trustme.CA(), trustme.CA()
    blobs = {"ca": authority.cert_pem, "other_ca": other.cert_pem}
    issued = {"server": (authority, "127.0.0.1"), "client": (authority, "client.test"), "stranger": (other, "a.test")}
    for name, (issuer, subject) in issued.items():
        leaf = issuer.issue_cert(subject)
        blobs |= {name: leaf.cert_chain_pems[0], f"{name}_key": leaf.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / f"{name}.pem")
    pki = SimpleNamespace(**{name: str(folder / f"{name}.pem") for name in blobs})

    def server_context(*, mutual=False, version=ssl.TLSVersion.TLSv1_3):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki.ca)
        context.load_cert_chain(pki.server, pki.server_key)
        context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE, version
        return context

    pki.server_context = server_context
    pki.tls = lambda name: {"ca": pki.ca, "cert": getattr(pki, name), "key": getattr(pki, f"{name}_key")}
    return pki


@pytest.fixture
def run(stack):
    """`await run(port, *command)` starts a program and waits until it listens."""

    def is_listening(process, port):
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    async def run(port, *command):
        process = stack.enter_context(subprocess.Popen([*map(str, command)]))  # noqa: ASYNC220
        stack.callback(process.terminate)
        await eventually(lambda: is_listening(process, port))

    return run
