"""What a worker of release 0.1.0 does with each row of the tables in docs/upgrading.md."""

import asyncio
import json
import signal

from callgate.config import load_config
from tests.approvals.people import HELD
from tests.disabling.switch import OFF, disable
from tests.faults.checks import UNKNOWN, fate
from tests.jobs.backend import DONE, JobBackend, export
from tests.support.configs import run, shop
from tests.support.gateways import call
from tests.upgrading.conftest import ROOT
from tests.writes.admin import all_that_is_stored, events
from tests.writes.test_verify import FOUND, VERIFY

NEW_POLICY = {
    "once_per": "tag",
    "approval": True,
    "audit": True,
    "redact": ["pin"],
    "verify": VERIFY,
    "per": {"client": {"rate_limit": "1/h"}},
    "job": {"poll_ms": 10},
    "coerce_arguments": True,
}


def test_it_refuses_to_start_with_a_setting_that_it_does_not_know(old_env, tmp_path):
    oauth = {"type": "oauth2", "token_url": "https://shop.example.com/token", "client_id": "a", "client_secret": "b"}
    config = {"backends": shop({"write": NEW_POLICY}, auth=oauth)}
    load_config(config)
    (path := tmp_path / "callgate.yaml").write_text(json.dumps(config))
    ended = run("serve", "-c", path, "--port", "0", env=old_env)
    assert ended.returncode == 1
    assert [name for name in (*NEW_POLICY, "auth") if f".{name}: is not a key" not in ended.stderr] == []


def test_it_refuses_the_shipped_file_whose_keys_it_would_take_for_plain_text(old_env):
    env = old_env | {"REDIS_PASSWORD": "secret"}
    ended = run("check", "-c", ROOT / "deploy/callgate.yaml", env=env)
    assert (ended.returncode, "keep_alive_s: is not a key" in ended.stdout + ended.stderr) == (1, True)


def test_it_refuses_to_start_with_a_new_flag_or_a_tool_that_takes_its_context(old_env, tmp_path):
    (tmp_path / "mine.py").write_text("import callgate\n\ndef tool(call: callgate.CallContext): ...")
    (path := tmp_path / "callgate.yaml").write_text("backends: {mine: {type: python, module: mine, tools: {tool: {}}}}")
    for flags, unknown in ([], "CallContext"), (["--watch"], "--watch"):
        ended = run("serve", "-c", path, "--port", "0", *flags, env=old_env)
        assert (ended.returncode > 0, unknown in ended.stderr) == (True, True)


async def test_it_takes_a_file_or_a_credential_in_a_value_for_plain_text(start_old, backend):
    headers = {"X-Secret": "${file:/run/secrets/shop}", "X-Token": "{credentials.token}"}
    old = await start_old(backends=backend.config(headers=headers), clients={"agent": {"api_key": "${file:key}"}})
    sent = {"Authorization": "Bearer ${file:key}", "Callgate-Credentials": '{"token": "t"}'}
    assert fate(await old.one(call("a"), headers=sent)) == "ran"
    assert {name: backend.hits[0].headers[name] for name in headers} == headers


async def test_on_its_old_configuration_it_keeps_none_of_the_new_promises(start_old, start, on_redis, backend):
    counted = {"input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}, "max_wait_ms": 0}
    before = dict.fromkeys([*NEW_POLICY, "off"], counted) | {"find": {"read_only": True, "method": "POST"}}
    after = before | {name: counted | {name: value} for name, value in NEW_POLICY.items()}
    old, new = await asyncio.gather(
        start_old(backends=backend.config(before)), start(backends=backend.config(after), **on_redis)
    )

    async def on_new_and_old(tool, script="ok", **arguments):
        results = [await it.one(call(tool, tool, script, key=it.url, arguments=arguments)) for it in (new, old)]
        return [fate(result) for result in results]

    await disable(new, "off")
    assert await on_new_and_old("off") == [OFF, "ran"]
    assert await on_new_and_old("approval") == [HELD, "ran"]
    assert (await on_new_and_old("once_per"), backend.count("once_per")) == (["ran", "ran"], 2)
    assert await on_new_and_old("audit") == ["ran", "ran"]
    assert await events(new, tool="audit") == ["started", "succeeded"]
    assert await on_new_and_old("verify", 502, lookup=[FOUND]) == ["ran", ("transient", True)]
    assert await on_new_and_old("per") == ["ran", "ran"]
    assert await on_new_and_old("coerce_arguments", n="7") == ["ran", ("schema", False)]

    for gateway, pin in (new, "secret-on-new"), (old, "secret-on-old"):
        quoting = {"status": 400, "body": f"{pin} is wrong", "type": "text/plain"}
        await gateway.one(call("a", "redact", quoting, arguments={"pin": pin}))
    stored = await all_that_is_stored(new)
    assert ("secret-on-new" in stored, "secret-on-old" in stored) == (False, True)


async def test_it_submits_no_job_twice_but_takes_its_own_202_for_the_result(start_old, start, on_redis, stack):
    jobs = await stack.enter_async_context(JobBackend())
    before = jobs.config()
    del before["shop"]["tools"]["export"]["job"]
    old, new = await asyncio.gather(start_old(backends=before), start(backends=jobs.config(), **on_redis))
    stream = await new.stream(export())
    await jobs.polled()
    assert fate(await old.one(export())) == UNKNOWN
    jobs.will(DONE)
    key = f"/v1/keys/{(await stream.rest())['a']['key_digest']}"
    assert ((await old.one(export()))["result"], len(jobs.submissions)) == (DONE["body"], 1)

    polls = len(jobs.polls)
    assert [fate(await it.one(export(key="own"))) for it in (old, new)] == ["ran", "replayed"]
    assert len(jobs.polls) == polls

    assert (await old.http.post(f"{key}/resolve", json={"happened": True})).status_code == 404
    assert [(await it.http.delete(key, headers={"If-Match": '"stale"'})).status_code for it in (new, old)] == [412, 204]


async def test_it_refuses_new_fields_and_routes_and_dies_of_a_reload(start_old, backend, stack):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, a child would ignore it
    stack.callback(signal.signal, signal.SIGHUP, inherited)
    old = await start_old(backends=backend.config())
    for body in {"calls": [call("a", skip=True)]}, {"calls": [call("a")], "approval_wait_ms": 1}:
        assert (await old.http.post("/v1/batches", json=body)).status_code == 422
    for route in "GET /v1/approvals", "GET /v1/audit", "GET /v1/keys", "PUT /v1/tools/write/disabled":
        assert (await old.http.request(*route.split())).status_code == 404
    old.signal(signal.SIGHUP)
    assert (await old.exit_status(), backend.count()) == (-signal.SIGHUP, 0)
