"""Periods of time, drawn as a bar of terminal cells."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from rich.text import Text


class Appearance(NamedTuple):
    """How a segment is drawn: its style, and the characters for its first, middle and last cells."""

    style: str
    first: str = "╺"
    middle: str = "━"
    last: str = "━"


WAITING = Appearance("dim", "·", "·", "·")
RUNNING = Appearance("cyan")
SUCCEEDED = Appearance("green")
FAILED = Appearance("red", last="×")
REPLAYED = Appearance("green", last="◆")


class Segment(NamedTuple):
    """A period of a call's life, such as one attempt."""

    start_ms: float
    end_ms: float
    appearance: Appearance


def bar(segments: Iterable[Segment], span_ms: float, width: int) -> Text:
    """Each segment gets at least one cell, and covers those before it."""
    cells = [(" ", "")] * width
    for start_ms, end_ms, appearance in segments:
        first = min(round(start_ms / span_ms * width), width - 1)
        last = min(max(round(end_ms / span_ms * width) - 1, first), width - 1)
        for index in range(first, last + 1):
            cells[index] = (
                appearance.last if index == last else appearance.first if index == first else appearance.middle,
                appearance.style,
            )
    runs = groupby(cells, key=lambda cell: cell[1])
    return Text.assemble(*(("".join(char for char, _ in run), style) for style, run in runs))


def axis(span_ms: float, width: int) -> Text:
    return Text("0" + duration(span_ms).rjust(width - 1), "dim")


def legend() -> Text:
    appearances = {"waiting": WAITING, "an attempt": SUCCEEDED, "a failed one": FAILED}
    keys = (
        bar([Segment(0, 1, appearance)], 1, 3) + Text(f" {meaning}", "dim")
        for meaning, appearance in appearances.items()
    )
    return Text("   ").join(keys)


def duration(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 10_000 else f"{ms / 1000:,.1f} s"
