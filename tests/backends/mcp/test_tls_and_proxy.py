"""An MCP server by URL, behind a private CA, a demand for a client certificate, or a proxy."""

import asyncio
import base64
import contextlib
import socket
import ssl
import threading

import pytest
import trustme

from callgate.config import ConfigError
from callgate.model import Kind
from tests.backends.mcp.test_http import Remote
from tests.support.system import eventually

AUTHORITY = trustme.CA()
SERVER, CLIENT = AUTHORITY.issue_cert("127.0.0.1"), AUTHORITY.issue_cert("client.test")


def server_context(*, mutual=False):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    SERVER.configure_cert(context)
    AUTHORITY.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    return context


@pytest.fixture
def files(tmp_path):
    blobs = {"ca": AUTHORITY.cert_pem, "cert": CLIENT.cert_chain_pems[0], "key": CLIENT.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in blobs}


@pytest.fixture
def serve(stack):
    async def serve(tls=None):
        remote = Remote(is_legacy=False, tls=tls)
        await remote.start()
        stack.push_async_callback(remote.stop)
        return remote

    return serve


class Proxy:
    """Lets in `user:p@ss`. It relays a tunnel, or else one request."""

    def __init__(self, port):
        self.target_port = port
        self.password = "p@ss"
        self.methods = []
        self.writers = []

    def drop_connections(self):
        for writer in self.writers:
            writer.close()

    async def handle(self, reader, writer):
        self.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            self.methods.append(head.split()[0].decode())
            if base64.b64encode(f"user:{self.password}".encode()) not in head:
                writer.write(b"HTTP/1.1 407 Who?\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                await reader.read()
                return
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target_port)
            if head.startswith(b"CONNECT"):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                head = head.replace(b"http://127.0.0.1:%d" % self.target_port, b"", 1)
                to_server.write(head.replace(b"keep-alive", b"close"))
            await asyncio.gather(self._relay(reader, to_server), self._relay(from_server, writer))

    async def _relay(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65_536):
                writer.write(data)


async def test_a_private_ca_and_a_client_certificate_are_used(connect, serve, files):
    remote = await serve(server_context(mutual=True))
    assert await (await connect(url=remote.url, tls=files)).result(bytes=1) == "x"


async def test_a_certificate_that_is_not_trusted_is_named_as_the_cause(connect, serve):
    it = await connect(url=(await serve(server_context())).url)
    assert "TLS handshake failed: the backend's certificate could not be verified" in it.backend.problem


async def test_a_file_that_is_missing_stops_start_up(connect, tmp_path):
    with pytest.raises(ConfigError, match=r"backends\.it\.tls\.ca: .*cannot be read"):
        await connect(url="https://127.0.0.1:1/mcp", tls={"ca": str(tmp_path / "absent")})


def demand_certificates(listener, version):
    """Unlike asyncio's, a blocking server tells its client why the handshake failed."""
    context = server_context(mutual=True)
    context.maximum_version = version

    def refuse(accepted):
        with context.wrap_socket(accepted, server_side=True, do_handshake_on_connect=False) as connection:
            with contextlib.suppress(OSError):
                connection.do_handshake()
            with contextlib.suppress(OSError):  # closing over unread bytes would reset the connection
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(65_536):
                    pass

    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=refuse, args=[listener.accept()[0]], daemon=True).start()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_a_call_whose_handshake_is_refused_has_not_run(connect, serve, files, version):
    remote = await serve(server_context())
    it = await connect(url=remote.url, tls={"ca": files["ca"]})
    await remote.stop()
    with socket.create_server(("127.0.0.1", remote.port)) as listener:
        threading.Thread(target=demand_certificates, args=[listener, version], daemon=True).start()
        error = (await it.call()).error
        problem = await eventually(lambda: "TLS" in (it.backend.problem or "") and it.backend.problem)
        listener.shutdown(socket.SHUT_RDWR)
    assert (error.kind, error.may_have_run) == (Kind.TRANSIENT, False)
    assert "requires a client certificate" in error.message
    assert "requires a client certificate" in problem


@pytest.mark.parametrize(("is_tls", "method"), [(True, "CONNECT"), (False, "POST")])
async def test_calls_go_through_the_proxy_and_have_not_run_if_it_refuses(connect, serve, files, stack, is_tls, method):
    remote = await serve(server_context() if is_tls else None)
    proxy = Proxy(remote.port)
    server = await stack.enter_async_context(await asyncio.start_server(proxy.handle, "127.0.0.1"))
    stack.callback(proxy.drop_connections)
    address = f"http://user:p%40ss@127.0.0.1:{server.sockets[0].getsockname()[1]}"
    it = await connect(url=remote.url, tls={"ca": files["ca"]}, proxy=address)
    assert (await it.result(bytes=1), set(proxy.methods)) == ("x", {method})

    proxy.password = "changed"
    proxy.drop_connections()
    await eventually(lambda: not remote._server.server_state.connections)
    error = (await it.call()).error
    assert (error.kind, error.may_have_run, len(remote.calls)) == (Kind.TRANSIENT, False, 1)
    assert "the proxy refused the gateway's credentials" in error.message
