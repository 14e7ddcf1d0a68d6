"""Ports, programs, and waiting for what another process does."""

import asyncio
import inspect
import os
import shutil
import socket

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name, package=None):
    """Its path. Where it is missing the test is skipped, except in CI."""
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return path
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"{name} is missing: install it, as with `apt-get install {package or name}`")


async def eventually(check, seconds=30):
    """The first true value of `check`, for a state that sends no signal. The time is only a bound on failure."""
    async with asyncio.timeout(seconds):
        while True:
            value = check()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)
