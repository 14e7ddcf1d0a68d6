"""An imported REST API behind a whole gateway."""

import json

import pytest

KEY = {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}
BODY = {"content": {"application/json": {"schema": {"type": "object"}}}}
PATHS = {"/orders": {"post": {"operationId": "order", "parameters": [KEY], "requestBody": BODY}}}


@pytest.fixture
def shop(start, backend, tmp_path):
    def shop(**policy):
        (spec := tmp_path / "shop.json").write_text(json.dumps({"openapi": "3.1.0", "paths": PATHS}))
        section = {"type": "openapi", "spec": str(spec), "base_url": backend.url, "tools": {"order": policy}}
        return start(backends={"shop": section})

    return shop


def order(**body):
    return {"id": "a", "name": "order", "arguments": {"body": body}}


async def test_a_key_from_the_body_makes_one_order_and_is_sent_along(shop, backend):
    gateway = await shop(key_from=["body.tag"])
    first, again = [await gateway.one(order(tag="7")) for _ in range(2)]
    assert (again["replayed"], again["result"]) == (True, first["result"])
    assert [hit.headers["Idempotency-Key"] for hit in backend.hits] == [first["key_digest"]]


@pytest.mark.parametrize(("policy", "status", "attempts"), [({}, "error", 1), ({"backend_dedupes": True}, "ok", 2)])
async def test_a_declared_key_alone_does_not_make_a_write_repeatable(shop, backend, policy, status, attempts):
    result = await (await shop(**policy)).one(order(script=["drop", "ok"]))
    assert (result["status"], backend.count()) == (status, attempts)
    assert len({hit.headers["Idempotency-Key"] for hit in backend.hits}) == 1
