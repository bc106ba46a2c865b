"""How many nodes to draft when the caller has not said."""

import torch

_TRIAL = 16  # drafts, counted by row, between verdicts
_WORTHWHILE = 1.15  # τ; below it, drafting loses on any hardware
_FIRST_REST, _LONGEST_REST = 32, 512  # steps


def default_nodes(rows: int, branching: bool, device: torch.device) -> int:
    """As many nodes as a pass takes almost for free, shared among the rows in flight."""
    budget, most = (6, 4) if device.type == "cpu" else (128, 32)
    return max(1, min(budget // rows, most if branching else min(most, 5)))


class Pacer:
    """Switches drafting off while the drafts are useless, and tries again after ever longer rests."""

    def __init__(self) -> None:
        self.resting = 0  # steps left without drafts
        self._next_rest = _FIRST_REST
        self._counts: list[int] = []

    def record(self, counts: list[int], drafted: bool) -> None:
        """`counts` are the tokens that each row emitted in a step."""
        self.resting = max(self.resting - 1, 0)
        self._counts += counts if drafted else []
        if len(self._counts) < _TRIAL:
            return
        if sum(self._counts) < _WORTHWHILE * len(self._counts):
            self.resting, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
        else:
            self._next_rest = _FIRST_REST
        self._counts = []
