"""Many calls in few lines: attempts that did not overlap share one."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from callgate.terminal import bars
from callgate.terminal.bars import Stretch
from callgate.terminal.row import Row
from callgate.terminal.text import counted
from callgate.terminal.timeline import Line, Timeline


class Lanes(Timeline):
    def lines(self, now_ms: float, height: int) -> Iterator[Line]:
        for number, lane in enumerate(lanes_of(self.rows, now_ms), 1):
            note = Text(counted(sum(stretch.look is bars.SUCCEEDED for stretch in lane), "call").rjust(8), "dim")
            yield Line(Text(" "), f"slot {number}", self.rows[0].name, lane, note)


def lanes_of(rows: Sequence[Row], now_ms: float) -> list[list[Stretch]]:
    """There are as many as there were attempts at once."""
    lanes: list[list[Stretch]] = []
    for stretch in sorted(stretch for row in rows for stretch in row.attempt_stretches(now_ms)):
        if free := [lane for lane in lanes if lane[-1].end_ms <= stretch.start_ms]:
            free[0].append(stretch)
        else:
            lanes.append([stretch])
    return lanes
