import os
import sys
from pathlib import Path

SCRIPTED = [sys.executable, "-I", str(Path(__file__).with_name("server.py"))]


def is_running(pid):
    """An orphan that has ended stays a zombie in a container whose first process reaps nothing."""
    try:
        os.kill(pid, 0)
        return not Path("/proc").is_dir() or Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False
