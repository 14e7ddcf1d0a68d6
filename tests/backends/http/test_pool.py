"""When a request leaves, which connection it takes, and how large ones travel."""

import asyncio
import gc
import socket
import weakref

import pytest

from callgate.backends.base import Withdrawn
from callgate.backends.http import connector
from callgate.backends.http.pool import MAX_AGE_S
from callgate.backends.http.sender import Sender
from callgate.config.policy import Policy
from tests.backends.http.servers import READ, WRITE, ok
from tests.support.system import eventually, free_port

pytestmark = pytest.mark.usefixtures("clock")  # so that no connection expires while a busy machine stalls

LARGE = "a" * 8_000_000


def withdraw():
    raise Withdrawn


def announcing(*headers):
    async def handle(peer):
        while await peer.request():
            peer.writer.write(ok(b"1", *headers))

    return handle


async def never_answer(peer):
    await peer.request()
    await peer.reader.read()


@pytest.fixture
def black_hole(stack):
    """The port of a listener whose queue is full, so that the kernel drops further attempts to connect."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(socket.create_connection(listener.getsockname()))
    return listener.getsockname()[1]


# Sending once


async def test_a_warm_connection_sends_at_once_and_without_a_task(serve, connect):
    client = connect((server := await serve()).url)
    await client.result()
    sending = client.send()
    assert (client.sent, isinstance(sending, asyncio.Task)) == (2, False)
    assert ((await sending).result, len(server.peers)) == (b"2", 1)


async def test_concurrent_calls_each_get_their_own_answer(serve, connect):
    async def echo_path(peer):
        while request := await peer.request():
            await asyncio.sleep(0)
            peer.writer.write(ok(request.split()[1][1:]))

    client = connect((server := await serve(echo_path)).url)
    for _ in range(3):
        assert await asyncio.gather(*(client.result("get", READ, path=n) for n in range(50))) == list(range(50))
    assert len(server.peers) == 50


@pytest.mark.parametrize("tool", ["get", "put", "delete", "post"])
async def test_nothing_is_sent_again_when_a_reused_connection_dies(serve, connect, tool):
    async def die_at_the_second(peer):
        await peer.request()
        peer.writer.write(ok())
        await peer.request()

    client = connect((server := await serve(die_at_the_second)).url)
    await client.result(tool, READ)
    error = await client.error(tool, READ)
    assert (error.kind, error.may_have_run, len(server.requests)) == ("transient", True, 2)


@pytest.mark.parametrize("is_warm", [False, True])
async def test_a_withdrawn_attempt_sends_nothing_and_leaves_the_connection_usable(serve, connect, is_warm):
    client = connect((server := await serve()).url)
    if is_warm:
        await client.result()
    with pytest.raises(Withdrawn):
        await client.send(mark_sent=withdraw)
    assert (await client.result(), len(server.peers)) == (1 + is_warm, 1)


async def test_a_cancel_at_any_turn_sends_only_what_was_marked_sent(serve, connect):
    server, sent = await serve(never_answer), 0
    for turns in range(30):
        sending = (client := connect(server.url)).send()
        for _ in range(turns):
            await asyncio.sleep(0)
        sent += (before := client.sent)
        sending.cancel()
        await asyncio.wait([sending])
        assert (sending.cancelled(), client.sent) == (True, before)
    await eventually(lambda: len(server.requests) == sent and all(peer.ended.is_set() for peer in server.peers))
    assert 0 < sent < 30


async def test_a_cancel_on_a_warm_connection_hangs_up(serve, connect):
    async def answer_once(peer):
        await peer.request()
        peer.writer.write(ok())
        await never_answer(peer)

    client = connect((server := await serve(answer_once)).url)
    await client.result()
    client.send().cancel()
    await server.peers[0].ended.wait()
    assert await client.result() == 1


async def test_closing_ends_a_request_under_way(serve, connect):
    client = connect((server := await serve(never_answer)).url)
    sending = client.send()
    await eventually(lambda: server.requests)
    await client.backend.close()
    assert (await sending).error.may_have_run


async def test_a_bug_in_reading_a_result_reaches_the_caller(serve, connect, monkeypatch):
    monkeypatch.setattr(Sender, "_outcome", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await connect((await serve()).url).send()


async def test_a_finished_request_is_freed_without_the_garbage_collector(serve, connect, stack):
    client = connect((await serve()).url)
    await client.result()
    gc.disable()
    stack.callback(gc.enable)
    reference = weakref.ref(sending := client.send())
    await sending
    del sending
    await asyncio.sleep(0)
    assert reference() is None


# Idle connections


@pytest.mark.parametrize("surplus", [ok(b'"surplus"'), b"H", ok(b"", status=b"408 Request Timeout")])
@pytest.mark.parametrize("is_noticed", [True, False])
async def test_unasked_bytes_close_the_connection(serve, connect, surplus, is_noticed):
    client = connect((server := await serve()).url)
    await client.result()
    with server.peers[0].writer.get_extra_info("socket").dup() as raw:
        raw.sendall(surplus)
    if is_noticed:
        await server.peers[0].ended.wait()
    assert (await client.result(), len(server.peers)) == (2, 2)


async def test_a_close_that_the_loop_has_not_yet_seen_costs_no_write(serve, connect):
    client = connect((server := await serve()).url)
    await client.result()
    with server.peers[0].writer.get_extra_info("socket").dup() as raw:
        raw.shutdown(socket.SHUT_RDWR)
    assert await client.result() == 2


@pytest.mark.parametrize(
    ("keep_alive", "policy", "limit_s"),
    [
        (b"", WRITE, 0.5),
        (b"", READ, 4),
        (b"", Policy(backend_dedupes=True), 4),
        (b"timeout=soon", WRITE, 0.5),
        (b"timeout=1", WRITE, 0.5),
        (b"timeout=2", READ, 1),
        (b"max=99, Timeout=5", WRITE, 4),
        (b"timeout=" + b"9" * 400, WRITE, MAX_AGE_S),
    ],
)
@pytest.mark.parametrize("is_late", [False, True])
async def test_a_connection_is_given_up_before_its_server_may_close_it(
    serve, connect, clock, keep_alive, policy, limit_s, is_late
):
    client = connect((server := await serve(announcing(b"Keep-Alive: " + keep_alive))).url)
    await client.result()
    clock.now += limit_s + (0.01 if is_late else -0.01)
    await client.result("post", policy)
    assert len(server.peers) == 1 + is_late


@pytest.mark.parametrize(("header", "headers"), [(b"Keep-Alive: timeout=0", {}), (b"A: b", {"connection": "close"})])
async def test_either_side_can_turn_reuse_off(serve, connect, header, headers):
    client = connect((server := await serve(announcing(header))).url, headers=headers)
    await client.result()
    await client.result()
    assert len(server.peers) == 2


async def test_an_unused_connection_is_closed(serve, connect, clock, monkeypatch):
    monkeypatch.setattr("callgate.backends.http.pool._SWEEP_S", 0.01)
    await connect((server := await serve()).url).result()
    clock.now += 5
    await server.peers[0].ended.wait()


# Large requests


async def test_a_large_request_waits_for_a_slow_reader(serve, connect):
    may_read = asyncio.Event()

    async def read_late(peer):
        await may_read.wait()
        while request := await peer.request():
            peer.writer.write(ok(b"%d" % len(request.partition(b"\r\n\r\n")[2])))

    client = connect((server := await serve(read_late)).url)
    sending = client.send(text=LARGE * 3)
    (connection,) = await eventually(lambda: client.backend._sender._pool._open)
    await eventually(lambda: connection._is_paused)
    assert connection._transport.get_write_buffer_size() < 1_000_000
    may_read.set()
    assert int((await sending).result) == len(LARGE) * 3 + 11
    assert (await client.result(), len(server.peers)) == (2, 1)


@pytest.mark.parametrize("then", ["waits", "resets"])
async def test_a_refusal_before_the_end_of_the_request_is_read(serve, connect, then):
    async def refuse(peer):
        await peer.head()
        peer.writer.write(ok(b"too long", status=b"413 No"))
        if then == "resets":
            peer.writer.transport.abort()
        await asyncio.Event().wait()

    client = connect((server := await serve(refuse)).url)
    assert [(await client.error(text=LARGE * 2)).http_status for _ in range(2)] == [413, 413]
    assert len(server.peers) == 2


async def test_a_backend_that_accepts_before_it_reads_still_gets_everything(serve, connect):
    received = asyncio.get_running_loop().create_future()

    async def accept_first(peer):
        await peer.head()
        peer.writer.write(ok())
        await has_result.wait()
        received.set_result(len(await peer.reader.read()))

    has_result = asyncio.Event()
    assert await connect((await serve(accept_first)).url).result(text=LARGE * 2) == 1
    has_result.set()
    assert await received == len(LARGE) * 2 + 11


# Connecting


async def test_a_refused_connection_has_not_run_and_marks_the_backend_down(serve, connect):
    client = connect(f"http://127.0.0.1:{(port := free_port())}")
    error = await client.error()
    assert (error.kind, error.may_have_run, client.sent) == ("transient", False, 0)
    assert client.backend.problem == "The last attempt made no connection."
    await serve(port=port)
    assert (await client.result(), client.backend.problem) == (1, None)


async def test_a_connect_has_a_time_limit(connect, black_hole, monkeypatch):
    monkeypatch.setattr(connector, "CONNECT_S", 0.05)
    client = connect(f"http://127.0.0.1:{black_hole}")
    assert ((await client.error()).may_have_run, client.sent) == (False, 0)


@pytest.mark.parametrize(("hung_s", "is_down"), [(0.1, False), (2, True)])
async def test_a_connect_that_hangs_until_it_is_cancelled(connect, black_hole, clock, hung_s, is_down):
    sending = (client := connect(f"http://127.0.0.1:{black_hole}")).send()
    await asyncio.sleep(0)
    clock.now += hung_s
    sending.cancel()
    await asyncio.wait([sending])
    assert (client.sent, bool(client.backend.problem)) == (0, is_down)


async def test_an_ipv6_address(serve, connect):
    try:
        server = await serve(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6")
    await connect(f"http://[::1]:{server.port}").result()
    assert b"\r\nHost: [::1]:%d\r\n" % server.port in server.requests[0]


async def test_the_next_address_is_tried_when_one_refuses_or_hangs(serve, connect, dns, black_hole):
    await serve(host="127.0.0.2", port=black_hole)
    dns.hosts["shop.test"] = ["::1", "127.0.0.1", "127.0.0.2"]
    assert await connect(f"http://shop.test:{black_hole}").result() == 1


async def test_an_unknown_host_has_not_run_and_is_looked_up_again(serve, connect, dns):
    client = connect(f"http://shop.test:{(await serve()).port}")
    assert not (await client.error()).may_have_run
    dns.hosts["shop.test"] = ["127.0.0.1"]
    assert await client.result() == 1


async def test_calls_share_a_lookup_that_outlives_a_cancelled_one(serve, connect, dns):
    dns.hosts["shop.test"] = ["127.0.0.1"]
    client = connect(f"http://shop.test:{(await serve(announcing(b'Connection: close'))).port}")
    first, *others = (client.send() for _ in range(5))
    await asyncio.sleep(0)
    first.cancel()
    assert [outcome.result for outcome in await asyncio.gather(*others)] == [b"1"] * 4
    assert (await client.result(), dns.lookups) == (1, 1)


@pytest.mark.parametrize("old_stays_up", [True, False])
async def test_calls_follow_a_change_in_dns(serve, connect, dns, clock, old_stays_up):
    old = await serve()
    new = await serve(host="127.0.0.2", port=old.port)
    dns.hosts["shop.test"] = ["127.0.0.1"]
    await (client := connect(f"http://shop.test:{old.port}")).result()
    dns.hosts["shop.test"] = ["127.0.0.2"]
    if old_stays_up:
        for _ in range(MAX_AGE_S - 1):  # the connection is never idle for long
            clock.now += 1
            await client.result("get", READ)
        assert new.requests == []
    else:
        await old.__aexit__()
    clock.now += 1
    await client.result("get", READ)
    assert len(new.requests) == 1
