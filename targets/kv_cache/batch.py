"""The texts that one forward pass continues, as the host or a CUDA graph knows them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drafthead.targets.kv_cache.cache import (
    BLOCK_SIZE,
    NULL_BLOCK,
    KVCache,
    KVSequence,
    blocks_for,
)

# The real tokens of each row, before its padding. In a CUDA graph they lie on the device.
Counts = Sequence[int] | Tensor


def locate(tables: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the block and the offset of each of the slots [batch, count]."""
    return tables.gather(1, slots // BLOCK_SIZE).long(), slots % BLOCK_SIZE


class KVBatch(ABC):
    """Says how long each text of a batch is, and where it lies in one cache."""

    cache: KVCache
    sequences: Sequence[KVSequence]  # none in a CUDA graph
    # Left by a pass whose recurrent states wait for the last node of each accepted path, [batch].
    form_states: Callable[[Tensor], None] | None = None

    @abstractmethod
    def in_window(self) -> "KVBatch":
        """Returns the same texts in `cache.windowed`."""

    @abstractmethod
    def state_slots(self, device: torch.device) -> Tensor:
        """Returns the slot of each row's committed recurrent state, [batch]."""

    @abstractmethod
    def rope_offsets(self, device: torch.device) -> Tensor | None:
        """Returns each row's `KVSequence.rope_offset` as [batch, 1], unless all are known to be 0."""

    @abstractmethod
    def on_device(self, num_scratch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the lengths [batch, 1], and block tables that reach past the scratch slots."""

    @abstractmethod
    def keep_last(self, name: Hashable, vectors: Tensor, counts: Counts) -> None:
        """Keeps vectors [batch, 1, width], each in the last of its row's first `count` scratch slots."""

    @abstractmethod
    def last(self, name: Hashable) -> Tensor:
        """Returns the vectors [batch, 1, width] that were kept in each row's last committed slot."""


class HostBatch(KVBatch):
    """The batch of an eager pass, which follows its sequences as they grow."""

    def __init__(self, sequences: Sequence[KVSequence]) -> None:
        self.sequences = sequences
        self.cache = sequences[0].cache

    def in_window(self) -> "HostBatch":
        return HostBatch([sequence.in_window() for sequence in self.sequences])

    def state_slots(self, device: torch.device) -> Tensor:
        return torch.tensor([sequence.state_slot for sequence in self.sequences], device=device)

    def rope_offsets(self, device: torch.device) -> Tensor | None:
        offsets = [sequence.rope_offset for sequence in self.sequences]
        return torch.tensor(offsets, device=device)[:, None] if any(offsets) else None

    def fill_tables(self, tables: NDArray[np.int32]) -> NDArray[np.int32]:
        """Writes the block tables into the first rows of an array, and pads the rest."""
        tables.fill(NULL_BLOCK)
        for row, sequence in enumerate(self.sequences):
            blocks = sequence.blocks[: tables.shape[1]]
            tables[row, : len(blocks)] = blocks
        return tables

    def tables(self, num_scratch: int) -> NDArray[np.int32]:
        width = blocks_for(max(sequence.length for sequence in self.sequences) + num_scratch)
        return self.fill_tables(np.empty((len(self.sequences), width), np.int32))

    def on_device(self, num_scratch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        starts = torch.tensor([[sequence.length] for sequence in self.sequences], device=device)
        return starts, torch.from_numpy(self.tables(num_scratch)).to(device)

    def keep_last(self, name: Hashable, vectors: Tensor, counts: Counts) -> None:
        buffer = self.cache.buffer(name, vectors)
        for row, sequence in enumerate(self.sequences):
            block, offset = sequence.locate(sequence.length + int(counts[row]) - 1)
            buffer[block, :, offset] = vectors[row]

    def last(self, name: Hashable) -> Tensor:
        buffer = self.cache.buffers[name]
        places = [sequence.locate(sequence.length - 1) for sequence in self.sequences]
        vectors = [buffer[block, None, :, offset] for block, offset in places]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors)

    def advance(self, counts: Sequence[int]) -> None:
        """Commits each row's first scratch slots, where they lie."""
        for sequence, count in zip(self.sequences, counts, strict=True):
            sequence.advance(count)

    def commit(self, paths: Sequence[Sequence[int]]) -> None:
        """Commits, for each row, the scratch slots that its path lists."""
        moves = [
            (sequence.locate(sequence.length + node), sequence.locate(sequence.length + depth))
            for sequence, path in zip(self.sequences, paths, strict=True)
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves:
            self.cache.move(*torch.from_numpy(np.array(moves).transpose(1, 2, 0)))
            if self.cache.windowed:
                self.in_window().commit(paths)
        self.advance([len(path) for path in paths])


class StaticBatch(KVBatch):
    """The batch of a CUDA graph: tensors at fixed addresses, which the host refills."""

    sequences = ()

    def __init__(
        self,
        cache: KVCache,
        starts: Tensor,
        tables: Tensor,
        window_tables: Tensor | None = None,
        state_slots: Tensor | None = None,
        rope_offsets: Tensor | None = None,
    ) -> None:
        self.cache = cache
        self._starts = starts
        self._tables = tables
        self._window_tables = window_tables
        self._state_slots = state_slots
        self._rope_offsets = rope_offsets

    def in_window(self) -> "StaticBatch":
        assert self.cache.windowed and self._window_tables is not None
        return StaticBatch(self.cache.windowed, self._starts, self._window_tables)

    def state_slots(self, device: torch.device) -> Tensor:
        assert self._state_slots is not None
        return self._state_slots

    def rope_offsets(self, device: torch.device) -> Tensor | None:
        return self._rope_offsets

    def on_device(self, num_scratch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        return self._starts, self._tables

    def keep_last(self, name: Hashable, vectors: Tensor, counts: Counts) -> None:
        assert isinstance(counts, Tensor)
        blocks, offsets = locate(self._tables, self._starts + counts[:, None] - 1)
        self.cache.buffer(name, vectors)[blocks, 0, offsets] = vectors

    def last(self, name: Hashable) -> Tensor:
        blocks, offsets = locate(self._tables, (self._starts - 1).clamp(min=0))
        return self.cache.buffers[name][blocks, 0, offsets]

    def compact(self, paths: Tensor) -> None:
        """Makes the moves of a commit, for paths [batch, depth]. The host advances the lengths."""
        depths = torch.arange(paths.shape[1], device=paths.device)
        self.cache.move(
            torch.stack(locate(self._tables, self._starts + paths)),
            torch.stack(locate(self._tables, self._starts + depths)),
        )
        if self.cache.windowed:
            self.in_window().compact(paths)
