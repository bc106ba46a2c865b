"""KV caches, keyed by request id."""
