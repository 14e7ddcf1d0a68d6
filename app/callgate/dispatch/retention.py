"""Keeping a call's outcome for as long as that of any call which refers to it.

Otherwise a late resend would read a fresh value into a finished write, and get `conflict`.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from callgate.dispatch.retry import patience_ms

if TYPE_CHECKING:
    from callgate.dispatch.run import Run


def spans_ms(runs: Iterable["Run"]) -> dict[str, int]:
    """For each call that is referred to, how long after its answer the last of its keyed referrers may be kept."""
    spans: dict[str, int] = {}
    for run in sorted((run for run in runs if run.plan.refers_to), key=lambda run: -run.step.rank):
        if tool := run.plan.tool:
            own_ms = round(tool.policy.idempotency_ttl_s * 1000)
            working_ms = patience_ms(tool.policy, run.plan.call.timeout_ms or tool.policy.timeout_ms)
            span_ms = working_ms + max(own_ms, spans.get(run.step.id, 0))
            for call_id in run.plan.refers_to:
                spans[call_id] = max(span_ms, spans.get(call_id, 0))
    return spans
