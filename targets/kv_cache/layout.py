"""Works out where a pass's tokens go in the KV cache, and what each of them sees."""

from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor

from drafthead.targets.kv_cache.batch import Counts, KVBatch, locate
from drafthead.targets.kv_cache.cache import BLOCK_SIZE
from drafthead.targets.vision.images import ImageChunk


def causal(batch: int, tokens: int, device: torch.device) -> Tensor:
    """Returns the mask of a plain run of tokens."""
    return torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril().expand(batch, -1, -1)


def padded_causal(counts: Tensor, tokens: int) -> Tensor:
    """Returns the mask of runs of `counts` tokens, whose padding sees what the last token sees."""
    slots = torch.arange(tokens, device=counts.device)
    return (slots <= slots[:, None]) & (slots < counts[:, None, None])


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns [batch, queries, slots] into [batch, 1, queries, slots], to add to attention's scores."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None]


class AttentionLayout:
    """Addresses the KV cache for one forward pass over [batch, new] tokens.

    `mask` is [batch, new, scratch] over each row's scratch slots, of which the pass writes the last
    `new`. A token sees the committed tokens, its ancestors and itself, so its position follows from
    their count. With `counts`, only so many tokens of each row are real, and the rest is padding.
    In a prefill each row is a plain run of tokens, which recurrent layers commit at once. `images`
    are those among the tokens of a single row.

    The tensors are worked out on demand, since the C++ kernel needs none of them.
    """

    def __init__(
        self,
        batch: KVBatch,
        mask: Tensor,
        counts: Counts | None = None,
        is_prefill: bool = False,
        window: int | None = None,
        images: ImageChunk | None = None,
    ) -> None:
        self.images = images
        self._window = window
        self._by_window: dict[int, AttentionLayout] = {}
        self.batch = batch
        self.is_prefill = is_prefill
        self.cache = batch.cache
        self.mask = mask
        self.num_new = mask.shape[1]
        self.num_scratch = mask.shape[2]
        self.counts = [self.num_new] * len(mask) if counts is None else counts
        self._is_padded = counts is not None
        for row, sequence in enumerate(batch.sequences):
            end = sequence.length + self.num_scratch - self.num_new + self.counts[row]
            assert end <= len(sequence.blocks) * BLOCK_SIZE, "a text has outgrown its blocks"

    def through(self, window: int | None) -> "AttentionLayout":
        """Returns the layout for layers with a window. It gathers only the slots that they can see."""
        if not window:
            return self
        if window not in self._by_window:
            batch = self.batch.in_window() if window <= self.cache.window else self.batch
            counts = self.counts if self._is_padded else None
            self._by_window[window] = AttentionLayout(
                batch, self.mask, counts, self.is_prefill, window
            )
        return self._by_window[window]

    @cached_property
    def _on_device(self) -> tuple[Tensor, Tensor]:
        return self.batch.on_device(self.num_scratch, self.mask.device)

    @property
    def starts(self) -> Tensor:
        """Each row's first scratch slot, [batch, 1]."""
        return self._on_device[0]

    @property
    def tables(self) -> Tensor:
        """Each row's block table, int32 [batch, blocks]."""
        return self._on_device[1]

    @cached_property
    def last_tokens(self) -> Tensor:
        """The index of each row's last real token among the new ones, [batch, 1]."""
        if not self._is_padded:
            return torch.full_like(self.starts, self.num_new - 1)
        return torch.as_tensor(self.counts, device=self.mask.device)[:, None] - 1

    @cached_property
    def ends(self) -> Tensor:
        """The slot after each row's last real token, [batch, 1]."""
        return self.starts + self.last_tokens + (self.num_scratch - self.num_new + 1)

    @cached_property
    def positions(self) -> Tensor:
        """The position of each new token, [batch, new]."""
        return self.starts + self.mask.sum(-1) - 1

    @cached_property
    def shifted_positions(self) -> Tensor | None:
        """The positions for RoPE, [batch, new], where earlier images have moved them."""
        offsets = self.batch.rope_offsets(self.mask.device)
        return None if offsets is None else self.positions + offsets

    @property
    def rope_positions(self) -> Tensor:
        """The position by which each new token is turned, unless `images` have one for each axis."""
        return self.positions if self.shifted_positions is None else self.shifted_positions

    def mask_for(self, has_window: bool) -> Tensor:
        """Returns `mask` for a kind of layer, with what the tokens of an image see ahead of them."""
        if not (self.images and self.images.sees_ahead(has_window)):
            return self.mask
        slots = torch.arange(self.num_new)
        return (slots <= (slots + self.images.ahead)[None, :, None]).to(self.mask.device)

    @cached_property
    def new_slots(self) -> tuple[Tensor, Tensor]:
        """The block and the offset of each new token, [batch, new] each."""
        first = self.num_scratch - self.num_new
        slots = torch.arange(first, self.num_scratch, device=self.mask.device)
        return locate(self.tables, self.starts + slots)

    @cached_property
    def _slots(self) -> Tensor:
        """The slots that `gather` copies, [batch or 1, slots]."""
        count = self.tables.shape[1] * BLOCK_SIZE
        if not self._window:
            return torch.arange(count, device=self.mask.device)[None]
        count = min(count, self._window - 1 + self.num_scratch)
        first = (self.starts - (self._window - 1)).clamp(min=0)
        return first + torch.arange(count, device=self.mask.device)

    @cached_property
    def _gathered_slots(self) -> tuple[Tensor, Tensor]:
        # A masked slot still enters the product with the values, and one past a row's end holds
        # what another request left there, which may be NaN. The row's own last slot stands in.
        return locate(self.tables, torch.minimum(self._slots, self.ends - 1))

    def write(self, buffer: Tensor, new: Tensor) -> None:
        """Stores [batch, new, heads, width] in a buffer of the cache."""
        blocks, offsets = self.new_slots
        buffer[blocks.to(buffer.device), :, offsets.to(buffer.device)] = new

    def gather(self, buffer: Tensor) -> Tensor:
        """Copies the rows' slots out of a buffer, as [batch, heads, slots, width]."""
        blocks, offsets = self._gathered_slots
        by_head = buffer.transpose(0, 1)[:, blocks.to(buffer.device), offsets.to(buffer.device)]
        return by_head.transpose(0, 1)

    def recall(self, name: Hashable, slots: Tensor) -> Tensor:
        """Returns the vectors that a buffer of one head has in the slots [batch, count]."""
        blocks, offsets = locate(self.tables, slots)
        return self.cache.buffers[name][blocks, 0, offsets]

    def seen(self, mask: Tensor, first: Tensor | None = None) -> Tensor:
        """Spreads a mask over all gathered slots, as [batch, queries, slots].

        `first` [batch, queries] is the lowest committed slot that each query sees, if that is not 0.
        """
        seen = (self._slots < self.starts)[:, None].repeat(1, mask.shape[1], 1)
        if first is not None:
            seen &= self._slots[:, None] >= first[..., None]
        scratch = self.starts - self._slots[:, :1] + torch.arange(mask.shape[2], device=mask.device)
        return seen.scatter_(2, scratch[:, None].expand_as(mask), mask)

    def first_seen(self, window: int | None) -> Tensor | None:
        """Returns the first position that each new token sees through a window, [batch, new]."""
        return self.positions - (window - 1) if window else None

    def within(self, mask: Tensor, first: Tensor | None) -> Tensor:
        """Returns `mask` without the scratch slots whose position lies before `first`."""
        if first is None:
            return mask
        key_positions = self.starts[..., None] + mask.cumsum(-1) - 1
        return mask & (key_positions >= first[..., None])
