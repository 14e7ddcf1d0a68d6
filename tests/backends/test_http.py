"""What goes on the wire to an `http` backend, and how its answer is read."""

import pytest

from tests.support.gateways import call

TOOLS = {
    "get": {"method": "GET", "path": "/orders/{id}/lines"},
    "post": {"path": "/orders/{id}"},
    "find": {"method": "GET", "path": "/orders?filter=owner:{owner}"},
    "form": {"encoding": "form"},
    "write": {},
}


@pytest.fixture
async def gateway(start, backend):
    return await start(backends=backend.config(TOOLS, query={"v": "2"}))


async def send(gateway, name, arguments):
    return await gateway.one({"id": "a", "name": name, "arguments": arguments})


@pytest.mark.parametrize(
    ("name", "arguments", "target", "body"),
    [
        ("get", {"id": "../a b?#%2F日"}, "/orders/..%2Fa%20b%3F%23%252F%E6%97%A5/lines?v=2", b""),
        ("get", {"id": 7.0, "q": ["a&b", True], "no": None, "v": 1}, "/orders/7/lines?q=a%26b&q=true&v=2", b""),
        ("post", {"id": 2**64 + 1, "note": "é"}, "/orders/18446744073709551617?v=2", '{"note":"é"}'.encode()),
        ("find", {"owner": "a&b"}, "/orders?filter=owner%3Aa%26b&v=2", b""),
        ("form", {"a": {"b": [1, "x y"]}}, "/form?v=2", b"a%5Bb%5D%5B0%5D=1&a%5Bb%5D%5B1%5D=x%20y"),
    ],
)
async def test_arguments_stay_data(gateway, backend, name, arguments, target, body):
    await send(gateway, name, arguments)
    assert [(hit.target, hit.body) for hit in backend.hits] == [(target, body)]


@pytest.mark.parametrize("arguments", [{}, {"id": ""}, {"id": "."}, {"id": ".."}, {"id": None}])
async def test_a_path_value_that_would_change_the_path_is_schema(gateway, backend, arguments):
    assert (await send(gateway, "get", arguments))["error"]["kind"] == "schema"
    assert backend.count() == 0


@pytest.mark.parametrize(
    ("step", "result"),
    [
        ({"body": '\ufeff{"a":\r\n1}', "type": "application/vnd.api+json"}, {"a": 1}),
        ({"body": '{"a": 1}', "type": "text/plain"}, '{"a": 1}'),
        ({"body": "日本語\n", "type": "text/html; charset=utf-8"}, "日本語\n"),
        ({"body": "", "status": 204}, None),
        ({"body": "1", "headers": {"Content-Security-Policy": "a" * 20_000}}, 1),
    ],
)
async def test_an_answer_is_json_text_or_null(gateway, step, result):
    assert (await gateway.one(call("a", "write", step)))["result"] == result


async def test_a_backend_gets_no_cookie_and_only_the_callers_trace(start, backend):
    gateway = await start(backends=backend.config(base_url=backend.url.replace("127.0.0.1", "localhost")))
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "k=v"}
    private = {"Cookie": "a=b", "Authorization": "Bearer x", "X-Other": "1", "Callgate-Context": "{}"}
    calls = call("a", "write", {"headers": {"Set-Cookie": "c=d"}}), call("b")
    await gateway.batch(*calls, headers=trace | private, max_concurrency=1)
    assert {name: backend.hits[1].headers.get(name) for name in trace | private} == trace | dict.fromkeys(private)


@pytest.mark.parametrize("arguments", [{}, {"owner": None}])
async def test_a_value_in_a_paths_query_is_required(gateway, backend, arguments):
    assert (await send(gateway, "find", arguments))["error"]["kind"] == "schema"
    assert backend.count() == 0


@pytest.mark.parametrize("charset", ["utf-7", "idna", "unknown"])
async def test_a_refusal_stands_whatever_its_words_are(gateway, charset):
    step = {"status": 400, "body": "+2D0-", "type": f"text/plain; charset={charset}"}
    error = (await gateway.one(call("a", "write", step)))["error"]
    assert (error["kind"], error["may_have_run"]) == ("tool_error", False)


@pytest.mark.parametrize(("headers", "sent"), [({}, "Basic dTpw"), ({"authorization": "Bearer t"}, "Bearer t")])
async def test_a_header_wins_over_a_password_in_the_url(start, backend, headers, sent):
    gateway = await start(backends=backend.config(base_url=backend.url.replace("//", "//u:p@"), headers=headers))
    await gateway.one(call("a"))
    assert backend.hits[0].headers["Authorization"] == sent


@pytest.mark.parametrize(
    "draft", ["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"]
)
async def test_a_format_is_left_to_the_backend_in_every_draft(start, backend, draft):
    schema = {"$schema": draft, "properties": {"since": {"type": "string", "format": "date-time"}}}
    gateway = await start(backends=backend.config({"write": {"input_schema": schema}}))
    assert (await send(gateway, "write", {"since": "2024-01-01"}))["status"] == "ok"
