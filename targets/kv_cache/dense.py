"""A KV cache with a preallocated row for each request. No other file knows row numbers."""

import math
from collections.abc import Hashable
from functools import partial
from itertools import count

import torch
from torch import Tensor

from drafthead.targets.kv_cache.layout import AttentionLayout, StaticLayout

_SLOT_BLOCK = 128


class DenseKVCache:
    """A forward reads consecutive rows, so a batch in another order makes rows change places."""

    def __init__(self) -> None:
        self.buffers: dict[Hashable, Tensor] = {}  # each [rows, heads, slots, width]
        self.static: StaticLayout | None = None  # set while a step is captured
        self._rows: dict[int, int] = {}  # by request id
        self._lengths: dict[int, int] = {}
        self._num_rows = 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    @property
    def slot_bytes(self) -> int:
        """For one token of one request, once a forward has run."""
        return sum(buffer[0, :, 0].nbytes for buffer in self.buffers.values())

    def length(self, id: int) -> int:
        return self._lengths[id]

    def truncate(self, id: int, length: int) -> None:
        if id not in self._rows:
            assert length == 0, "a new request has nothing cached"
            self._rows[id] = self._vacant_row(0)
        self._lengths[id] = length

    def transfer(self, source: int, id: int) -> None:
        if source in self._rows:
            self._rows[id] = self._rows.pop(source)
            self._lengths[id] = self._lengths.pop(source)

    def copy(self, source: int, id: int, length: int) -> None:
        if source not in self._rows:
            return
        length = min(length, self._lengths[source])
        self.truncate(id, 0)
        self.reserve(0)
        for buffer in self.buffers.values():
            buffer[self._rows[id], :, :length] = buffer[self._rows[source], :, :length]
        self._lengths[id] = length

    def free(self, id: int) -> None:
        self._rows.pop(id, None)
        self._lengths.pop(id, None)

    def layout(self, ids: list[int], mask: Tensor) -> AttentionLayout:
        if self.static:
            return AttentionLayout(mask, self.static, partial(self._view, 0, len(mask)))
        first = self._rows[ids[0]]
        if any(self._rows[id] != row for row, id in enumerate(ids, first)):
            self.arrange(ids)
            first = 0
        lengths = [self._lengths[id] for id in ids]
        return AttentionLayout(mask, lengths, partial(self._view, first, len(ids)))

    def advance(self, ids: list[int], counts: list[int]) -> None:
        for id, num_tokens in zip(ids, counts, strict=True):
            self._lengths[id] += num_tokens

    def commit(self, ids: list[int], paths: list[list[int]]) -> None:
        moves = []
        for id, path in zip(ids, paths, strict=True):
            start = self._lengths[id]
            for depth, node in enumerate(path):
                if node != depth:
                    moves.append((self._rows[id], start + node, start + depth))
            self._lengths[id] += len(path)
        if not moves or not self.buffers:
            return
        device = next(iter(self.buffers.values())).device
        index = torch.tensor(moves, device=device).T
        for buffer in self.buffers.values():
            rows, sources, destinations = index.to(buffer.device)
            buffer[rows, :, destinations] = buffer[rows, :, sources]

    def compact(self, paths: Tensor) -> None:
        """The moves of `commit` inside a captured step, from paths [batch, depth] on the device."""
        assert self.static is not None
        sources = self.static.starts + paths
        destinations = self.static.starts + torch.arange(paths.shape[1], device=paths.device)
        for buffer in self.buffers.values():
            rows = buffer[: len(paths)]
            shape = (-1, buffer.shape[1], -1, buffer.shape[3])
            kept = rows.gather(2, sources[:, None, :, None].expand(shape))
            rows.scatter_(2, destinations[:, None, :, None].expand(shape), kept)

    def arrange(self, ids: list[int], padding: int = 0) -> None:
        """Moves the requests to the first rows, in order, and vacates `padding` more."""
        end = len(ids) + padding
        self._num_rows = max(self._num_rows, end)
        for row, id in enumerate(ids):
            if self._rows[id] != row:
                self._move(id, row)
        for id, row in list(self._rows.items()):
            if len(ids) <= row < end:
                self._move(id, self._vacant_row(end))

    def reserve(self, slots: int) -> None:
        """Grows every buffer to hold all rows and this many slots."""
        for name, buffer in self.buffers.items():
            self._grown(name, buffer, buffer.shape[1], slots)

    def trim(self) -> None:
        """Shrinks every buffer to what the requests hold."""
        self.arrange(list(self._rows))
        self._num_rows = len(self._rows)
        # Whole blocks, as the CPU kernel reads no other.
        slots = math.ceil(max(self._lengths.values(), default=0) / _SLOT_BLOCK) * _SLOT_BLOCK
        for name, buffer in self.buffers.items():
            self.buffers[name] = buffer[: self._num_rows, :, :slots].clone()

    def _vacant_row(self, lowest: int) -> int:
        taken = set(self._rows.values())
        row = next(row for row in count(lowest) if row not in taken)
        self._num_rows = max(self._num_rows, row + 1)
        return row

    def _move(self, id: int, row: int) -> None:
        """Whichever request has that row gets this one's in exchange."""
        old_row = self._rows[id]
        other = next((other for other, taken in self._rows.items() if taken == row), None)
        length = self._lengths[id]
        other_length = 0 if other is None else self._lengths[other]
        self.reserve(0)
        for buffer in self.buffers.values():
            displaced = buffer[row, :, :other_length].clone()
            buffer[row, :, :length] = buffer[old_row, :, :length]
            buffer[old_row, :, :other_length] = displaced
        self._rows[id] = row
        if other is not None:
            self._rows[other] = old_row

    def _view(
        self, first: int, batch: int, name: Hashable, like: Tensor, heads: int, slots: int
    ) -> Tensor:
        return self._grown(name, like, heads, slots)[first : first + batch]

    def _grown(self, name: Hashable, like: Tensor, heads: int, slots: int) -> Tensor:
        old = self.buffers.get(name)
        old_rows = 0 if old is None else old.shape[0]
        old_slots = 0 if old is None else old.shape[2]
        if old is not None and old_rows >= self._num_rows and old_slots >= slots:
            return old
        rows = max(old_rows, 1 << (self._num_rows - 1).bit_length())
        if slots > old_slots:
            slots = (slots * 5 // 4 // _SLOT_BLOCK + 1) * _SLOT_BLOCK
        # Zeros, since a masked slot still enters the product with the values and must be finite.
        new = like.new_zeros(rows, heads, max(slots, old_slots), like.shape[-1])
        if old is not None:
            new[:old_rows, :, :old_slots] = old
        self.buffers[name] = new
        return new
