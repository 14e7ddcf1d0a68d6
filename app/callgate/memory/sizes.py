"""Estimates of how much memory something will take, made before it is taken."""

import time

LARGE_BYTES = 32 * 1024
"""A result up to this size is let in without asking. `max_open_calls` bounds how many can come at once."""

_FORECAST_S = 10
_OBJECT_BYTES = ((b"{", 160), (b"[", 80), (b",", 32), (b":", 32), (b'"', 24), (b"\\u00", 40))


def parsed_size(text: bytes) -> int:
    """About how much memory JSON takes once it is parsed and prepared for sending. `{}` takes 70 bytes, not two."""
    if len(text) < 1024:
        return 8 * len(text)
    return 2 * len(text) + sum(size * text.count(mark) for mark, size in _OBJECT_BYTES)


class Forecasts:
    """How large each tool's next result is likely to be, going by its latest ones."""

    def __init__(self) -> None:
        self.large_tools: dict[str, tuple[int, float]] = {}
        """For each, the size and until when it is believed."""

    def of(self, tool: str) -> int:
        """0 for small or unknown."""
        size, until = self.large_tools.get(tool, (0, 0))
        return size if size and time.monotonic() < until else 0

    def note_result(self, tool: str, size: int) -> None:
        if size > LARGE_BYTES or tool in self.large_tools:
            if (size := max(size, self.of(tool) // 2)) > LARGE_BYTES:
                self.large_tools[tool] = size, time.monotonic() + _FORECAST_S
            else:
                del self.large_tools[tool]
