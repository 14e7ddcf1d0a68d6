"""The report of `callgate check`, for people."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from callgate.cli.check import Report
from callgate.registry import lint
from callgate.terminal.text import counted, open_console, printable

_RETRIED = {"always": "yes", "if_not_run": "if not run", "never": "no"}
_NAMES_IN_A_TITLE = 4


def show(report: Report) -> None:
    console = open_console(wrap_piped=False)
    tools = defaultdict(list)
    for tool in report.tools:
        tools[tool["backend"]].append(tool)
    alike = defaultdict(list)
    for piece in report.advice:
        alike[piece.backend, piece.reason].append(piece)

    blocks = [_backend(backend, tools[backend["name"]]) for backend in report.backends]
    blocks += [iter([Text.assemble(("Warning: ", "bold yellow"), printable(text))]) for text in report.warnings]
    blocks += [_advice(pieces) for pieces in alike.values()]
    for block in blocks:
        for part in block:
            console.print(part)
        console.print()
    if report.backends or not report.faults:
        found: dict[str, Sized] = {"tool": report.tools, "fault": report.faults, "warning": report.warnings}
        summary = ", ".join(counted(len(things), noun) for noun, things in found.items())
        console.print(
            f"{summary}, {counted(len(alike), 'piece')} of advice", style="bold red" if report.faults else "bold green"
        )


def _backend(backend: dict[str, Any], tools: Sequence[dict[str, Any]]) -> Iterator[RenderableType]:
    state = counted(len(tools), "tool") + (" imported" if backend["type"] in ("mcp", "openapi") else "")
    if not backend["listed"]:
        state = backend["problem"] or "not asked for its tools (--offline)"
    yield Text.assemble((printable(backend["name"]), "bold cyan"), printable(f"  {backend['type']}, {state}"))
    if tools:
        titles = "Tool", "Kind", "Retried", "Parallel", "Ordered by", "Limited to"
        table = Table(*(Column(title, overflow="fold") for title in titles), box=None, header_style="dim")
        for tool in tools:
            table.add_row(*_row(tool))
        yield _indented(table, 1)
    for what, why in backend["skipped"].items():
        yield _indented(Text.assemble(("Skipped ", "yellow"), printable(f"{what}: {why}")))


def _row(tool: dict[str, Any]) -> list[str]:
    kind = "write" if tool["write"] else "read" if tool["read_only"] else "repeatable"
    order = [f"after {name}" for name in tool["after"]] + [tool["resource"]] * bool(tool["resource"])
    order += ["approval"] * ("approval" in tool)
    limits = tool["limits"]["tool"] + [f"{limit} (shared)" for limit in tool["limits"]["backend"]]
    parallel = "yes" if tool["parallel_safe"] else "no"
    return [tool["name"], kind, _RETRIED[tool["retried"]], parallel, _cell(order), _cell(limits)]


def _cell(entries: Sequence[str]) -> str:
    return "\n".join(map(printable, entries)) or "-"


def _advice(pieces: Sequence[lint.Advice]) -> Iterator[RenderableType]:
    first, names = pieces[0], [name for piece in pieces for name in piece.tools]
    subject = ", ".join(names[:_NAMES_IN_A_TITLE]) or f"backend {printable(first.backend)}"
    if len(names) > _NAMES_IN_A_TITLE:
        subject += f" and {len(names) - _NAMES_IN_A_TITLE:,} more"
    yield Text.assemble(("Advice", "bold yellow"), " (a guess from names)" * first.guess, " for ", (subject, "bold"))
    yield _indented(Text(first.reason))
    yield Text("\n".join(f"    {printable(line)}" for line in lint.lines_of(pieces).splitlines()), "green")


def _indented(part: RenderableType, columns: int = 2) -> Padding:
    return Padding.indent(part, columns)
