"""A bad request gets a problem document that names the field, and nothing runs."""

import asyncio
import json

import pytest

from callgate.api.schemas import ProblemDocument
from tests.support.gateways import call

GOOD = call("good")


@pytest.fixture
async def gateway(start, backend):
    yield await start(backends=backend.config(), limits={"max_calls": 3, "max_body_bytes": 5000, "upload_idle_ms": 500})
    assert set(backend.tags) <= {"runs"}


def refusal(response):
    assert response.headers["Content-Type"] == "application/problem+json"
    problem = ProblemDocument.model_validate(response.json(), extra="forbid")
    assert problem.status == response.status_code
    return problem.status, problem.detail


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ([GOOD], "body: must be a JSON object"),
        ({}, "calls: is missing"),
        ({"calls": GOOD}, "calls: must be a valid list"),
        ({"calls": [GOOD], "max_concurency": 2}, "max_concurency: is not a known field"),
        ({"calls": [GOOD, {"id": "b"}]}, "calls[1].name: is missing"),
        ({"calls": [GOOD, {"id": 7, "name": "read"}]}, "calls[1].id: must be a valid string"),
        ({"calls": [GOOD, GOOD]}, "calls[1].id: 'good' is a duplicate of calls[0].id"),
        ({"calls": [GOOD | {"args": {}}]}, "calls[0].args: is not a known field"),
        ({"calls": [GOOD | {"idempotency_key": ""}]}, "calls[0].idempotency_key"),
        ({"calls": [GOOD | {"timeout_ms": 3_600_001}]}, "calls[0].timeout_ms: is over the limit of 3600000"),
        ({"calls": [GOOD], "max_concurrency": 257}, "max_concurrency: is over the limit of 256"),
        ({"calls": [GOOD], "max_concurrency": 0}, "max_concurrency: must be greater"),
        ({"calls": [GOOD], "budget": 1.5}, "budget: must be a valid integer"),
        ({"calls": [GOOD], "budget": True}, "budget: must be a valid integer"),
        ({"calls": [GOOD], "deadline_ms": 10**400}, "deadline_ms: must be less"),
        ({"calls": [GOOD, call("b", depends_on=["c"])]}, "'b' depends on 'c'"),
        ({"calls": [GOOD, call("b", arguments={"x": {"$result": "b"}})]}, "cycle: 'b' -> 'b'"),
    ],
)
async def test_wrong_shape(gateway, body, words):
    status, detail = refusal(await gateway.http.post("/v1/batches", json=body))
    assert status == 422
    assert words in detail
    assert gateway.parts.dispatcher.load.total == 0


@pytest.mark.parametrize(
    "body",
    [b"", b'{"calls": [', b'{"calls": [], "budget": NaN}', b'{"calls": [], "calls": []}', b'"\xff"', b"[" * 4000],
    ids=["empty", "cut", "nan", "repeated-member", "not-utf-8", "deep"],
)
async def test_unreadable_json(gateway, body):
    status, detail = refusal(await gateway.http.post("/v1/batches", content=body))
    assert status == 400
    assert "line 1" in detail


async def test_a_body_is_json_whatever_its_type_says(gateway):
    body = json.dumps({"calls": [call("runs")]}, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
    assert (await gateway.http.post("/v1/batches", content=body, headers=headers)).json()["succeeded"] == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ([("Callgate-Context", "user=u7")], 400),
        ([("Callgate-Context", '{"user": 7}')], 422),
        ([("Callgate-Context", "{}"), ("Callgate-Context", "{}")], 422),
        ([("Idempotency-Key", "")], 422),
        ([("Idempotency-Key", "k" * 9000)], 422),
    ],
)
async def test_bad_header(gateway, headers, status):
    found, detail = refusal(await gateway.http.post("/v1/batches", json={"calls": [GOOD]}, headers=headers))
    assert (found, detail.partition(":")[0]) == (status, headers[0][0])


async def test_an_option_in_the_query_is_not_silently_dropped(gateway):
    assert refusal(await gateway.http.post("/v1/batches?budget=0", json={"calls": [GOOD]}))[0] == 422


async def test_too_many_calls(gateway):
    response = await gateway.http.post("/v1/batches", json={"calls": [call(name) for name in "abcd"]})
    assert refusal(response) == (413, "calls: there are 4, over the limit of 3 (max_calls)")


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: 1000000000\r\n\r\n", b"413"),
        (b"Transfer-Encoding: chunked\r\n\r\nfffff\r\n" + b" " * 6000, b"413"),
        (b"Content-Length: 100\r\n\r\n{", b"408"),
    ],
    ids=["declared", "chunked", "silent"],
)
async def test_a_body_that_never_ends_is_refused_all_the_same(gateway, rest, status):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.http.base_url.port)
    writer.write(b"POST /v1/batches HTTP/1.1\r\nHost: localhost\r\n" + rest)
    assert (await reader.readline()).split()[1] == status
    writer.close()


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2", 404),
        ("/v1/batches", 405),
        ("/v1/batches/{x}", 404),
        (f"/v1/batches/{'0' * 32}", 404),
        ("/v1/tools?format=x", 422),
    ],
)
async def test_other_refusals_have_the_same_form(gateway, path, status):
    assert refusal(await gateway.http.get(path))[0] == status
