"""Tries a fast path against a plain one, and keeps the list of those that had to be left out."""

import logging
from collections.abc import Callable

import torch

from drafthead.utils.errors import first_line


def failure_of(error: Callable[[], float], allowed: float) -> str | None:
    """Measures a fast path's relative error. Returns why it cannot be used, or None if it can."""
    try:
        measured = error()
    except torch.OutOfMemoryError:
        raise
    except Exception as problem:  # model families, compilers and drivers each have their own kinds
        return f"{type(problem).__name__}: {first_line(problem)}"
    return None if measured <= allowed else f"it differs from the plain path by {measured:.2%}"


class Fallbacks:
    """The fast paths that have failed for one target, which an engine's summary names."""

    def __init__(self) -> None:
        self.dropped: list[str] = []

    def drop(self, name: str, reason: str) -> None:
        self.dropped.append(name)
        logging.getLogger("drafthead").warning("%s is not used, which is slower (%s)", name, reason)

    def passes(self, name: str, error: Callable[[], float], allowed: float) -> bool:
        """Returns whether `error` runs and is small enough, and otherwise drops the path."""
        if reason := failure_of(error, allowed):
            self.drop(name, reason)
        return reason is None
