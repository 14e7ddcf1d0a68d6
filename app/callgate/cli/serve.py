"""`callgate serve`: one worker in this process, or several that it supervises."""

import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import structlog
from prometheus_client.multiprocess import mark_process_dead

from callgate.api.auth import is_loopback
from callgate.api.server import Worker
from callgate.config import Config, ConfigError, load_config
from callgate.registry import Registry
from callgate.telemetry.logs import adopt_library_logs, set_up_logging
from callgate.telemetry.metrics import SHARED_FOLDER

_BAD_CONFIGURATION = 78  # EX_CONFIG
_RESTART_PAUSE_S = 0.5
_OPEN_FILES = 65_536

log = structlog.get_logger()


def serve(path: Path, host: str, port: int, workers: int, *, no_auth: bool) -> int:
    """Returns the exit status. Raises `ConfigError`."""
    config = load_config(path)
    if workers > 1 and not config.has_redis:
        cause = "is not set, and without Redis workers would not share keys, breakers or limits"
        raise config.source.error(("redis_url",), f"{cause}. Set it, or leave out --workers")
    if not (config.clients or no_auth or is_loopback(host)):
        cause = f"is not set, so anyone who can reach {host} could run the tools"
        raise config.source.error(("clients",), f"{cause}. Add clients with keys, or pass --no-auth")
    _allow_many_connections()
    with _listen(host, port) as listener:
        if workers == 1:
            _run_worker(config, listener)
            return 0
        Registry(config)  # so that a fault in it is reported once, not by each worker
        set_up_logging(config)
        with tempfile.TemporaryDirectory(prefix="callgate-metrics-") as folder:
            os.environ[SHARED_FOLDER] = folder
            return _Supervisor(path, listener).run(workers)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise ConfigError([f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port"]) from None


def _allow_many_connections() -> None:
    """Each running attempt holds a file descriptor, and the usual soft limit is far below `max_open_calls`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _run_worker(config: Config, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    store = "redis" if config.has_redis else "embedded"
    adopt_library_logs(config)
    Worker(config, lambda: log.info("serve.ready", url=url, store=store, pid=os.getpid())).run([listener])


def _run_child(path: Path, listener: socket.socket) -> None:
    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        _run_worker(load_config(path), listener)
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_CONFIGURATION)


class _Supervisor:
    """Replaces a worker that dies, and passes on the signal to stop."""

    def __init__(self, path: Path, listener: socket.socket) -> None:
        self._arguments = path, listener
        self._children: dict[int, BaseProcess] = {}
        self._is_stopping = False

    def run(self, count: int) -> int:
        status = 0
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: self._stop())
        for _ in range(count):
            self._start_child()
        while self._children:
            ended = wait(self._children)
            for child in [self._children.pop(sentinel) for sentinel in list(self._children) if sentinel in ended]:
                child.join()
                mark_process_dead(child.pid)  # type: ignore[no-untyped-call]
                if child.exitcode == _BAD_CONFIGURATION:
                    status = 1
                    self._stop()
                elif not self._is_stopping:
                    log.error("serve.worker_died", pid=child.pid, exit_code=child.exitcode)
                    time.sleep(_RESTART_PAUSE_S)
                    self._start_child()
        return status

    def _start_child(self) -> None:
        child = multiprocessing.get_context("spawn").Process(target=_run_child, args=self._arguments)
        child.start()
        self._children[child.sentinel] = child
        if self._is_stopping:
            child.terminate()

    def _stop(self) -> None:
        self._is_stopping = True
        for child in self._children.values():
            child.terminate()
