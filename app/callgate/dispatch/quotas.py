"""The limits that the configuration puts on a tool's attempts."""

import hashlib
from functools import lru_cache

from callgate.config.policy import LimitedPolicy
from callgate.registry import Tool
from callgate.store.limits import Limit, Limiter


@lru_cache(maxsize=1024)
def limits_of(tool: Tool, limiter: Limiter) -> tuple[Limit, ...]:
    """The tool's own, then its backend's."""
    return *tool_limits(tool, limiter), *backend_limits(tool.backend, tool.backend_settings, limiter)


def tool_limits(tool: Tool, limiter: Limiter) -> list[Limit]:
    return _limits(tool.backend, f"tool:{tool.name}", "tool", tool.settings, limiter)


def backend_limits(backend: str, section: LimitedPolicy, limiter: Limiter) -> list[Limit]:
    return _limits(backend, "all", "backend", section, limiter)


def resource_limit(tool: Tool, resource: str, limiter: Limiter) -> Limit:
    """Its name is made of arguments, so Redis sees only a digest."""
    name = f"resource:{hashlib.sha256(resource.encode()).hexdigest()}"
    return limiter.slots(tool.backend, name, "its resource, which another call is using", 1)


def _limits(backend: str, name: str, owner: str, section: LimitedPolicy, limiter: Limiter) -> list[Limit]:
    limits = []
    if slots := section.max_concurrency:
        limits.append(limiter.slots(backend, name, f"the {owner}'s limit of {slots} at once", slots))
    if rate := section.rate_limit:
        limits.append(limiter.rate(backend, name, f"the {owner}'s limit of {rate}", rate.count, rate.window_ms))
    return limits
