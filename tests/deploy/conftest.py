import asyncio
import contextlib
import socket

import pytest

from tests.support.system import eventually


@pytest.fixture
def deploy(pytestconfig):
    return pytestconfig.rootpath / "deploy"


@pytest.fixture
def serve(stack):
    """`await serve(port, *command)` runs a program until the test ends, and returns once it listens."""

    @contextlib.asynccontextmanager
    async def running(command):
        process = await asyncio.create_subprocess_exec(*map(str, command))
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def serve(port, *command):
        process = await stack.enter_async_context(running(command))
        await eventually(lambda: process.returncode is not None or _listens(port))
        assert process.returncode is None
        return process

    return serve


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
