"""A live waterfall of calls: who waited for whom, each attempt, and how it ended."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from callgate.client.events import Event, Listener
from callgate.terminal import bars
from callgate.terminal.row import Row
from callgate.terminal.text import printable

_GAPS = 7  # around the mark and the two labels
_MIN_BAR = 12
_MAX_BAR = 60
_FRAMES_A_SECOND = 15


class Line(NamedTuple):
    """The parts of one printed line, before they are fitted into columns."""

    mark: Text
    id: str
    name: str
    segments: Sequence[bars.Segment]
    note: Text


class Timeline:
    """Draws the calls of one or more batches on a common time axis."""

    def __init__(self, span_ms: float = 1, label_widths: tuple[int, int] = (0, 0)) -> None:
        """Both are minimums, which let several timelines share a scale and their columns."""
        self.rows: list[Row] = []
        self._span_ms = span_ms
        self._label_widths = label_widths
        self._began = time.monotonic()

    @property
    def now_ms(self) -> float:
        return (time.monotonic() - self._began) * 1000

    @property
    def ended_ms(self) -> float:
        return max((row.ended_ms or 0 for row in self.rows), default=0)

    def track(self, calls: Sequence[Mapping[str, Any]]) -> Listener:
        """Add a row for each call of a batch that is about to be sent. Returns the listener for its events."""
        offset_ms = self.now_ms if self.rows else 0
        rows = [Row(str(call.get("id", index)), str(call.get("name")), offset_ms) for index, call in enumerate(calls)]
        self.rows += rows

        def on_event(event: Event) -> None:
            if event.name in ("attempt", "retry", "progress", "result"):
                rows[event.data["index"]].on_event(event.name, event.data)

        return on_event

    @contextlib.contextmanager
    def shown(self, console: Console) -> Iterator[None]:
        """Redraw it while the block runs, and print all its rows at the end, even after an exception."""

        def frame() -> Group:
            return self._draw(self.now_ms, console.width, console.height - 2)

        live = Live(console=console, get_renderable=frame, transient=True, refresh_per_second=_FRAMES_A_SECOND)
        try:
            with live if console.is_interactive else contextlib.nullcontext():
                self._began = time.monotonic()
                yield
        finally:
            if any(row.result or row.attempts for row in self.rows):
                end_ms = self.ended_ms if all(row.result for row in self.rows) else self.now_ms
                console.print(self._draw(end_ms, console.width, len(self.rows)))

    def lines(self, now_ms: float, height: int) -> Iterator[Line]:
        """If there are more rows than fit, the view starts at the first call that is still open."""
        first_open = next((index for index, row in enumerate(self.rows) if not row.result), len(self.rows))
        for row in self.rows[max(0, min(first_open, len(self.rows) - height)) :][:height]:
            yield Line(row.mark(), row.id, row.name, row.segments(now_ms), row.note())

    def _draw(self, now_ms: float, width: int, height: int) -> Group:
        lines, span_ms = list(self.lines(now_ms, height)), max(self._span_ms, now_ms)
        ids = _column([line.id for line in lines], self._label_widths[0], width // 5)
        names = _column([line.name for line in lines], self._label_widths[1], width // 5)
        indent = _GAPS + (ids[0].cell_len + names[0].cell_len if lines else 0)
        bar_width = min(max((width - indent) * 2 // 5, _MIN_BAR), _MAX_BAR)
        drawn = []
        for line, id, name in zip(lines, ids, names, strict=True):
            bar = bars.bar(line.segments, span_ms, bar_width)
            text = Text.assemble("  ", line.mark, " ", (id.plain, "bold"), " ", name, "  ", bar, " ", line.note)
            text.truncate(width, overflow="ellipsis")
            drawn.append(text)
        return Group(*drawn, Text(" " * indent) + bars.axis(span_ms, bar_width))


def _column(labels: Sequence[str], least: int, most: int) -> list[Text]:
    texts = [Text(printable(label[: most + 1])) for label in labels]
    width = min(max([least, *(text.cell_len for text in texts)]), most)
    for text in texts:
        text.truncate(width, overflow="ellipsis", pad=True)
    return texts
