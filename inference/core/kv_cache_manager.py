"""The one owner of the KV cache: it admits requests, gives them blocks, and reuses prefixes.

A prefix is a run of full blocks. Each has a hash that covers its own tokens and, through the hash
of the block before, all earlier ones. The target never writes to a block that others can find.

To go on from a prefix, layers with a window need only its last blocks, and recurrent layers need a
snapshot of their state at its very end. Both are kept at a prompt's checkpoints.
"""

import hashlib
import secrets
from array import array
from typing import NamedTuple

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.block_pool import BlockPool
from drafthead.inference.core.capacity import state_counts, window_of, window_tokens
from drafthead.inference.core.image_cache import ImageCache
from drafthead.inference.core.sequence import Sequence
from drafthead.inference.core.state_pool import StatePool
from drafthead.inference.core.window_pool import WindowPool, WindowTable
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend
from drafthead.targets.kv_cache.cache import BLOCK_SIZE, KVCache, KVSequence, blocks_for

_RESIDENT_AHEAD = 128  # tokens of each answer
_REWRITTEN = 8  # a prompt's last tokens, which a chat template may write otherwise in the next turn
_LEAST_SNAPSHOT_GAIN = 2  # blocks; for fewer, a pause and a copy of the state do not pay


def _block_hash(parent: bytes, sequence: Sequence, index: int) -> bytes:
    """Hashes all that a block's contents depend on.

    That includes the token after the block, since a head's slot reads the next token too, and the
    images that begin in it, since all images have the same tokens.
    """
    start = index * BLOCK_SIZE
    tokens = array("q", sequence.tokens[start : start + BLOCK_SIZE + 1])
    images = sequence.request.images
    digests = images.digests(start, start + BLOCK_SIZE) if images else b""
    return hashlib.sha256(parent + tokens + digests).digest()


class _Memory(NamedTuple):
    """What one model keeps of the texts in a pool."""

    cache: KVCache
    windows: WindowPool | None
    states: StatePool | None


