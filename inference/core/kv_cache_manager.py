"""The one owner of the KV cache: it admits requests, gives them blocks, and reuses prefixes.

A prefix is a run of full blocks. Each has a hash that covers its own tokens and, through the hash
of the block before, all earlier ones. The target never writes to a block that others can find.
"""

import copy
import hashlib
import secrets
from array import array
from collections import OrderedDict

from drafthead.inference.core.block_pool import BlockPool
from drafthead.inference.core.sequence import Sequence
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.base import Backend
from drafthead.targets.kv_cache.cache import BLOCK_SIZE, KVCache, KVSequence, blocks_for

_RESIDENT_AHEAD = 128  # tokens of each answer


def _block_hash(parent: bytes, tokens: list[int], index: int) -> bytes:
    """Hashes all that a block's contents depend on.

    That includes the token after the block, since a head's slot reads the next token too. Any other
    input at these positions, such as an image, belongs here as well.
    """
    start = index * BLOCK_SIZE
    return hashlib.sha256(parent + array("q", tokens[start : start + BLOCK_SIZE + 1])).digest()


class KVCacheManager:
    """Serves one engine's target and drafter. Engines may share a pool, but share no prefix."""

    def __init__(
        self,
        pool: BlockPool,
        backend: Backend,
        drafter: Drafter | None,
        num_lookahead_slots: int,
        max_snapshots: int,
    ) -> None:
        self.pool = pool
        self.target_cache = pool.cache_of(backend)
        self.drafter_cache = pool.cache_of(drafter) if drafter else KVCache(pool.num_blocks)
        self._recorded_cache = KVCache(pool.num_blocks)
        self._backend = backend
        self._drafter_taps = drafter.taps if drafter else None
        self._num_lookahead_slots = num_lookahead_slots
        self._max_snapshots = max_snapshots
        self._scope = secrets.token_hex()
        # A recurrent target's state at the end of some blocks, the most recently used last.
        self._snapshots: OrderedDict[bytes, object] = OrderedDict()
        self._outdated: set[bytes] = set()  # blocks whose drafter's slots an earlier head wrote

    @property
    def max_length(self) -> int:
        """The most tokens that one request can have, prompt and answer together."""
        return self.pool.num_blocks * BLOCK_SIZE - self._num_lookahead_slots

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        """Returns the hashes of a text's full blocks, or none if its keys depend on its length."""
        tokens = sequence.tokens
        if len(tokens) > (self._backend.rope_threshold or len(tokens)):
            return []
        hashes = sequence.block_hashes
        request = sequence.request
        for index in range(len(hashes), (len(tokens) - 1) // BLOCK_SIZE):
            scope = (self._scope, request.cache_salt, request.taps)
            parent = hashes[-1] if hashes else hashlib.sha256(ascii(scope).encode()).digest()
            hashes.append(_block_hash(parent, tokens, index))
        return hashes

    def _num_current(self, sequence: Sequence, num_blocks: int) -> int:
        """Counts how many of a text's first blocks the present drafter has written."""
        hashes = sequence.block_hashes[:num_blocks]
        return next((i for i, key in enumerate(hashes) if key in self._outdated), num_blocks)

    def _prefix(self, sequence: Sequence) -> list[int]:
        """Finds the cached blocks that a text can start from."""
        hashes = [] if sequence.scores_prompt else self._hashes(sequence)
        blocks = self.pool.find(hashes)
        # Otherwise, the drafter reads the outdated ones again from the recorded hidden states.
        if sequence.request.taps != self._drafter_taps:
            del blocks[self._num_current(sequence, len(blocks)) :]
        while self._backend.recurrent and blocks and hashes[len(blocks) - 1] not in self._snapshots:
            blocks.pop()
        return blocks

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """Returns how many tokens of a waiting request its prefill would compute."""
        return len(sequence.tokens) - len(self._prefix(sequence)) * BLOCK_SIZE

    def would_repeat(self, sequence: Sequence, other: Sequence) -> bool:
        """Returns whether a waiting request would compute a block that `other` is about to."""
        index = len(self._prefix(sequence))
        own = self._hashes(sequence)[index : index + 1]
        return bool(own) and own == self._hashes(other)[index : index + 1]

    def allocate(self, sequence: Sequence, spare_blocks: int) -> bool:
        """Gives a waiting request its cached prefix and blocks for the rest, if they are there."""
        shared = self._prefix(sequence)
        num_new = self._num_needed(sequence) - len(shared)
        taken = self.pool.take(shared, num_new, spare_blocks)
        if taken is None:
            return False
        blocks = array("i", taken)
        length = len(shared) * BLOCK_SIZE
        sequence.num_shared_blocks = self._num_current(sequence, len(shared))
        num_drafter_read = sequence.num_shared_blocks * BLOCK_SIZE
        sequence.target_kv = KVSequence(self.target_cache, blocks, length)
        sequence.drafter_kv = KVSequence(self.drafter_cache, blocks, num_drafter_read)
        sequence.recorded = KVSequence(self._recorded_cache, blocks)
        if num_drafter_read < length:
            sequence.defer(sequence.recorded.read(sequence.request.taps, num_drafter_read, length))
        if self._backend.recurrent and shared:
            key = sequence.block_hashes[len(shared) - 1]
            self._snapshots.move_to_end(key)
            sequence.target_kv.state = copy.deepcopy(self._snapshots[key])
        if not sequence.num_generated:
            sequence.num_cached_tokens = length
        return True

    def _num_needed(self, sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens) + self._num_lookahead_slots)

    def grow(self, sequence: Sequence) -> bool:
        """Gives a running request the blocks for its next step, if they are there."""
        blocks = sequence.target_kv.blocks
        num_new = self._num_needed(sequence) - len(blocks)
        taken = self.pool.take((), num_new) if num_new else []
        blocks.extend(taken or ())
        return taken is not None

    def ready_memory(self, sequences: list[Sequence]) -> None:
        """Makes the memory for the next tokens of some answers resident, before they are decoded.

        A first write to a page can take as long as a whole step, which would mislead the tuner.
        """
        left = (one.request.params.max_new_tokens - one.num_generated for one in sequences)
        last = self.pool.last_after(sum(blocks_for(min(count, _RESIDENT_AHEAD)) for count in left))
        self.target_cache.make_resident(last)
        self.drafter_cache.make_resident(last)

    def snapshot_length(self, sequence: Sequence) -> int:
        """Returns where a prefill is to pause, so that a recurrent state can be saved; or 0."""
        return len(self._hashes(sequence)) * BLOCK_SIZE if self._backend.recurrent else 0

    def share_full_blocks(self, sequence: Sequence) -> None:
        """Lets other requests find the blocks that both the target and the drafter have filled."""
        length = sequence.target_kv.length
        num_read = length if self._drafter_taps is None else min(length, sequence.drafter_kv.length)
        if num_read // BLOCK_SIZE > sequence.num_shared_blocks:
            hashes = self._hashes(sequence)[: num_read // BLOCK_SIZE]
            for index in range(sequence.num_shared_blocks, len(hashes)):
                self.pool.publish(sequence.target_kv.blocks[index], hashes[index])
                self._outdated.discard(hashes[index])
            sequence.num_shared_blocks = num_read // BLOCK_SIZE
        if not sequence.is_prefilled and length == self.snapshot_length(sequence) > 0:
            self._snapshots[sequence.block_hashes[-1]] = copy.deepcopy(sequence.target_kv.state)
            if len(self._snapshots) > self._max_snapshots:
                self._snapshots.popitem(last=False)

    def free(self, sequence: Sequence) -> None:
        """Takes back a request's blocks. The full ones stay cached until they are evicted."""
        self.pool.release(sequence.target_kv.blocks)
        del sequence.target_kv, sequence.drafter_kv, sequence.recorded
        sequence.pending = []
        sequence.is_prefilled = False

    def drafter_has_changed(self) -> None:
        """Marks what the drafter has cached as outdated. No request may be running."""
        self._outdated = set(self.pool.hashes)

    def clear(self) -> None:
        """Forgets every prefix. No request may be running."""
        self.pool.evict_idle()
        self._snapshots.clear()
        self._outdated.clear()
