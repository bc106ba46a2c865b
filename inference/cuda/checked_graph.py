"""Captures a CUDA graph at its first use, and trusts it only once it has proved right."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drafthead.inference.config import Capture
from drafthead.utils.errors import first_line
from drafthead.utils.fallbacks import Fallbacks

T = TypeVar("T")
# The second check has other inputs than the capture, so it shows one that the graph has frozen.
_NUM_CHECKS = 2
_ROUNDING = 0.02


def _agree(got: list[Tensor], expected: list[Tensor]) -> bool:
    return all(
        torch.allclose(a, b, _ROUNDING, _ROUNDING) if a.is_floating_point() else torch.equal(a, b)
        for a, b in zip(got, expected, strict=True)
    )


class CheckedGraph(Generic[T]):
    """Replays repeatable work. If the capture fails or a replay is wrong, the work runs eagerly."""

    def __init__(
        self, name: str, work: Callable[[], T], capture: Capture, fallbacks: Fallbacks
    ) -> None:
        self.name = name
        self.checks_left = _NUM_CHECKS
        self.is_refused = False  # its capture has failed, and not for want of memory
        self._is_dropped = False
        self._work = work
        self._capture = capture
        self._fallbacks = fallbacks
        self._replay: Callable[[], T] | None = None

    def run(self, compared: Callable[[T], list[Tensor]]) -> T:
        """Does the work. `compared` picks the parts of a result that a check looks at."""
        if self._is_dropped:
            return self._work()
        if self._replay and not self.checks_left:
            return self._replay()
        expected = self._work()  # the first time, this also allocates and compiles
        try:
            self._replay = self._replay or self._capture(self._work)
        except Exception as error:  # the memory is short, or a family's forward reads a value
            self.is_refused = not isinstance(error, torch.OutOfMemoryError)
            self._drop(first_line(error))
            return expected
        got = self._replay()
        # A request whose own numbers overflow says nothing about the graph.
        if all(part.isfinite().all() for part in compared(expected)):
            if not _agree(compared(got), compared(expected)):
                self._drop("it differs from an eager step")
                return self._work()  # again, since the replay has written to the scratch slots
            self.checks_left -= 1
        return got

    def _drop(self, reason: str) -> None:
        self._is_dropped = True
        self.checks_left = 0
        self._fallbacks.drop(self.name, reason)
