"""An MCP server that wants a token with every request, in both revisions of the protocol."""

import pytest
from aiohttp import web
from mcp import types
from starlette.datastructures import Headers
from starlette.responses import Response

from tests.backends.mcp.test_http import Remote
from tests.oauth.servers import token
from tests.support.gateways import call
from tests.support.system import eventually


class Guarded(Remote):
    def __init__(self, is_legacy, issuer):
        super().__init__(is_legacy)
        self.rejected = []
        self._issuer = issuer

    async def _front(self, scope, receive, send):
        if self._issuer.accepts(headers := Headers(scope=scope)):
            return await super()._front(scope, receive, send)
        self.rejected.append(headers.get("Authorization"))
        return await Response(status_code=401)(scope, receive, send)

    async def _call(self, context, params):
        if "echo" not in params.arguments:
            return await super()._call(context, params)
        await context.session.report_progress(1, message=self.calls[-1]["Authorization"])
        return types.CallToolResult(content=[types.TextContent(text=self.calls[-1]["Authorization"])], is_error=True)


@pytest.fixture(params=["modern", "legacy"])
async def remote(request, stack, issuer):
    remote = Guarded(request.param == "legacy", issuer)
    await remote.start()
    stack.push_async_callback(remote.stop)
    return remote


@pytest.fixture
def connect(start, remote, issuer):
    section = {"type": "mcp", "url": remote.url, "auth": issuer.auth(), "max_attempts": 1, "breaker": {"failures": 1}}
    return lambda: start(backends={"it": section})


async def test_a_rejected_call_runs_once_with_a_new_token(connect, remote, issuer):
    gateway = await connect()
    assert (await gateway.one(call("a", "do")))["result"] == ("2025-11-25" if remote.is_legacy else "2026-07-28")
    assert remote.rejected == []
    remote.instead = Response(status_code=401)
    result = await gateway.one(call("b", "do", key="k"))
    assert (result["status"], result["attempts"]) == ("ok", 2)
    assert [it["Authorization"] for it in remote.calls] == [f"Bearer {token(number)}" for number in (1, 1, 2)]


async def test_a_rejected_handshake_is_repeated_with_a_new_token(connect, remote, issuer):
    issuer.answer = lambda _: web.json_response({"access_token": "revoked"}) if len(issuer.requests) == 1 else None
    gateway = await connect()
    assert ((await gateway.one(call("a", "do")))["status"], remote.rejected) == ("ok", ["Bearer revoked"])


async def test_tools_are_listed_once_the_endpoint_is_up(connect, remote, issuer):
    issuer.fail()
    registry = (await connect()).parts.registry
    assert (registry.backends["it"].problem, registry.tools) == ("The backend's token endpoint answered HTTP 503.", {})
    issuer.answer = None
    await eventually(lambda: registry.tools)
    assert (registry.backends["it"].problem, remote.rejected) == (None, [])


async def test_without_a_token_a_call_is_not_run(connect, remote, issuer):
    gateway = await connect()
    issuer.valid.clear()
    issuer.fail()
    for _ in range(2):
        error = (await gateway.one(call("a", "do", key="k")))["error"]
        assert (error["kind"], error["may_have_run"], remote.calls) == ("transient", False, [])


async def test_an_echoed_token_is_in_no_event(connect):
    calls = [call("a", "do", arguments={"echo": True})]
    events = (await (await connect()).http.post("/v1/batches", json={"calls": calls, "progress": True})).text
    assert (events.count('"message":"'), events.count("Bearer [redacted]"), token(1) in events) == (2, 2, False)
    assert '"content"' not in events  # the blocks that repeat a masked message are left out
