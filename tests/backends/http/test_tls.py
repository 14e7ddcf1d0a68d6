"""The `tls` section: its files, and handshakes that fail."""

import json
import shutil
import ssl
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from callgate.backends.http.backend import HttpBackend
from callgate.backends.http.tls import ssl_context
from callgate.config import ConfigError, load_config
from tests.backends.http.servers import ok

DOCUMENT = {"openapi": "3.1.0", "paths": {"/orders": {"get": {"operationId": "orders"}}}}


def https(server):
    return server.url.replace("http:", "https:")


def context_from(folder, tls, **options):
    shop = {"type": "http", "base_url": "https://shop.test", "tools": {}, "tls": tls}
    (folder / "callgate.yaml").write_text(json.dumps({"backends": {"shop": shop}}))
    return ssl_context("shop", load_config(folder / "callgate.yaml", **options))


@pytest.fixture
def files(pki, tmp_path):
    """A folder with the PEM files, and some as people get them wrong."""
    shutil.copytree(Path(pki.ca).parent, tmp_path, dirs_exist_ok=True)
    cert, key = Path(pki.client).read_bytes(), Path(pki.client_key).read_bytes()
    locked = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"secret")
    )
    made = {"both.pem": cert + key, "locked.pem": locked, "der.crt": ssl.PEM_cert_to_DER_cert(cert.decode())}
    made["windows.pem"] = b"\xef\xbb\xbf" + Path(pki.ca).read_bytes().replace(b"\n", b"\r\n")
    for name, data in made.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.mark.parametrize("tls", [{"ca": "windows.pem"}, {"ca": "ca.pem", "cert": "both.pem", "key": ""}])
def test_files_are_found_from_the_configuration(files, tls):
    assert len(context_from(files, tls).get_ca_certs()) == 1


@pytest.mark.parametrize(
    ("tls", "fault"),
    [
        ({"ca": "absent.pem"}, r"tls\.ca: .*absent.pem cannot be read: No such file"),
        ({"ca": "."}, r"tls\.ca: .* cannot be read: Is a directory"),
        ({"ca": "der.crt"}, r"tls\.ca: .* holds no certificate in PEM format"),
        ({"cert": "client_key.pem", "key": "client.pem"}, r"tls\.cert: .* holds no certificate"),
        ({"cert": "client.pem"}, r"tls\.cert: .* holds no private key"),
        ({"cert": "client.pem", "key": "ca.pem"}, r"tls\.key: .* holds no private key"),
        ({"cert": "client.pem", "key": "stranger_key.pem"}, r"tls\.key: .* is not the key of the certificate"),
        ({"cert": "client.pem", "key": "locked.pem"}, r"tls\.key: .* is encrypted"),
        ({"key": "client_key.pem"}, r"tls: has a `key` but no `cert`"),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(files, tls, fault):
    with pytest.raises(ConfigError, match=rf"callgate.yaml:1: backends\.shop\.{fault}"):
        context_from(files, tls)


def test_an_offline_check_needs_no_file_that_a_variable_names(tmp_path):
    assert context_from(tmp_path, {"ca": "${CALLGATE_TEST_UNSET}"}, offline=True).verify_mode == ssl.CERT_REQUIRED


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_a_client_certificate_and_a_private_authority(serve, connect, pki, clock, version):
    server = await serve(ssl=pki.server_context(mutual=True, version=version))
    client = connect(https(server), tls=pki.tls("client"))
    assert [await client.result(), await client.result(text="a" * 3_000_000), await client.result()] == [1, 2, 3]
    assert len(server.peers) == 1


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("identity", [None, "stranger"])
async def test_a_refused_client_certificate_has_not_run(serve, connect, pki, version, identity):
    server = await serve(ssl=pki.server_context(mutual=True, version=version))
    client = connect(https(server), tls=pki.tls(identity) if identity else {"ca": pki.ca})
    for _ in range(2):
        error = await client.error()
        assert (error.may_have_run, client.sent, server.requests) == (False, 0, [])
        assert "certificate" in error.message
        assert "certificate" in client.backend.problem


@pytest.mark.parametrize(
    ("host", "ca", "cause"),
    [
        ("127.0.0.1", None, "self-signed certificate in certificate chain"),
        ("127.0.0.1", "other_ca", "self-signed certificate in certificate chain"),
        ("localhost", "ca", "hostname mismatch"),
    ],
)
async def test_a_certificate_that_cannot_be_verified(serve, connect, pki, host, ca, cause):
    server = await serve(ssl=pki.server_context())
    client = connect(f"https://{host}:{server.port}", tls=ca and {"ca": getattr(pki, ca)})
    error = await client.error()
    assert (error.may_have_run, client.sent) == (False, 0)
    assert error.message.endswith(f"the backend's certificate could not be verified ({cause}).")


async def test_https_to_a_server_without_tls(serve, connect):
    async def complain(peer):
        await peer.reader.read(1)
        peer.writer.write(ok(status=b"400 Bad Request"))

    error = await connect(https(await serve(complain))).error()
    assert ("does not seem to speak TLS" in error.message, error.may_have_run) == (True, False)


async def test_a_connection_lost_after_an_accepted_handshake_may_have_run(serve, connect, pki):
    server = await serve(lambda peer: peer.request(), ssl=pki.server_context(mutual=True))
    assert (await connect(https(server), tls=pki.tls("client")).error()).may_have_run


async def test_an_openapi_document_is_fetched_with_tls_and_without_the_environments_proxy(
    serve, start, pki, monkeypatch
):
    async def serve_document(peer):
        while await peer.request():
            peer.writer.write(ok(json.dumps(DOCUMENT).encode()))

    proxy, server = await serve(), await serve(serve_document, ssl=pki.server_context(mutual=True))
    monkeypatch.setenv("https_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    shop = {"type": "openapi", "spec": f"{https(server)}/openapi.json"}
    gateway = await start(backends={"shop": shop | {"tls": pki.tls("client")}, "untrusted": shop})
    assert (await gateway.one({"id": "a", "name": "orders", "arguments": {}}))["result"] == DOCUMENT
    assert "certificate could not be verified" in gateway.parts.registry.backends["untrusted"].problem
    assert proxy.peers == []


def test_the_example_in_the_manual(pki, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/http.md").read_text("utf-8")
    (tmp_path / "callgate.yaml").write_text(page.split("```yaml\n")[1].partition("```")[0])
    (tmp_path / "certs").mkdir()
    for source, name in (pki.ca, "ca.pem"), (pki.client, "gateway.pem"), (pki.client_key, "gateway.key"):
        shutil.copy(source, tmp_path / "certs" / name)
    monkeypatch.setenv("BILLING_TOKEN", "token")
    monkeypatch.delenv("BILLING_PROXY", raising=False)
    backend = HttpBackend("billing", load_config(tmp_path / "callgate.yaml"))
    assert [operation.name for operation in backend.catalog().operations] == ["get_invoice", "pay_invoice"]
