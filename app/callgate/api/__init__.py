"""The gateway over HTTP: routes, keys for clients, and event streams."""

from callgate.installation import require_server

require_server()
