"""The slot cache: preallocated keys and values for rows of different lengths.

A committed token lives in the slot that equals its position. The slots past a row's length are scratch space for
tree nodes; committing moves the accepted path to the front of that space.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

_SLOT_BLOCK = 128


class StaticLayout(NamedTuple):
    """For a captured step, whose shapes and code must not depend on the rows' lengths."""

    starts: Tensor  # [rows, 1], the lengths
    end: int  # attention reads this many slots


class DenseKVCache:
    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.pinned: StaticLayout | None = None
        self.buffers: dict[Hashable, Tensor] = {}  # each [rows, heads, slots, width]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    def truncate(self, row: int, length: int) -> None:
        self.lengths += [0] * (row + 1 - len(self.lengths))
        self.lengths[row] = length

    def buffer(self, name: Hashable, like: Tensor, heads: int, slots: int) -> Tensor:
        """The named buffer, grown to hold every row and `slots` slots."""
        old, rows = self.buffers.get(name), len(self.pinned.starts if self.pinned else self.lengths)
        if old is not None and old.shape[0] >= rows and old.shape[2] >= slots:
            return old
        held_rows, held_slots = (0, 0) if old is None else (old.shape[0], old.shape[2])
        rows = held_rows if rows <= held_rows else 1 << (rows - 1).bit_length()
        slots = held_slots if slots <= held_slots else (slots * 5 // 4 // _SLOT_BLOCK + 1) * _SLOT_BLOCK
        # Zeros, since a masked slot still enters the product with the values and must be finite.
        new = self.buffers[name] = like.new_zeros(rows, heads, slots, like.shape[-1])
        if old is not None:
            new[:held_rows, :, :held_slots] = old
        return new

    def advance(self, counts: list[int]) -> None:
        for row, count in enumerate(counts):
            self.lengths[row] += count

    def keep(self, paths: Tensor) -> None:
        """The moves of `commit` for a pinned cache, from paths [rows, depth] on the device."""
        assert self.pinned is not None
        starts = self.pinned.starts
        sources, places = starts + paths, starts + torch.arange(paths.shape[1], device=paths.device)
        for buffer in self.buffers.values():
            shape = (-1, buffer.shape[1], -1, buffer.shape[3])
            kept = buffer[: len(paths)].gather(2, sources[:, None, :, None].expand(shape))
            buffer[: len(paths)].scatter_(2, places[:, None, :, None].expand(shape), kept)

    def commit(self, paths: list[list[int]]) -> None:
        """Keeps, for each of the first rows, the scratch slots that its path lists."""
        moves = []
        for row, path in enumerate(paths):
            start = self.lengths[row]
            moves += [(row, start + node, start + depth) for depth, node in enumerate(path) if node != depth]
            self.lengths[row] += len(path)
        if moves and self.buffers:
            index = torch.tensor(moves, device=next(iter(self.buffers.values())).device).T
            for buffer in self.buffers.values():
                rows, sources, places = index.to(buffer.device)
                buffer[rows, :, places] = buffer[rows, :, sources]

    def move(self, source: int, row: int) -> None:
        length = self.lengths[row] = self.lengths[source]
        for buffer in self.buffers.values():
            buffer[row, :, :length] = buffer[source, :, :length]


class AttentionLayout:
    """One forward pass over consecutive rows of a cache: where its tokens go and what they see.

    `visible` is [rows, new, scratch] over each row's scratch slots, of which the pass writes the last `new`.
    A token sees its row's committed tokens, its ancestors and itself, so its position follows from their count.
    """

    def __init__(self, cache: DenseKVCache, visible: Tensor, first_row: int = 0) -> None:
        batch, self.new, self.scratch = visible.shape
        self.cache, self.visible, self.rows = cache, visible, slice(first_row, first_row + batch)
        lengths = [] if cache.pinned else cache.lengths[self.rows]
        self._starts = cache.pinned.starts if cache.pinned else None
        self.end = cache.pinned.end if cache.pinned else max(lengths) + self.scratch
        self.ragged = cache.pinned is not None or min(lengths) != max(lengths)
        self._lengths = lengths
        self._slots: Tensor | None = None

    # Worked out on demand, since the native kernel needs none of these. `cached_property` would not trace.
    @property
    def starts(self) -> Tensor:
        if self._starts is None:
            self._starts = torch.tensor(self._lengths, device=self.visible.device)[:, None]
        return self._starts

    @property
    def positions(self) -> Tensor:
        """[rows, new]"""
        return self.starts + self.visible.sum(-1) - 1

    @property
    def _scratch_slots(self) -> Tensor:
        if self._slots is None:
            self._slots = self.starts + torch.arange(self.scratch, device=self.starts.device)
        return self._slots

    def write(self, buffer: Tensor, new: Tensor) -> Tensor:
        """Stores [rows, heads, new, width] in a buffer, and returns the part of it that attention reads."""
        used = buffer[self.rows, :, : self.end]
        if self.ragged:
            slots = self._scratch_slots[:, None, -self.new :, None].to(new.device)
            used.scatter_(2, slots.expand_as(new), new)
        else:
            used[:, :, -self.new :] = new
        return used

    def store(self, name: Hashable, new: Tensor) -> Tensor:
        return self.write(self.cache.buffer(name, new, new.shape[1], self.end), new)

    def mask(self, dtype: torch.dtype, window: int | None = None, chunk: int | None = None) -> Tensor:
        """Additive [rows, 1, new, slots]. Windows and chunks go by position, which for a node is not its slot."""
        slots = torch.arange(self.end, device=self.starts.device)
        seen = (slots < self.starts)[:, None].repeat(1, self.new, 1)
        seen.scatter_(2, self._scratch_slots[:, None].expand_as(self.visible), self.visible)
        if window or chunk:
            queries, keys = self.positions[..., None], seen.cumsum(-1) - 1
            seen &= queries // chunk == keys // chunk if chunk else queries - keys < (window or 0)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None]


def causal(rows: int, tokens: int, device: torch.device) -> Tensor:
    """The `visible` of a plain run of tokens."""
    return torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril().expand(rows, -1, -1)
