"""Tools that an MCP server offers, over stdio or Streamable HTTP."""
