"""The last scene: the metrics that the other scenes have produced."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families
from rich.text import Text

from callgate.demo.session import Session

_SHOWN = ("callgate_calls_total", "callgate_replays_total", "callgate_uncertain_writes_total")


def metrics(session: Session) -> None:
    """All of it was counted
    From /metrics, what an operator would ask about:"""
    ledger = session.ledger()
    families = text_string_to_metric_families(session.http.get(f"{session.url}/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.value]
    for name, labels, value, *_ in samples:
        if name in _SHOWN and labels.get("outcome") != "ok":
            pairs = ",".join(f'{label}="{text}"' for label, text in labels.items())
            session.console.print(Text.assemble("    ", name, (f"{{{pairs}}} ", "cyan"), (f"{value:g}", "bold")))
    attempts = Counter({it.labels["tool"]: int(it.value) for it in samples if it.name == "callgate_attempts_total"})
    counted = Counter({tool: attempts[tool] for tool in ledger})
    session.check(counted == ledger, f"The gateway counted {counted.total()} attempts, and the tools {ledger.total()}.")
