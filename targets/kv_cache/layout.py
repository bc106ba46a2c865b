"""What a KV cache offers, and the layout of one forward pass on top of it.

A committed token lives in the slot that equals its position. The slots past a request's length are
scratch space for tree nodes, and a commit moves the accepted path to the front of that space.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from drafthead.targets.kernels.attention import attend

# (name, a tensor with the dtype, device and width, heads, slots) -> [batch, heads, slots or more,
# width]
BufferSource = Callable[[Hashable, Tensor, int, int], Tensor]


class StaticLayout(NamedTuple):
    """For a captured step, whose shapes and code must not depend on the requests' lengths."""

    starts: Tensor  # [batch, 1], the lengths
    end: int  # attention reads this many slots


def seen_slots(starts: Tensor, mask: Tensor, first: Tensor | None, end: int) -> Tensor:
    """[batch, queries, end]: the committed slots, and the scratch slots that `mask` marks.

    `first` [batch, queries] is the lowest committed slot that each query sees, if that is not 0.
    """
    slots = torch.arange(end, device=mask.device)
    seen = (slots < starts)[:, None].repeat(1, mask.shape[1], 1)
    if first is not None:
        seen &= slots >= first[..., None]
    scratch = starts + slots[: mask.shape[2]]
    return seen.scatter_(2, scratch[:, None].expand_as(mask), mask)


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, queries, slots] -> [batch, 1, queries, slots], to add to attention's scores."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None]


class AttentionLayout:
    """Where the tokens of one forward pass go, and what they see.

    `mask` is [batch, new, scratch] over each request's scratch slots, of which the pass writes the
    last `new`. A token sees the committed tokens, its ancestors and itself, so its position follows
    from their count.
    """

    def __init__(
        self, mask: Tensor, lengths: list[int] | StaticLayout, buffers: BufferSource
    ) -> None:
        self.mask = mask
        self.num_new = mask.shape[1]
        self.num_scratch = mask.shape[2]
        self._buffers = buffers
        self._slots: Tensor | None = None
        self._starts: Tensor | None = None
        self.lengths: list[int] = []  # committed tokens of each request; empty in a captured step
        if isinstance(lengths, StaticLayout):
            self._starts = lengths.starts
            self.end = lengths.end
            self._ragged = True
        else:
            self.lengths = lengths
            self.end = max(lengths) + self.num_scratch
            self._ragged = min(lengths) != max(lengths)

    # Worked out on demand, as the C++ kernel needs none of these. `cached_property` would not
    # trace.
    @property
    def starts(self) -> Tensor:
        """[batch, 1]: each request's first scratch slot."""
        if self._starts is None:
            self._starts = torch.tensor(self.lengths, device=self.mask.device)[:, None]
        return self._starts

    @property
    def positions(self) -> Tensor:
        """[batch, new]"""
        return self.starts + self.mask.sum(-1) - 1

    @property
    def _scratch_slots(self) -> Tensor:
        if self._slots is None:
            self._slots = self.starts + torch.arange(self.num_scratch, device=self.mask.device)
        return self._slots

    def buffer(self, name: Hashable, like: Tensor, heads: int) -> Tensor:
        """This batch's part of a buffer: [batch, heads, `end` slots or more, width of `like`]."""
        return self._buffers(name, like, heads, self.end)

    def write(self, buffer: Tensor, new: Tensor) -> Tensor:
        """Stores [batch, heads, new, width] in a buffer. Returns the part that attention reads."""
        used = buffer[:, :, : self.end]
        if self._ragged:
            slots = self._scratch_slots[:, None, -self.num_new :, None].to(new.device)
            used.scatter_(2, slots.expand_as(new), new)
        else:
            used[:, :, -self.num_new :] = new
        return used

    def store(self, name: Hashable, new: Tensor) -> Tensor:
        return self.write(self.buffer(name, new, new.shape[1]), new)

    def additive_mask(
        self, dtype: torch.dtype, window: int | None = None, chunk: int | None = None
    ) -> Tensor:
        """[batch, 1, new, slots].

        Windows and chunks go by position, which for a node is not its slot.
        """
        seen = seen_slots(self.starts, self.mask, None, self.end)
        if window or chunk:
            query_positions = self.positions[..., None]
            key_positions = seen.cumsum(-1) - 1
            if chunk:
                seen &= query_positions // chunk == key_positions // chunk
            elif window:
                seen &= query_positions - key_positions < window
        return additive(seen, dtype)

    # A head needs only the methods below, which a paged cache has too.
    def within(self, mask: Tensor, first: Tensor | None) -> Tensor:
        """`mask` without the scratch slots whose position lies before `first`."""
        if first is None:
            return mask
        key_positions = self.starts[..., None] + mask.cumsum(-1) - 1
        return mask & (key_positions >= first[..., None])

    def attend(
        self,
        layer: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        first: Tensor | None,
    ) -> Tensor:
        """Stores the new keys and values.

        A query sees its row of `mask`, from position `first` on.
        """
        seen = seen_slots(self.starts, self.within(mask, first), first, self.end)
        keys = self.store((layer, "keys"), keys)
        values = self.store((layer, "values"), values)
        return attend(query, keys, values, additive(seen, query.dtype))

    def store_keys_values(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.store((layer, "keys"), keys)
        self.store((layer, "values"), values)

    def remember(self, name: Hashable, states: Tensor) -> None:
        """Keeps a state for each new slot: [batch, new, width]."""
        self.store(name, states[:, None])

    def recall(self, name: Hashable, like: Tensor, slots: Tensor) -> Tensor:
        """The states remembered at `slots` [batch, count]."""
        return self.buffer(name, like, 1)[:, 0].take_along_dim(slots[..., None], 1)


class KVCache(Protocol):
    """Keys and values by request id."""

    @property
    def nbytes(self) -> int: ...

    def length(self, id: int) -> int:
        """The number of committed tokens."""

    def truncate(self, id: int, length: int) -> None:
        """Keeps a request's first tokens. With a length of 0 it also admits a new request."""

    def layout(self, ids: list[int], mask: Tensor) -> AttentionLayout: ...

    def advance(self, ids: list[int], counts: list[int]) -> None:
        """Commits each request's first scratch slots, where they lie."""

    def commit(self, ids: list[int], paths: list[list[int]]) -> None:
        """Commits, for each request, the scratch slots that its path lists."""

    def transfer(self, source: int, id: int) -> None:
        """Gives a new request all that `source` holds, if anything."""

    def copy(self, source: int, id: int, length: int) -> None:
        """Gives a new request what `source` holds of its first `length` tokens, if anything."""

    def free(self, id: int) -> None: ...


def causal(batch: int, tokens: int, device: torch.device) -> Tensor:
    """The mask of a plain run of tokens."""
    return torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril().expand(batch, -1, -1)
