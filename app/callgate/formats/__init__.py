"""Providers' formats: a model's turn in, calls out; results in, messages out. Nothing here does I/O."""

from callgate.formats.catalogue import FORMATS, Format, tool_list
from callgate.formats.turn import Turn

__all__ = ["FORMATS", "Format", "Turn", "tool_list"]
