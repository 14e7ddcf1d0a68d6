"""Callgate: a gateway between LLM agents and their tools.

The server and the client are imported on first use, so that a program which needs one does not load the other.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from callgate.errors import ToolError, TransientError

if TYPE_CHECKING:
    from callgate.api.app import create_app
    from callgate.client import (
        AsyncBatch,
        AsyncClient,
        Batch,
        CallError,
        Client,
        GatewayError,
        GatewayUnreachable,
        RequestRefused,
        Result,
        Turn,
    )
    from callgate.context import CallContext

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "Batch",
    "CallContext",
    "CallError",
    "Client",
    "GatewayError",
    "GatewayUnreachable",
    "RequestRefused",
    "Result",
    "ToolError",
    "TransientError",
    "Turn",
    "create_app",
]
_OUTSIDE_THE_CLIENT = {"create_app": "callgate.api.app", "CallContext": "callgate.context"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'callgate' has no attribute {name!r}")
    return getattr(import_module(_OUTSIDE_THE_CLIENT.get(name, "callgate.client")), name)
