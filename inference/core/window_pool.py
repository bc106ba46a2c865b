"""The blocks of layers with a window, which a text lets go of as it grows."""

from array import array

from drafthead.inference.core.block_pool import BlockPool
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.kv_cache.cache import BLOCK_SIZE, NULL_BLOCK, KVSequence, blocks_for

_READ_TOGETHER = 2  # blocks; the C++ kernel reads from the start of such a run
# So many blocks behind a window stay cached, for a request that leaves the text a little earlier.
_TRAIL = blocks_for(PREFILL_CHUNK)


class WindowPool(BlockPool):
    """Serves one model's layers that see at most `window` positions."""

    def __init__(self, num_blocks: int, max_idle: int | None, window: int) -> None:
        super().__init__(num_blocks, max_idle)
        self.window = window

    def first_needed(self, length: int) -> int:
        """Returns the first block that a pass behind `length` tokens reads."""
        return max(length - self.window, 0) // (_READ_TOGETHER * BLOCK_SIZE) * _READ_TOGETHER

    def behind(self, hashes: list[bytes], count: int) -> list[int] | None:
        """Finds the blocks that a text needs to go on after its first `count`, if all are cached."""
        needed = hashes[self.first_needed(count * BLOCK_SIZE) : count]
        blocks = self.find(needed)
        return blocks if len(blocks) == len(needed) else None

    def most_held(self, num_ahead: int) -> int:
        """Returns the most blocks of a text whose passes reach so many slots past its length."""
        return blocks_for(self.window + num_ahead) + _READ_TOGETHER + 1


class WindowTable:
    """Keeps a text's `window_blocks`. Those behind the window give way to the null block.

    Later requests are likely to start at the `checkpoints`, so the blocks before these stay cached.
    """

    def __init__(
        self, pool: WindowPool, sequence: KVSequence, hashes: list[bytes], checkpoints: list[int]
    ) -> None:
        self._pool = pool
        self._sequence = sequence
        self._num_reused = self._num_published = sequence.length // BLOCK_SIZE
        self._first = pool.first_needed(sequence.length)
        self._kept = [
            range(pool.first_needed(count * BLOCK_SIZE) - _TRAIL, count) for count in checkpoints
        ]
        reused = pool.take(pool.behind(hashes, self._num_reused) or (), 0) or []
        self._blocks = sequence.window_blocks = array("i", [NULL_BLOCK] * self._first + reused)

    def grow(self, num_blocks: int) -> bool:
        """Makes the table so long, if the blocks are there."""
        num_new = num_blocks - len(self._blocks)
        taken = self._pool.take((), num_new) if num_new > 0 else []
        self._blocks.extend(taken or ())
        return taken is not None

    def slide(self, hashes: list[bytes]) -> None:
        """Lets others find the full blocks, and releases those that the window has passed."""
        pool = self._pool
        length = self._sequence.length
        while self._num_published < min(length // BLOCK_SIZE, len(hashes)):
            pool.publish(self._blocks[self._num_published], hashes[self._num_published])
            self._num_published += 1
        while self._first < pool.first_needed(length):
            pool.release([self._blocks[self._first]])
            self._blocks[self._first] = NULL_BLOCK
            stale = self._first - _TRAIL
            if stale >= self._num_reused and not any(stale in kept for kept in self._kept):
                pool.forget(hashes[stale])
            self._first += 1

    def free(self) -> None:
        self._pool.release(self._blocks[self._first :])
