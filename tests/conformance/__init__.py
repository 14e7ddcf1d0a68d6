"""The official MCP conformance suite against /mcp, and the reference legacy server as a backend."""
