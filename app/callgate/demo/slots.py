"""A timeline for many calls, in which attempts that did not overlap share a line."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from callgate.terminal import bars
from callgate.terminal.bars import Segment
from callgate.terminal.row import Row
from callgate.terminal.text import counted
from callgate.terminal.timeline import Line, Timeline


class SlotTimeline(Timeline):
    """Draws a line for each concurrency slot, not for each call."""

    def lines(self, now_ms: float, height: int) -> Iterator[Line]:
        for number, slot in enumerate(assign_slots(self.rows, now_ms), 1):
            note = Text(counted(sum(segment.appearance is bars.SUCCEEDED for segment in slot), "call").rjust(8), "dim")
            yield Line(Text(" "), f"slot {number}", self.rows[0].name, slot, note)


def assign_slots(rows: Sequence[Row], now_ms: float) -> list[list[Segment]]:
    """Put each attempt into the first free slot. The number of slots is then the most that ran at once."""
    slots: list[list[Segment]] = []
    for segment in sorted(segment for row in rows for segment in row.attempt_segments(now_ms)):
        if free := [slot for slot in slots if slot[-1].end_ms <= segment.start_ms]:
            free[0].append(segment)
        else:
            slots.append([segment])
    return slots
