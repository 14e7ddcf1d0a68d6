"""A server's process, and the guarantee that neither it nor its children outlive this one."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

_GRACE_S = 1

# Leads the server's process group, and reads a pipe that only the worker holds. However the worker dies, the kernel
# closes that pipe. It is reaped last, so the group's id cannot pass to another process while it is still signalled.
_WATCHDOG = ("/bin/sh", "-c", f"trap '' TERM; read _; kill -TERM 0; sleep {_GRACE_S}; kill -KILL 0")


class Process:
    """Started with `subprocess`, since uvloop cannot put a child into a process group."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path) -> None:
        """Raises OSError or ValueError."""
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=pipe, stdout=quiet, stderr=quiet, env={}, process_group=0)
        try:
            self.server = subprocess.Popen(
                [_find(command[0], env), *command[1:]],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                bufsize=0,
                env=env,
                cwd=cwd,
                process_group=self._watchdog.pid,
            )
        except BaseException:
            self._end_group()
            raise

    async def exit(self, every_s: float) -> None:
        while self.server.poll() is None:  # noqa: ASYNC110 (the loop does not watch this child)
            await asyncio.sleep(every_s)

    async def stop(self) -> int | None:
        """To be called once its input is closed. Gives its exit status if it needed no signal."""
        try:
            if (status := await self._wait_for_exit()) is None:
                self._signal(signal.SIGTERM)
                await self._wait_for_exit()
            return status
        finally:
            self._end_group()
            self.server.kill()  # it may have left the group
            await self._wait_for_exit()

    async def _wait_for_exit(self) -> int | None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.exit(0.01), _GRACE_S)
        return self.server.returncode

    def _end_group(self) -> None:
        self._signal(signal.SIGKILL)
        self._watchdog.communicate()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, number)


def _find(program: str, env: Mapping[str, str]) -> str:
    """A server that is installed beside Callgate is found even if that environment was never activated."""
    folders = os.pathsep.join([*os.get_exec_path(env), sysconfig.get_path("scripts")])
    return program if os.sep in program else shutil.which(program, path=folders) or program
