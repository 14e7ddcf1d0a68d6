"""Printing untrusted text, so that a terminal interprets none of it."""

from rich.console import Console

_UNWRAPPED = 10_000
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in several scripts


class CommandError(Exception):
    """A command cannot go on. Its text is all that the user is shown."""


def printable(text: str) -> str:
    """One line, with each control character written as its escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in _JOINERS else ascii(char)[1:-1] for char in text)


def open_console(*, wrap_piped: bool = True) -> Console:
    """A console that interprets no markup in what it prints."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not (wrap_piped or console.is_terminal):
        console.width = _UNWRAPPED
    return console


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
