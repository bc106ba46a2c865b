"""Serves the engine over OpenAI's HTTP API. `drafthead serve` is its only public face."""
