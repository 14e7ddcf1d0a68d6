"""Real servers for tests to start: Redis, gateways, and a backend that counts what reaches it."""
