"""Drafted decoding. The names listed here are public; the modules behind them are not."""

from drafthead.inference.engine import Engine
from drafthead.inference.outputs import Chunk, Completion

__all__ = ["Chunk", "Completion", "Engine"]
