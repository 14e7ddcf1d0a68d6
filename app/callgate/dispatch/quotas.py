"""The limits that the configuration puts on a tool's attempts."""

import hashlib

from callgate.registry import Tool
from callgate.store.limits import Limit, Limiter


def limits_of(tool: Tool, limiter: Limiter) -> list[Limit]:
    """The tool's own, then its backend's."""
    limits = []
    for name, owner, section in (
        (f"tool:{tool.name}", "tool", tool.settings),
        ("all", "backend", tool.backend_settings),
    ):
        if slots := section.max_concurrency:
            limits.append(limiter.slots(tool.backend, name, f"the {owner}'s limit of {slots} at once", slots))
        if rate := section.rate_limit:
            limits.append(
                limiter.rate(tool.backend, name, f"the {owner}'s limit of {rate}", rate.count, rate.window_ms)
            )
    return limits


def resource_limit(tool: Tool, resource: str, limiter: Limiter) -> Limit:
    """Its name is made of arguments, so Redis sees only a digest."""
    name = f"resource:{hashlib.sha256(resource.encode()).hexdigest()}"
    return limiter.slots(tool.backend, name, "its resource, which another call is using", 1)
