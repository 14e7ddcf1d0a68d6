"""`callgate audit`, as a real process."""

import asyncio
import json

import pytest

from tests.support.configs import command, run
from tests.support.gateways import call
from tests.support.system import free_port


@pytest.fixture
async def gateway(start, backend, on_redis):
    gateway = await start(backends=backend.config({"write": {"audit": True}}), **on_redis)
    await gateway.batch(call("a"), call("b", "write", 502), max_concurrency=1)
    return gateway


def told(lines):
    return [(entry["id"], entry["event"]) for entry in map(json.loads, lines)]


async def test_it_takes_the_filters_of_the_route(gateway):
    words = "audit", "--url", gateway.url, "--tool", "write", "arguments.tag=b", "--arguments.script", "502"
    ended = await asyncio.to_thread(run, *words)
    assert told(ended.stdout.splitlines()) == [("b", "uncertain"), ("b", "started")]


async def test_a_follower_resumes_after_the_last_line_and_waits_for_more(gateway):
    words = "audit", "--url", gateway.url, "--follow", "--limit", 3
    first = (await asyncio.to_thread(run, *words, "--cursor", "")).stdout.splitlines()
    resumed = command(*words, "--cursor", json.loads(first[-1])["cursor"])
    follower = await asyncio.create_subprocess_exec(*resumed, stdout=asyncio.subprocess.PIPE)
    fourth = await follower.stdout.readline()
    await gateway.one(call("c"))
    lines = told([*first, fourth, *(await follower.communicate())[0].splitlines()])
    assert sorted(lines[:4]) == [("a", "started"), ("a", "succeeded"), ("b", "started"), ("b", "uncertain")]
    assert lines[4:] == [("c", "started"), ("c", "succeeded")]


async def test_a_fault_is_one_line(gateway):
    for words, cause in (
        (["--url", gateway.url, "order_id=7"], "order_id: is not a known field"),
        (["--url", f"http://127.0.0.1:{free_port()}"], "cannot be reached"),
    ):
        ended = await asyncio.to_thread(run, "audit", *words)
        assert (ended.returncode, cause in ended.stderr, ended.stderr.count("\n")) == (1, True, 1)
