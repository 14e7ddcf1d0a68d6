"""Tools that are HTTP endpoints.

The way of a call: `backend` turns arguments into a `Request`, and `sender` encodes it. `pool` picks a connection, or
has `connector` open one. `connection` writes the bytes, `reader` parses the answer, and `results` says what it means.
"""
