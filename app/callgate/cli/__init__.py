"""The `callgate` command."""

from callgate.cli.commands import main

__all__ = ["main"]
