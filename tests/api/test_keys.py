"""/v1/keys/{key_digest}: settling an uncertain write."""

import json

import pytest

from callgate.api.key_shapes import KeyContents
from tests.support.gateways import call
from tests.support.system import eventually


@pytest.fixture
async def gateway(start, backend, on_each_store):
    return await start(backends=backend.config(), **on_each_store)


async def test_a_key_shows_its_result_unchanged(gateway, backend):
    answer = {"charge": 2**64 + 1, "note": "日本語"}
    await gateway.one(call("a", "write", {"body": json.dumps(answer)}, key="order-7"))
    digest = backend.hits[0].headers["Idempotency-Key"]

    key = (await gateway.http.get(f"/v1/keys/{digest}")).json()
    assert key.items() >= {"key_digest": digest, "state": "ended", "status": "ok", "result": answer}.items()
    held = KeyContents.model_validate(key, extra="forbid")
    assert held.claimed_at <= held.ended_at
    assert 86_000_000 < held.expires_in_ms <= 86_400_000


async def test_an_uncertain_write_runs_again_only_once_it_is_freed(gateway, backend, capsys):
    refund = call("refund", "write", [502, "ok"], key="order-7")
    digest = (await gateway.one(refund))["key_digest"]
    key = (await gateway.http.get(f"/v1/keys/{digest}")).json()
    assert (key["status"], key["error"]["http_status"], key["error"]["may_have_run"]) == ("error", 502, True)
    assert "result" not in key
    assert (await gateway.one(refund))["replayed"]

    assert (await gateway.http.delete(f"/v1/keys/{digest}")).status_code == 204
    assert (await gateway.one(refund)).items() >= {"status": "ok", "replayed": False}.items()
    assert backend.count() == 2
    assert any("keys.freed" in line and digest in line for line in capsys.readouterr().err.splitlines())


async def test_a_running_key_cannot_be_freed(gateway, backend):
    stream = await gateway.stream(call("a", "write", "hold", key="k"))
    await backend.reached("a")
    path = f"/v1/keys/{backend.hits[0].headers['Idempotency-Key']}"
    assert (await gateway.http.delete(path)).status_code == 409
    assert (await gateway.http.get(path)).json().items() >= {"state": "running", "status": None}.items()
    backend.release()
    await stream.rest()
    assert (await gateway.http.get(path)).json()["status"] == "ok"


async def test_the_write_of_a_killed_worker_is_listed_and_can_be_freed(start, start_process, backend, on_redis):
    config = {"backends": backend.config(), "lease_ms": 300, **on_redis}
    doomed, other = await start_process(**config), await start(**config)
    write = call("a", "write", ["hold", "ok"], key="k")
    await doomed.stream(write)
    await backend.reached("a")
    doomed.kill()

    async def status_once_noticed():
        status = (await other.http.get("/v1/status")).json()
        return status["uncertain_writes"] and all(it["state"] == "lost" for it in status["batches"]) and status

    (key,) = (await eventually(status_once_noticed))["uncertain_writes"]
    assert key["state"] == "lapsed"
    assert (await other.http.delete(f"/v1/keys/{key['key_digest']}")).status_code == 204
    assert (await other.one(write))["status"] == "ok"


@pytest.mark.parametrize("method", ["GET", "DELETE"])
@pytest.mark.parametrize(
    ("digest", "cause"), [("0" * 64, "is free"), ("order-7", "64 hex"), ("0" * 64 + "%0A", "64 hex"), ("{}", "64 hex")]
)
async def test_a_key_that_holds_nothing_is_a_404(start, method, digest, cause):
    response = await (await start()).http.request(method, f"/v1/keys/{digest}")
    assert response.status_code == 404
    assert cause in response.json()["detail"]
