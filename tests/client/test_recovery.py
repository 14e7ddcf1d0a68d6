"""The client behind a balancer, while connections are cut and workers drain or die."""

import asyncio

import pytest

import callgate
from tests.client.conftest import TOOLS
from tests.formats.providers import stream
from tests.support.gateways import call
from tests.support.system import free_port


class Balancer:
    """Sends each new connection to the next of `gateways`, and all after those to the last."""

    def __init__(self, *gateways):
        self.ports = [int(gateway.url.rpartition(":")[2]) for gateway in gateways]
        self.sent = b""
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self, *next_gateways):
        self.ports = Balancer(*next_gateways).ports or self.ports
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, reader, writer):
        port = self.ports.pop(0) if len(self.ports) > 1 else self.ports[0]
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        self._writers += writer, requests
        await asyncio.gather(
            self._pipe(reader, requests, note=True), self._pipe(answers, writer), return_exceptions=True
        )

    async def _pipe(self, reader, writer, note=False):
        try:
            while data := await reader.read(65536):
                self.sent += data * note
                writer.write(data)
        finally:
            writer.close()


@pytest.fixture
def balance(stack):
    return lambda *gateways: stack.enter_async_context(Balancer(*gateways))


@pytest.fixture
async def pair(start, backend, on_redis):
    return [await start(backends=backend.config(TOOLS), **on_redis) for _ in range(2)]


@pytest.mark.parametrize(("resumable", "posts"), [(True, 1), (False, 2)])
async def test_a_dropped_stream_gives_each_result_once(pair, backend, balance, connect, resumable, posts):
    balancer = await balance(*pair)
    batch = await connect(balancer.url).batch([call("a"), call("b", "write", "hold")], resumable=resumable)
    seen = []
    async for result in batch:
        seen.append((result.id, result.ok))
        if result.id == "a":
            await backend.reached("b")
            balancer.cut()
            backend.release()
    assert (seen, backend.count()) == ([("a", True), ("b", True)], 2)
    assert balancer.sent.count(b"POST /v1/batches ") == posts
    assert (b"Last-Event-ID: 1\r\n" in balancer.sent) == resumable


async def test_a_503_is_sent_again_until_patience_ends(gateway, backend, connect):
    dispatcher = gateway.parts.dispatcher
    dispatcher.is_draining = True
    with pytest.raises(callgate.GatewayUnreachable, match="503: This worker is shutting down"):
        await connect(patience_s=0).call("write")

    def refuse_once(*request):
        del dispatcher.check_room
        try:
            dispatcher.check_room(*request)
        finally:
            dispatcher.is_draining = False

    dispatcher.check_room = refuse_once
    turn = await connect().turn("gemini", iter(stream("gemini", ("w", "write", {}))))
    assert ([result.ok for result in turn.results], backend.count()) == ([True], 1)


CALLS = [
    call("ended"),
    call("refused", "write", [400, "ok"]),
    call("in flight", "write", "hold"),
    call("reading", "read", ["hold", "ok"]),
    call("not begun", depends_on=["reading"]),
]


async def outlast(batch, backend, lose_the_worker):
    seen = []
    async for result in batch:
        seen.append((result.id, result.error.kind if result.error else "ok"))
        if len(seen) == 2:
            await backend.reached(times=4)
            await lose_the_worker()
    kinds = "ok", "tool_error", "outcome_unknown", "ok", "ok"
    assert sorted(seen) == sorted(zip([it["id"] for it in CALLS], kinds, strict=True))
    assert [backend.count(it["id"]) for it in CALLS] == [1, 1, 1, 2, 1]


async def test_a_killed_workers_batch_is_finished_on_another(start, start_process, on_redis, backend, balance, connect):
    config = {"backends": backend.config(TOOLS), "lease_ms": 600, **on_redis}
    doomed = await start_process(**config)
    balancer = await balance(doomed, await start(**config))

    async def kill():
        doomed.kill()

    await outlast(await connect(balancer.url).batch(CALLS), backend, kill)


async def test_a_drained_workers_batch_is_finished_on_another(start, on_redis, backend, balance, connect):
    first, second = [await start(backends=backend.config(TOOLS), lease_ms=600, **on_redis) for _ in range(2)]
    balancer = await balance(first, second)

    async def drain():
        await first.parts.dispatcher.drain(0)
        balancer.cut()

    await outlast(await connect(balancer.url).batch(CALLS), backend, drain)


async def test_a_turn_outlasts_its_worker(start, start_process, on_redis, backend, balance, connect):
    config = {"backends": backend.config(TOOLS), "lease_ms": 600, **on_redis}
    doomed = await start_process(**config)
    balancer = await balance(doomed, await start(**config))
    events = stream("gemini", ("w", "write", {"tag": "w", "script": "hold"}), ("r", "read", {"script": ["hold", "ok"]}))
    running = asyncio.create_task(connect(balancer.url).turn("gemini", iter(events)))
    await backend.reached(times=2)
    doomed.kill()
    turn = await running
    assert [(result.id, result.error.kind) for result in turn.uncertain] == [("w", "outcome_unknown")]
    assert (turn.results[1].ok, len(turn.messages[-1]["parts"]), backend.count("w")) == (True, 2, 1)


async def test_a_resent_write_that_cannot_reach_its_key_may_have_run(pair, start, backend, balance, connect):
    storeless = await start(backends=backend.config(TOOLS), redis_url=f"redis://127.0.0.1:{free_port()}")
    balancer = await balance(pair[0], storeless)
    batch = await connect(balancer.url).batch([call("a", "write", "hold")], resumable=False)
    await backend.reached("a")
    balancer.cut()
    (result,) = await batch.wait()
    assert (result.error.kind, result.error.may_have_run, backend.count()) == ("transient", True, 1)


async def test_a_turn_whose_upload_is_cut_is_sent_again_from_its_start(pair, backend, balance, connect):
    balancer, loop, shown = await balance(*pair), asyncio.get_running_loop(), []
    events = stream("anthropic", ("r", "read", {"tag": "r"}), ("w", "write", {"tag": "w"}))

    async def cut():
        await backend.reached("r")
        balancer.cut()

    def model():
        yield from events[:-4]
        asyncio.run_coroutine_threadsafe(cut(), loop).result()
        yield from events[-4:]

    turn = await connect(balancer.url).turn("anthropic", model(), on_event=shown.append)
    assert [(result.ok, result.replayed) for result in turn.results] == [(True, True), (True, False)]
    assert (backend.tags, shown, turn.error) == (["r", "w"], events, None)
