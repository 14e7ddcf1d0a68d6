"""Providers' formats: a model's turn in, calls out; results in, messages out. Nothing here does I/O."""

from callgate.formats.turn import FORMATS, Format, Turn

__all__ = ["FORMATS", "Format", "Turn"]
