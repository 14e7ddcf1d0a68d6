"""Agents send keyed writes to three gateways while workers, connections and Redis fail. See docs/guarantees.md."""
