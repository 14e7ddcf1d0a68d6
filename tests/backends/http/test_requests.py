"""The bytes of a request."""

import pytest

from callgate.backends.base import Attempt
from callgate.backends.http.messages import Request
from callgate.model import Refused
from tests.backends.http.servers import WRITE


def lines_of(server):
    return server.requests[-1].partition(b"\r\n\r\n")[0].decode().split("\r\n")


def values_of(server, name):
    return [line.partition(": ")[2] for line in lines_of(server) if line.lower().startswith(f"{name}:")]


@pytest.mark.parametrize(
    ("tool", "own"),
    [
        ("post", ["Content-Type: application/json", "Content-Length: 2"]),
        ("get", []),
        ("head", []),
        ("delete", ["Content-Length: 0"]),
    ],
)
async def test_the_headers_that_every_request_has(serve, connect, tool, own):
    await connect((server := await serve()).url).result(tool)
    usual = [f"Host: 127.0.0.1:{server.port}", "User-Agent: callgate", "Accept: */*", "Accept-Encoding: gzip, deflate"]
    assert lines_of(server) == [f"{tool.upper()} /x HTTP/1.1", *usual, *own]


@pytest.mark.parametrize(
    ("name", "configured", "sent"),
    [
        ("host", "shop.example", ["shop.example"]),
        ("accept-encoding", "identity", ["identity"]),
        ("user-agent", "mine", ["mine"]),
        ("content-type", "application/vnd.api+json", ["application/vnd.api+json"]),
        ("x-name", "Zoë 日本", ["Zoë 日本"]),
        ("x-user", "{context.user}", ["Åsa"]),
        ("x-braces", "{id}", ["{id}"]),
        ("content-length", "1", ["2"]),
        ("transfer-encoding", "chunked", []),
    ],
)
async def test_a_configured_header_wins_unless_it_frames_the_body(serve, connect, name, configured, sent):
    await connect((server := await serve()).url, headers={name: configured}).result(context={"user": "Åsa"})
    assert values_of(server, name) == sent


async def test_each_call_gets_its_own_context_key_and_trace(serve, connect):
    headers = {"X-User": "{context.user}", "idempotency-key": "fixed", "Traceparent": "fixed"}
    client, names = connect((server := await serve()).url, headers=headers), [name.lower() for name in headers]
    await client.result(context={"user": "a"}, key="k", trace={"traceparent": "t"})
    assert [values_of(server, name) for name in names] == [["a"], ["k"], ["t"]]
    await client.result(context={"user": "b"})
    assert [values_of(server, name) for name in names] == [["b"], ["fixed"], ["fixed"]]


@pytest.mark.parametrize(
    "headers", [{"X-A": "a\r\nX-B: b"}, {"X-A": "a\nb"}, {"X-A": "\0"}, {"X-A: a\r\nX-B": "b"}, {"Tracestate": "\r"}]
)
async def test_a_header_cannot_become_two(serve, connect, headers):
    with pytest.raises(Refused):
        connect((await serve()).url).backend._sender.prepare(Request("GET", "/", headers=headers), {})


async def test_a_path_cannot_end_the_request_line(serve, connect):
    sender = connect((server := await serve()).url).backend._sender
    await sender.prepare(Request("GET", "/a b\r\né"), {})(Attempt(1, WRITE, None, {}))
    assert lines_of(server)[0] == "GET /a%20b%0D%0A%C3%A9 HTTP/1.1"


@pytest.mark.parametrize(
    ("base", "path", "target"),
    [
        ("", "", "/"),
        ("/", "/a", "/a"),
        ("/v1", "", "/v1"),
        ("/v1/", "", "/v1/"),
        ("/süß/a%2Fb/?key=a%26b#top", "/c", "/s%C3%BC%C3%9F/a%2Fb/c?key=a%26b"),
    ],
)
async def test_the_base_url_leads_the_target(serve, connect, base, path, target):
    server = await serve()
    await connect(server.url + base, tools={"post": {"path": path}}).result()
    assert lines_of(server)[0] == f"POST {target} HTTP/1.1"


async def test_a_host_in_another_script(serve, connect, dns):
    server, dns.hosts["xn--bcher-kva.test"] = await serve(), ["127.0.0.1"]
    await connect(f"http://Bücher.test:{server.port}").result()
    assert values_of(server, "host") == [f"xn--bcher-kva.test:{server.port}"]


@pytest.mark.parametrize(
    ("user", "sent"), [("u:p%40", "dTpwQA=="), ("u", "dTo="), ("u:é", "dTrp"), ("u:日", "dTrml6U=")]
)
async def test_a_password_in_the_url(serve, connect, user, sent):
    server = await serve()
    await connect(server.url.replace("//", f"//{user}@")).result()
    assert values_of(server, "authorization") == [f"Basic {sent}"]
