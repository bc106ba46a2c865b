"""The engine's loop: the scheduler, the KV cache manager and the model runner."""
