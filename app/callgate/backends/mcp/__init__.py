"""Tools that an MCP server offers, over stdio or Streamable HTTP."""

KEY_META = "callgate/idempotency-key"
"""Where a call's key travels in `_meta`: from an MCP client to the gateway, and from the gateway to a server."""
