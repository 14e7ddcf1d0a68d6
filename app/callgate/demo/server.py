"""A real `callgate serve --demo`, for as long as the tour lasts."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait

from callgate.terminal.text import CommandError

_START_S = 60
_SETTINGS = ("CALLGATE_", "OTEL_", "PROMETHEUS_")
"""Variables that are meant for the user's own gateway. The tour must not write to that one's Redis, say."""


@contextlib.contextmanager
def demo_gateway() -> Iterator[str]:
    """Start the gateway, and give its URL. Raises `CommandError`."""
    command = [sys.executable, "-P", "-m", "callgate", "serve", "--demo", "--port", "0"]
    env = {name: value for name, value in os.environ.items() if not name.upper().startswith(_SETTINGS)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        ready: Future[str] = Future()
        reader = threading.Thread(target=_read_log, args=(process.stdout, ready))
        reader.start()
        try:
            if not wait([ready], _START_S).done:
                raise CommandError(f"The demo's gateway did not start within {_START_S} s")
            yield ready.result()
        finally:
            process.kill()
            reader.join()


def _read_log(log: Iterable[bytes], ready: Future[str]) -> None:
    """Find the URL in the log, and go on reading to its end, since a full pipe would stall the gateway."""
    line = b"it wrote nothing"
    for line in log:
        if b'"serve.ready"' in line:
            ready.set_result(json.loads(line)["url"])
    if not ready.done():
        ready.set_exception(CommandError(f"The demo's gateway did not start: {line.decode(errors='replace').strip()}"))
