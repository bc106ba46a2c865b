"""What the C++ kernel's recurrent layers keep of one text."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from drafthead.targets.kernels.cpu import bindings


class RecurrentState:
    """Holds the committed state, and a record of each node of the last draft.

    A commit only notes the accepted path. The next pass replays it while it reads the state anyway.
    """

    def __init__(self, state_size: int, record_size: int) -> None:
        self._values = torch.zeros(state_size, dtype=torch.float32)
        self._records = torch.empty(0, record_size, dtype=torch.float32)
        self._slots = range(0)  # the scratch slots of the recorded nodes
        self._path = array("q")

    def __deepcopy__(self, _: Any) -> "RecurrentState":
        """Copies the state with only those records that it has yet to replay."""
        twin = RecurrentState(0, 0)
        twin._values = self._values.clone()
        twin._records = self._records[list(self._path)]
        twin._path = array("q", range(len(self._path)))
        return twin

    def struct(self, num_nodes: int) -> bindings.Recurrence:
        """Makes room for the records of a pass, and returns what the kernel needs for it."""
        if num_nodes > len(self._records):
            earlier = self._records
            self._records = earlier.new_empty(num_nodes, earlier.shape[1])
            self._records[: len(earlier)] = earlier
        return bindings.Recurrence(
            self._values.data_ptr(), self._records.data_ptr(), *self._path.buffer_info()
        )

    def passed(self, slots: range) -> None:
        """Notes that a pass has replayed the path, and recorded the nodes in some scratch slots."""
        self._slots = slots
        self._path = array("q")

    def commit(self, path: Sequence[int]) -> None:
        self._path = array("q", map(self._slots.index, path))
        self._slots = range(0)
