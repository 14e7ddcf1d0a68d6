"""Stretches of time as a line of cells."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from rich.text import Text


class Look(NamedTuple):
    style: str
    first: str = "╺"
    middle: str = "━"
    last: str = "━"


WAITING = Look("dim", "·", "·", "·")
RUNNING = Look("cyan")
SUCCEEDED = Look("green")
FAILED = Look("red", last="×")
REPLAYED = Look("green", last="◆")


class Stretch(NamedTuple):
    start_ms: float
    end_ms: float
    look: Look


def bar(stretches: Iterable[Stretch], span_ms: float, width: int) -> Text:
    """Each stretch gets at least one cell, and covers those before it."""
    cells = [(" ", "")] * width
    for start_ms, end_ms, look in stretches:
        first = min(round(start_ms / span_ms * width), width - 1)
        last = min(max(round(end_ms / span_ms * width) - 1, first), width - 1)
        for place in range(first, last + 1):
            cells[place] = look.last if place == last else look.first if place == first else look.middle, look.style
    runs = groupby(cells, key=lambda cell: cell[1])
    return Text.assemble(*(("".join(char for char, _ in run), style) for style, run in runs))


def axis(span_ms: float, width: int) -> Text:
    return Text("0" + duration(span_ms).rjust(width - 1), "dim")


def legend() -> Text:
    looks = {"waiting": WAITING, "an attempt": SUCCEEDED, "a failed one": FAILED}
    keys = (bar([Stretch(0, 1, look)], 1, 3) + Text(f" {meaning}", "dim") for meaning, look in looks.items())
    return Text("   ").join(keys)


def duration(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 10_000 else f"{ms / 1000:,.1f} s"
