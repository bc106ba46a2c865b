"""Hands out the blocks of the KV cache, and finds full ones again by their hashes."""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from drafthead.targets.kv_cache.cache import NULL_BLOCK

T = TypeVar("T")


class BlockPool:
    """Counts the texts that hold each block. A block that none holds is free, or idle.

    An idle block keeps its contents and its hash until it is evicted, least recently used first.
    Free blocks are reused before untouched ones, so on a CPU the memory follows the tokens held.
    """

    def __init__(self, num_blocks: int, max_idle: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.max_idle = num_blocks if max_idle is None else max_idle
        self._last_used = NULL_BLOCK
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._references: Counter[int] = Counter()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._memories: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()

    def memory_of(self, model: object, make: Callable[[], T]) -> T:
        """Returns the memory in which a back end or a drafter keeps these blocks, made only once."""
        if model not in self._memories:
            self._memories[model] = make()
        memory: T = self._memories[model]
        return memory

    @property
    def num_held(self) -> int:
        return len(self._references)

    @property
    def hashes(self) -> Iterable[bytes]:
        return self._by_hash.keys()

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest run of hashes, from the first, that are all cached."""
        blocks = []
        for key in hashes:
            if key not in self._by_hash:
                break
            blocks.append(self._by_hash[key])
        return blocks

    def has_room(self, shared: Sequence[int], num_new: int) -> bool:
        num_revived = sum(block in self._idle for block in shared)
        return self.num_held + num_revived + num_new <= self.num_blocks

    def take(self, shared: Sequence[int], num_new: int, spare: int = 0) -> list[int] | None:
        """Holds some found blocks and `num_new` more, unless fewer than `spare` would be left."""
        if not self.has_room(shared, num_new + spare):
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._new_block() for _ in range(num_new))]
        self._references.update(blocks)
        return blocks

    def _new_block(self) -> int:
        if self._free:
            return self._free.pop()
        if self._last_used == self.num_blocks:
            return self._evict()
        self._last_used += 1
        return self._last_used

    def last_after(self, num_new: int) -> int:
        """Returns the highest block that will have been used once `num_new` more are taken."""
        return min(self._last_used + max(num_new - len(self._free), 0), self.num_blocks)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Lets others find a full block, in place of any earlier one with the same hash."""
        self.forget(key)
        self._by_hash[key] = block
        self._hashes[block] = key

    def forget(self, key: bytes) -> None:
        """Lets nobody find a hash any more. Its block, if it is idle, is free again."""
        if block := self._by_hash.pop(key, None):
            del self._hashes[block]
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        """Lets go of a text's blocks. Its last ones will be evicted first."""
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._hashes:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        self.evict_idle(keep=self.max_idle)

    def evict_idle(self, keep: int = 0) -> None:
        while len(self._idle) > keep:
            self._free.append(self._evict())
