"""What a scene works with: a gateway to call, a console to draw on, and the verdicts of the checks."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

import httpx
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from callgate.client import Client, Result
from callgate.client.base import BatchOptions
from callgate.client.events import Listener
from callgate.terminal.timeline import Timeline

LABEL_WIDTHS = 7, 12


def call(id: str, name: str, /, **arguments: Any) -> dict[str, Any]:
    return {"id": id, "name": name, "arguments": arguments}


class Session:
    """One run of the tour, which is handed to each scene."""

    def __init__(self, url: str, http: httpx.Client, console: Console) -> None:
        self.url = url
        self.http = http
        self.console = console
        self.verdicts: list[bool] = []
        self.timeline = Timeline()

    def client(self, listener: Listener = lambda _: None) -> Client:
        return Client(self.url, "demo", http=self.http, listener=listener)

    @contextlib.contextmanager
    def drawing(self, span_ms: float, kind: type[Timeline] = Timeline) -> Iterator[Timeline]:
        """The batches that are run inside share one picture."""
        self.timeline = kind(span_ms, LABEL_WIDTHS)
        with self.timeline.shown(self.console):
            yield self.timeline

    def run(self, calls: Sequence[dict[str, Any]], user: str = "", **options: Unpack[BatchOptions]) -> list[Result]:
        options["progress"] = True
        client = self.client(self.timeline.track(calls))
        return (client.with_context(user=user) if user else client).batch(calls, **options).wait()

    def run_together(self, *batches: Sequence[dict[str, Any]]) -> list[Result]:
        with ThreadPoolExecutor(len(batches)) as pool:
            return [result for results in pool.map(self.run, batches) for result in results]

    def ledger(self) -> Counter[str]:
        """How often each tool has run, by its own count."""
        return Counter(self.client().call("read_ledger").result)

    def trail(self) -> list[dict[str, Any]]:
        """The newest entries of the audit trail, oldest first."""
        response = self.http.get(f"{self.url}/v1/audit", headers={"Authorization": "Bearer demo"})
        return list(reversed(response.raise_for_status().json()["entries"]))

    def say(self, text: str) -> None:
        self.console.print(Padding.indent(Text(text, "dim"), 2))

    def check(self, holds: bool, finding: str) -> None:
        self.verdicts.append(holds)
        line = Table.grid(padding=(0, 1))
        line.add_row(Text("Held:", "bold green") if holds else Text("BROKEN:", "bold red"), Text(finding))
        self.console.print(Padding.indent(line, 2))
