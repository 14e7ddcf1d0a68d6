"""What the gateway's use of the SDK as a client and as a server have in common."""

import logging

KEY_META = "callgate/idempotency-key"


def silence() -> None:
    """Its logs quote URLs, arguments and results. Whatever went wrong is reported by the gateway instead."""
    for name in ("mcp", "client", "httpx2", "httpcore2", "sse_starlette"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
