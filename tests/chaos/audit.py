"""What the agents heard, held against what the backend booked."""

import heapq
from collections import Counter

from tests.chaos.ledger import RATE, SLOTS

_JITTER_S = 0.25
"""How unevenly a machine that runs all of this may deliver and book attempts. Only the check of the rate needs it."""
_THAW_S = 0.3


def breaches(jobs, entries, thaws):
    """The counts that must be 0."""
    exchanges = [exchange for job in jobs for exchange in job]
    runs = Counter(entry.order for entry in entries)
    answers = [answer for exchange in exchanges for answer in _answers(exchange)]
    on_time = [entry for entry in entries if not was_held_up(entry, thaws)]
    of = {tool: [entry for entry in on_time if entry.tool == tool] for tool in ("refund", "edit", "mail")}
    return {
        "Writes run twice": sum(count > 1 for count in runs.values()),
        "Calls not answered once": sum(map(_misanswered, exchanges)),
        "`ok` with no ledger entry": sum(
            it["status"] == "ok" and (order not in runs or it["result"] != {"order": order}) for order, it in answers
        ),
        "`may_have_run: false` on an attempt in the ledger": _false_denials(exchanges, entries),
        "Limits exceeded: concurrency": _over_slots(of["refund"], SLOTS),
        "Limits exceeded: a resource": _over_slots(of["edit"], 1),
        "Limits exceeded: a rate": _over_rate(of["mail"], RATE),
    }


def last_answers(jobs):
    """How the calls ended, after their resends: `ok` or the error's kind."""
    results = (result for job in jobs for result in job[-1].results.values())
    return Counter(result["error"]["kind"] if "error" in result else "ok" for result in results)


def was_held_up(entry, thaws):
    """A worker can freeze between its last look at a lease and the send. No limit can call that attempt back."""
    return any(name == entry.worker and -0.01 <= entry.began - when <= _THAW_S for name, when in thaws)


def _answers(exchange):
    for result in [*exchange.results.values(), *exchange.withdrawn]:
        yield exchange.calls[int(result["id"])]["idempotency_key"], result


def _misanswered(exchange):
    missing = len(exchange.calls) - len(exchange.results) if exchange.done or exchange.is_overdue else 0
    return exchange.repeats + max(missing, exchange.is_overdue)


def _false_denials(exchanges, entries):
    """Two calls of a request may share a key, and then only one of them need own up."""
    attempts, denials = {(entry.trace_id, entry.order) for entry in entries}, 0
    for exchange in exchanges:
        sent = Counter(call["idempotency_key"] for call in exchange.calls)
        denied = {
            (order, it["id"]) for order, it in _answers(exchange) if it.get("error", {}).get("may_have_run") is False
        }
        for order, count in Counter(order for order, _ in denied).items():
            denials += count == sent[order] and (exchange.trace_id, order) in attempts
    return denials


def _over_slots(entries, slots):
    excess, running = 0, []
    for entry in entries:
        while running and running[0] <= entry.began:
            heapq.heappop(running)
        heapq.heappush(running, entry.ended)
        excess += len(running) > slots
    return excess


def _over_rate(entries, rate):
    pairs = zip(entries, entries[rate:], strict=False)
    return sum(later.began - earlier.began < 1 - _JITTER_S for earlier, later in pairs)
