"""The memory of a paged KV cache, and one text's place in it.

A text's slots are numbered from 0, and its block table says where each run of BLOCK_SIZE slots
lies. A committed token lives in the slot that equals its position. The slots past a text's length
are scratch space for a draft, and a commit moves the accepted path to the front of that space.

Layers with a window may keep their slots in a second cache, under a second table, in which the
blocks behind the window are gone. A text's recurrent state has two slots of its own, which take
turns: a pass reads the committed one and writes the other.
"""

import copy
import math
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from drafthead.targets.vision.images import ImageChunk, Images

BLOCK_SIZE = 16  # slots
NULL_BLOCK = 0  # belongs to no text; tables are padded with it, so padding writes there
_ALIGNMENT = 4096  # bytes, so that one head of a block lies in as few pages of memory as it can


def blocks_for(num_slots: int) -> int:
    return (num_slots + BLOCK_SIZE - 1) // BLOCK_SIZE


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Allocates zeros. On a CPU, a page of them takes up memory only once it is written to."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    nbytes = math.prod(shape) * like.itemsize
    memory = torch.from_numpy(np.zeros(nbytes + _ALIGNMENT, np.uint8))
    start = -memory.data_ptr() % _ALIGNMENT
    return memory[start : start + nbytes].view(like.dtype).view(shape)


class KVCache:
    """Holds what one model keeps for each slot, in blocks 1 to `num_blocks`."""

    def __init__(
        self, num_blocks: int, num_texts: int = 0, window: int = 0, num_window_blocks: int = 0
    ) -> None:
        self.num_blocks = num_blocks
        # Text i has the state slots 2i and 2i + 1. Slot 0 stays zero, and padding writes to slot 1.
        self._num_state_slots = 2 * (num_texts + 1)
        self.states: dict[Hashable, Tensor] = {}  # each [state slots, ...]
        self.window = window
        self.windowed = KVCache(num_window_blocks) if window else None  # for windows up to that
        self.buffers: dict[Hashable, Tensor] = {}  # each [blocks, heads, BLOCK_SIZE, width]
        self._num_resident = 0  # blocks

    @property
    def bytes_per_token(self) -> int:
        """The size of a slot, which is known once a forward pass has run."""
        return sum(buffer[0, :, 0].nbytes for buffer in self.buffers.values())

    def buffer(self, name: Hashable, like: Tensor, num_heads: int = 1) -> Tensor:
        """Returns a buffer, and allocates it at first with the dtype, device and width of `like`."""
        if name not in self.buffers:
            shape = (self.num_blocks + 1, num_heads, BLOCK_SIZE, like.shape[-1])
            self.buffers[name] = _zeros(shape, like)
        return self.buffers[name]

    def state_buffer(self, name: Hashable, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Returns a recurrent layer's states, and allocates them at first."""
        if name not in self.states:
            self.states[name] = _zeros((self._num_state_slots, *shape), like)
        return self.states[name]

    def make_resident(self, last_block: int) -> None:
        """Has the system back a CPU's buffers up to a block, whose contents stay as they are."""
        for buffer in self.buffers.values():
            if buffer.is_cpu and last_block > self._num_resident:
                pages = buffer[self._num_resident + 1 : last_block + 1].view(torch.uint8)
                pages.flatten()[::_ALIGNMENT].add_(0)
        if self.buffers:
            self._num_resident = max(self._num_resident, last_block)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """Copies slots within every buffer. Each argument is [2, ...]: blocks, and offsets in them."""
        for buffer in self.buffers.values():
            blocks, offsets = sources.to(buffer.device)
            new_blocks, new_offsets = destinations.to(buffer.device)
            buffer[new_blocks, :, new_offsets] = buffer[blocks, :, offsets]


class SavedState(NamedTuple):
    state: Any
    in_slot: dict[Hashable, Tensor]


@dataclass(eq=False, slots=True)
class KVSequence:
    """What one model has cached of one text. A target and its drafter share the block table."""

    cache: KVCache
    blocks: "array[int]"
    length: int = 0  # committed tokens
    state: Any = None  # what the model keeps outside the cache, such as a recurrent state
    state_slot: int = 0  # the committed one
    window_blocks: "array[int] | None" = None  # its table in `cache.windowed`
    images: Images | None = None  # of the text's prompt. Only the target reads them

    @classmethod
    def alone(cls, num_slots: int, window: int = 0) -> Self:
        """Makes an empty one with a cache of its own, for work outside an engine."""
        return cls.several([num_slots], window)[0]

    @classmethod
    def several(cls, num_slots: list[int], window: int = 0) -> list[Self]:
        """Makes empty ones that share a cache of their own."""
        num_blocks = sum(map(blocks_for, num_slots))
        cache = KVCache(num_blocks, len(num_slots), window, num_blocks)
        sequences = []
        first = NULL_BLOCK + 1
        for text, count in enumerate(map(blocks_for, num_slots), 1):
            blocks = array("i", range(first, first + count))
            sequences.append(cls(cache, blocks, state_slot=2 * text, window_blocks=blocks))
            first += count
        return sequences

    @property
    def rope_offset(self) -> int:
        """What a token behind all images adds to its slot, to get its position for RoPE."""
        return self.images.rope_offset if self.images else 0

    def chunk_end(self, end: int) -> int:
        """Returns where a prefill pass that should end at `end` can end."""
        return self.images.chunk_end(self.length, end) if self.images else end

    def image_chunk(self, end: int) -> ImageChunk | None:
        """Returns what images change in a prefill pass that ends at `end`."""
        return self.images.chunk(self.length, end) if self.images else None

    def advance(self, count: int) -> None:
        """Commits the first scratch slots where they lie, and the state that was written for them."""
        self.length += count
        self.state_slot ^= 1

    def saved_state(self) -> SavedState:
        """Returns a copy of all that no block holds."""
        in_slot = {name: one[self.state_slot].clone() for name, one in self.cache.states.items()}
        return SavedState(copy.deepcopy(self.state), in_slot)

    def restore_state(self, saved: SavedState) -> None:
        self.state = copy.deepcopy(saved.state)
        for name, state in saved.in_slot.items():
            self.cache.states[name][self.state_slot] = state

    def in_window(self) -> "KVSequence":
        """Returns the text, at its present length, as the layers with a window keep it."""
        assert self.cache.windowed and self.window_blocks is not None
        return KVSequence(self.cache.windowed, self.window_blocks, self.length)

    def locate(self, slot: int) -> tuple[int, int]:
        """Returns a slot's block, and its offset in that."""
        return self.blocks[slot // BLOCK_SIZE], slot % BLOCK_SIZE

    def _index(self, start: int, end: int) -> tuple[Tensor, int, Tensor]:
        slots = np.arange(start, end)
        blocks = np.array(self.blocks, np.int64)[slots // BLOCK_SIZE]
        return torch.from_numpy(blocks), 0, torch.from_numpy(slots % BLOCK_SIZE)

    def write(self, name: Hashable, start: int, vectors: Tensor) -> None:
        """Keeps vectors [tokens, width] in the slots from `start` on."""
        self.cache.buffer(name, vectors)[self._index(start, start + len(vectors))] = vectors

    def read(self, name: Hashable, start: int, end: int) -> Tensor:
        """Returns a copy of the vectors that `write` kept in some slots."""
        return self.cache.buffers[name][self._index(start, end)]
