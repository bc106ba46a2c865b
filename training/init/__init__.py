"""Makes the head that a run starts from."""
