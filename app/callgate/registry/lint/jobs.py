"""Advice on operations whose work goes on after their answer."""

from collections.abc import Iterator, Sequence

from callgate.registry.lint.advice import Advice, about
from callgate.registry.tool import Tool


def unfollowed_jobs(tools: Sequence[Tool]) -> Iterator[Advice]:
    """`job: false` says that the 202 is the answer, as where a mail is queued."""
    reason = (
        "This operation can answer 202, which counts as a success, so calls that wait for it start before its work "
        "has ended. With `job`, its status URL is polled. If it has none, write `job: false`."
    )
    for tool in tools:
        is_stated = any("job" in it.model_fields_set for it in (tool.settings, tool.backend_settings))
        if tool.declares_202 and not (tool.policy.job or is_stated):
            yield about(tool, "unfollowed_job", reason, {"job": True})
