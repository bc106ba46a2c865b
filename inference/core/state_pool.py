"""Bounds a recurrent target's states: those of running requests, and those saved for later ones."""

from collections import OrderedDict

from drafthead.targets.kv_cache.cache import KVSequence, SavedState


class StatePool:
    """Hands out state slots, and keeps snapshots by the hash of the block at whose end they were made.

    With no places, states lie outside the cache and any number of requests may run.
    """

    def __init__(self, num_places: int, max_snapshots: int) -> None:
        self.num_places = num_places
        self._free = list(range(num_places, 0, -1))
        self._max_snapshots = max_snapshots
        self.snapshots: OrderedDict[bytes, SavedState] = OrderedDict()  # the most recent last

    @property
    def has_room(self) -> bool:
        return bool(self._free) or not self.num_places

    def start(self, sequence: KVSequence, key: bytes | None) -> None:
        """Gives a text its slots, and the snapshot at the end of its reused prefix if it has one."""
        if self.num_places:
            sequence.state_slot = 2 * self._free.pop()
        if key:
            self.snapshots.move_to_end(key)
            sequence.restore_state(self.snapshots[key])

    def save(self, sequence: KVSequence, key: bytes, origin: bytes | None) -> None:
        """Makes a snapshot. That from which the text started outlasts it, as more may start there."""
        self.snapshots.pop(key, None)
        if len(self.snapshots) >= self._max_snapshots:
            self.snapshots.popitem(last=False)
        self.snapshots[key] = sequence.saved_state()
        if origin and origin in self.snapshots:
            self.snapshots.move_to_end(origin)

    def free(self, sequence: KVSequence) -> None:
        if self.num_places:
            self._free.append(sequence.state_slot // 2)
