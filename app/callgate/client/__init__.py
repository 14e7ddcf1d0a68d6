"""The Python client. Its logic does no I/O, and `blocking` and `concurrent` each add only that."""

from callgate.client.blocking import Batch, Client
from callgate.client.concurrent import AsyncBatch, AsyncClient
from callgate.client.errors import GatewayError, GatewayUnreachable, RequestRefused
from callgate.client.results import CallError, Result
from callgate.client.turn import AsyncTurn, Turn

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "AsyncTurn",
    "Batch",
    "CallError",
    "Client",
    "GatewayError",
    "GatewayUnreachable",
    "RequestRefused",
    "Result",
    "Turn",
]