class KVCacheManager:
    """Serves one engine's target and drafter. Engines may share a pool, but share no prefix."""

    def __init__(
        self,
        pool: BlockPool,
        backend: Backend,
        drafter: Drafter | None,
        num_lookahead_slots: int,
        config: EngineConfig,
    ) -> None:
        self.pool = pool
        self._backend = backend
        self._drafter_taps = drafter.taps if drafter else None
        self._num_lookahead_slots = num_lookahead_slots
        self.target_cache, target_windows, self.states = self._memory(backend, config)
        self.drafter_cache, drafter_windows, _ = self._memory(drafter, config)
        self._recorded_cache = KVCache(pool.num_blocks)
        self._windows_by_model = target_windows, drafter_windows
        self.window_pools = [windows for windows in self._windows_by_model if windows]
        self._least_gain = _LEAST_SNAPSHOT_GAIN if self.states else 1
        self._images = ImageCache()
        self._scope = secrets.token_hex()
        self._outdated: set[bytes] = set()  # blocks whose drafter's slots an earlier head wrote

    def _memory(self, model: Backend | Drafter | None, config: EngineConfig) -> _Memory:
        pool = self.pool
        if model is None:
            return _Memory(KVCache(pool.num_blocks), None, None)

        def make() -> _Memory:
            window = window_of(model, self._backend)
            num_slots = window_tokens(window, config) + 2 * self._num_lookahead_slots
            num_blocks = min(blocks_for(num_slots), pool.num_blocks)
            states = None
            if isinstance(model, Backend) and model.recurrent:
                states = StatePool(*state_counts(model, config))
            cache = KVCache(pool.num_blocks, states.num_places if states else 0, window, num_blocks)
            windows = WindowPool(num_blocks, pool.max_idle, window) if window else None
            return _Memory(cache, windows, states)

        return pool.memory_of(model, make)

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
            hashes.append(_block_hash(parent, sequence, index))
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
        if sequence.request.taps != self._drafter_taps or self.drafter_cache.window:
            del blocks[self._num_current(sequence, len(blocks)) :]
        while blocks and not self._can_start(hashes, len(blocks)):
            blocks.pop()
        return blocks

    def _can_start(self, hashes: list[bytes], count: int) -> bool:
        """Returns whether all that a text needs beside its first blocks is cached too."""
        if self.states and hashes[count - 1] not in self.states.snapshots:
            return False
        return all(windows.behind(hashes, count) is not None for windows in self.window_pools)

    def _checkpoints(self, sequence: Sequence, num_reused: int) -> list[int]:
        """Picks where a prompt leaves the cached blocks, as after a system prompt, and its end."""
        hashes = self._hashes(sequence)
        end = min(len(hashes), (len(sequence.tokens) - 1 - _REWRITTEN) // BLOCK_SIZE)
        fork = len(self.pool.find(hashes))
        if num_reused + self._least_gain <= fork < end:
            return [fork, end]
        return [end] if end > num_reused else []

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """Returns how many tokens of a waiting request its prefill would compute."""
        return len(sequence.tokens) - len(self._prefix(sequence)) * BLOCK_SIZE

    def would_repeat(self, sequence: Sequence, other: Sequence) -> bool:
        """Returns whether a waiting request would compute blocks that `other` is about to."""
        index = len(self._prefix(sequence)) + self._least_gain - 1
        own = self._hashes(sequence)[index : index + 1]
        return bool(own) and own == self._hashes(other)[index : index + 1]

    def _has_room(self, sequence: Sequence, shared: list[int], spare: int) -> bool:
        """Returns whether every pool has what a whole prefill needs, and some blocks to spare."""
        num_needed = self._num_needed(sequence)
        for windows in self.window_pools:
            reused = windows.behind(sequence.block_hashes, len(shared)) or []
            most = windows.most_held(PREFILL_CHUNK + self._num_lookahead_slots)
            if not windows.has_room(
                reused, min(num_needed - len(shared), most - len(reused)) + spare
            ):
                return False
        has_state = self.states is None or self.states.has_room
        return has_state and self.pool.has_room(shared, num_needed - len(shared) + spare)

    def allocate(self, sequence: Sequence, spare_blocks: int) -> bool:
        """Gives a waiting request its cached prefix and blocks for the rest, if they are there."""
        shared = self._prefix(sequence)
        if not self._has_room(sequence, shared, spare_blocks):
            return False
        if self.states or self.window_pools:
            sequence.checkpoints = self._checkpoints(sequence, len(shared))
        blocks = array("i", self.pool.take(shared, self._num_needed(sequence) - len(shared)) or ())
        length = len(shared) * BLOCK_SIZE
        sequence.num_shared_blocks = self._num_current(sequence, len(shared))
        num_drafter_read = sequence.num_shared_blocks * BLOCK_SIZE
        images = self._images.images_of(sequence.request)
        sequence.target_kv = KVSequence(self.target_cache, blocks, length, images=images)
        sequence.drafter_kv = KVSequence(self.drafter_cache, blocks, num_drafter_read)
        sequence.recorded = KVSequence(self._recorded_cache, blocks)
        models = zip(self._windows_by_model, (sequence.target_kv, sequence.drafter_kv), strict=True)
        sequence.windows = [
            WindowTable(windows, cached, sequence.block_hashes, sequence.checkpoints)
            for windows, cached in models
            if windows
        ]
        self.grow(sequence)
        if num_drafter_read < length:
            sequence.defer(sequence.recorded.read(sequence.request.taps, num_drafter_read, length))
        if self.states:
            sequence.origin = sequence.block_hashes[len(shared) - 1] if shared else None
            self.states.start(sequence.target_kv, sequence.origin)
        if not sequence.num_generated:
            sequence.num_cached_tokens = length
        return True

    def _num_needed(self, sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens) + self._num_lookahead_slots)

    def grow(self, sequence: Sequence) -> bool:
        """Gives a running request the blocks for its next step or chunk, if they are there."""
        blocks = sequence.target_kv.blocks
        num_new = self._num_needed(sequence) - len(blocks)
        taken = self.pool.take((), num_new) if num_new else []
        blocks.extend(taken or ())
        if taken is None or not sequence.windows:
            return taken is not None
        end = min(len(sequence.tokens), sequence.target_kv.length + PREFILL_CHUNK)
        num_blocks = blocks_for(end + self._num_lookahead_slots)
        return all(table.grow(num_blocks) for table in sequence.windows)

    def ready_memory(self, sequences: list[Sequence]) -> None:
        """Makes the memory for the next tokens of some answers resident, before they are decoded.

        A first write to a page can take as long as a whole step, which would mislead the tuner.
        """
        left = (one.request.params.max_new_tokens - one.num_generated for one in sequences)
        num_new = sum(blocks_for(min(count, _RESIDENT_AHEAD)) for count in left)
        caches = self.target_cache, self.drafter_cache
        for cache, windows in zip(caches, self._windows_by_model, strict=True):
            cache.make_resident(self.pool.last_after(num_new))
            if windows and cache.windowed:
                cache.windowed.make_resident(windows.last_after(num_new))

    def next_pause(self, sequence: Sequence) -> int:
        """Returns how far a prefill may read before it needs a snapshot or more blocks, or is done."""
        length = sequence.target_kv.length
        pauses = [count * BLOCK_SIZE for count in sequence.checkpoints] if self.states else []
        if sequence.windows:
            pauses.append(length + PREFILL_CHUNK)
        return min([len(sequence.tokens), *(pause for pause in pauses if pause > length)])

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
        for table in sequence.windows:
            table.slide(self._hashes(sequence))
        if (
            self.states
            and not sequence.is_prefilled
            and length / BLOCK_SIZE in sequence.checkpoints
        ):
            key = sequence.block_hashes[length // BLOCK_SIZE - 1]
            self.states.save(sequence.target_kv, key, sequence.origin)

    def free(self, sequence: Sequence) -> None:
        """Takes back a request's blocks. The full ones stay cached until they are evicted."""
        self.pool.release(sequence.target_kv.blocks)
        while sequence.windows:
            sequence.windows.pop().free()
        if self.states:
            self.states.free(sequence.target_kv)
        del sequence.target_kv, sequence.drafter_kv, sequence.recorded
        sequence.pending = []
        sequence.is_prefilled = False

    def drafter_has_changed(self) -> None:
        """Marks what the drafter has cached as outdated. No request may be running."""
        self._outdated = set(self.pool.hashes)

    def clear(self) -> None:
        """Forgets every prefix and image. No request may be running."""
        self._images.clear()
        for pool in self.pool, *self.window_pools:
            pool.evict_idle()
        if self.states:
            self.states.snapshots.clear()
        self._outdated.clear()
