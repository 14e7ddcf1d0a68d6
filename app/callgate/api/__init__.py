"""The gateway over HTTP: routes, keys for clients, and event streams."""
