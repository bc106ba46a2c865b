"""The paged KV cache: its memory, and how a forward pass addresses it."""
