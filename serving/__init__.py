"""An OpenAI-compatible server on the engine's core. `drafthead serve` is its only public face."""
