"""Configuration files, and the commands that read them."""

import os
import subprocess
import sys
import textwrap

import pytest

from callgate.config import ConfigError, load_config
from callgate.registry import Registry


def write(folder, text, name="callgate.yaml"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return path


def shop(tools=None, **section):
    """A `backends:` section with one HTTP backend, which nothing here calls."""
    return {"shop": {"type": "http", "base_url": "http://127.0.0.1:9", "tools": tools or {"tool": {}}, **section}}


def registry_of(tools=None, *, top=None, **section):
    return Registry(load_config({"backends": shop(tools, **section), **(top or {})}))


def faults_of(source):
    """What would stop start-up."""
    with pytest.raises(ConfigError) as raised:
        Registry(load_config(source))
    return raised.value.faults


def command(*arguments):
    return [sys.executable, "-m", "callgate", *map(str, arguments)]


def run(*arguments, env=None, **options):
    """A real `callgate` process. Whatever it is given, it must show no traceback."""
    env = os.environ | (env or {})
    ended = subprocess.run(command(*arguments), env=env, capture_output=True, text=True, timeout=100, **options)
    assert "Traceback" not in ended.stdout + ended.stderr
    return ended
