"""A Python backend's `lifespan`. This module is also the backend's."""

import asyncio
import contextlib

import pytest
from structlog.testing import capture_logs

from callgate import CallContext
from callgate.backends.python import lifespan as lifespans
from callgate.config import ConfigError, load_config
from callgate.registry import Registry
from tests.support.system import eventually

events, faults = [], []
CALL = {"id": "a", "name": "use", "arguments": {}, "idempotency_key": "k"}


@contextlib.asynccontextmanager
async def lifespan():
    if faults:
        raise faults[0]
    events.append("entered")
    yield "pool"
    events.append("left")


async def with_background_work():
    async def work():
        await eventually(lambda: faults)
        raise faults.pop()

    async with asyncio.TaskGroup() as group:
        task = group.create_task(work())
        events.append("entered")
        yield len(events)
        task.cancel()


async def hanging():
    events.append("trying")
    await asyncio.Future()
    yield


async def never_leaving():
    yield
    await asyncio.Future()


@contextlib.contextmanager
def not_async():
    yield


async def with_parameter(app):
    yield


def use(ctx: CallContext):
    events.append("used")
    return {"state": ctx.state, "key": ctx.idempotency_key}


def backends(name="lifespan"):
    return {"own": {"type": "python", "module": __name__, "lifespan": name, "max_attempts": 1, "tools": {"use": None}}}


@pytest.fixture(autouse=True)
def _reset():
    events.clear()
    faults.clear()


@pytest.fixture
def load(stack):
    async def load(name="lifespan"):
        registry = Registry(load_config({"backends": backends(name)}))
        stack.push_async_callback(registry.close)
        await registry.start()
        return registry.backends["own"]

    return load


async def test_it_is_entered_once_and_left_at_the_end(start, stack):
    gateway = await start(backends=backends())
    answer = await gateway.one(CALL)
    await gateway.one(CALL | {"idempotency_key": "other"})
    await stack.aclose()
    assert answer["result"] == {"state": "pool", "key": answer["key_digest"]}
    assert events == ["entered", "used", "used", "left"]


async def test_while_it_fails_calls_have_not_run_and_it_is_tried_again(start):
    faults.append(OSError("password=hunter2"))
    gateway = await start(backends=backends())
    error = (await gateway.one(CALL))["error"]
    assert (error["kind"], error["may_have_run"], events) == ("transient", False, [])
    assert "The lifespan failed with OSError." in (await gateway.http.get("/v1/status")).text
    faults.clear()
    await eventually(lambda: events)
    assert (await gateway.one(CALL))["result"]["state"] == "pool"


@pytest.mark.parametrize("fault", [OSError, SystemExit, asyncio.CancelledError])
async def test_a_failure_is_logged_with_its_stack_and_without_its_text(load, fault):
    faults.append(fault("hunter2"))
    with capture_logs() as lines:
        backend = await load()
    assert backend.problem == f"The lifespan failed with {fault.__name__}."
    assert "in lifespan" in lines[0]["cause"]
    assert "hunter2" not in str(lines)
    faults.clear()
    await eventually(lambda: not backend.problem)


async def test_one_that_fails_later_is_entered_again(start):
    gateway = await start(backends=backends("with_background_work"))
    faults.append(OSError())
    await eventually(lambda: events == ["entered"] * 2)
    assert (await gateway.one(CALL))["result"]["state"] == 2


async def test_one_that_hangs_does_not_hold_up_the_start_and_is_tried_again(load, monkeypatch):
    monkeypatch.setattr(lifespans, "FIRST_TRY_S", 0)
    monkeypatch.setattr(lifespans, "ENTER_S", 0.05)
    backend = await load("hanging")
    assert backend.problem == "The lifespan has not finished starting."
    await eventually(lambda: len(events) > 1)
    assert backend.problem == "The lifespan failed with TimeoutError."


async def test_one_that_does_not_leave_is_cancelled(load, monkeypatch):
    monkeypatch.setattr(lifespans, "EXIT_S", 0.05)
    await (await load("never_leaving")).close()
    assert "lifespan-own" not in [task.get_name() for task in asyncio.all_tasks()]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "is not a function"), ("not_async", "asynccontextmanager"), ("with_parameter", "without arguments")],
)
def test_one_of_the_wrong_kind_stops_start_up(name, cause):
    with pytest.raises(ConfigError, match=rf"backends\.own\.lifespan: .*{cause}"):
        Registry(load_config({"backends": backends(name)}))
