"""The memory of a paged KV cache, and one text's place in it.

A text's slots are numbered from 0, and its block table says where each run of BLOCK_SIZE slots
lies. A committed token lives in the slot that equals its position. The slots past a text's length
are scratch space for a draft, and a commit moves the accepted path to the front of that space.
"""

import math
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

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

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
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


@dataclass(eq=False, slots=True)
class KVSequence:
    """What one model has cached of one text. A target and its drafter share the block table."""

    cache: KVCache
    blocks: "array[int]"
    length: int = 0  # committed tokens
    state: Any = None  # what the model does not keep by slot, such as a recurrent state

    @classmethod
    def alone(cls, num_slots: int) -> Self:
        """Makes an empty one with a cache of its own, for work outside an engine."""
        return cls.several([num_slots])[0]

    @classmethod
    def several(cls, num_slots: list[int]) -> list[Self]:
        """Makes empty ones that share a cache of their own."""
        cache = KVCache(sum(map(blocks_for, num_slots)))
        sequences = []
        first = NULL_BLOCK + 1
        for count in map(blocks_for, num_slots):
            sequences.append(cls(cache, array("i", range(first, first + count))))
            first += count
        return sequences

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
