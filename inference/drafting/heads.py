"""Drafting with any head, through its own forward: one drafter for each schedule.

A head's KV cache has a slot for each token that the target has read.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.heads.layers import Attend, select
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.heads_cpu import kernel_drafter
from drafthead.targets.attention import attend
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.cache.base import AttentionLayout, causal
from drafthead.targets.cache.dense import DenseKVCache
from drafthead.targets.kernels.linear import memory, packed_bytes
from drafthead.targets.target import Target

H = TypeVar("H", bound=Head)


def _cached_attention(layout: AttentionLayout, mask_of: Callable[[int], Tensor], keep: Tensor | None = None) -> Attend:
    """`mask_of` gives a layer's additive mask."""

    def mix(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        mask = mask_of(layer)
        query_mask = mask if query.shape[2] == layout.num_new else select(mask[:, 0], keep)[:, None]
        keys = layout.store((layer, "keys"), keys)
        values = layout.store((layer, "values"), values)
        return attend(query, keys, values, query_mask)

    return mix


class HeadDrafter(Drafter, Generic[H]):
    def __init__(self, head: H, target: Target) -> None:
        self.head = head
        self.target = target
        self.taps = head.config.taps
        self.vocab = head.vocab
        self.max_depth = head.max_depth
        self.clear()

    def clear(self) -> None:
        self.cache = DenseKVCache()
        # Of the draft under way.
        self._ids: list[int] = []
        self._state = torch.empty(0)
        self._depth = 0

    @abstractmethod
    def _read(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, last: Tensor) -> Tensor:
        """Caches new slots from their fused states. Returns [batch, 1, hidden], for the slots `last`."""

    def absorb(self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: Tensor) -> None:
        """Fills each request's scratch slots, of which the first `counts` matter. No length changes."""
        layout = self.cache.layout(ids, causal(len(tokens), tokens.shape[1], tokens.device))
        newest = self._read(tokens, self.head.fuse(hidden_states), layout, counts[:, None] - 1)
        # A draft starts from this. It is kept by slot, so that a repeated step finds the old one intact.
        layout.store("start", newest[:, None].expand(-1, 1, layout.num_new, -1))

    def prefill(self, id: int, tokens: list[int], hidden_states: Tensor) -> None:
        num_new = hidden_states.shape[1]
        self.cache.truncate(id, len(tokens) - 1 - num_new)
        following = torch.tensor([tokens[-num_new:]], device=hidden_states.device)
        for start in range(0, num_new, PREFILL_CHUNK):
            chunk = following[:, start : start + PREFILL_CHUNK]
            count = chunk.shape[1]
            self.absorb([id], chunk, hidden_states[:, start : start + count], chunk.new_full((1,), count))
            self.cache.advance([id], [count])

    def commit(self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]) -> None:
        width = max(counts)
        self.absorb(ids, tokens[:, :width], hidden_states[:, :width], tokens.new_tensor(counts))
        self.cache.advance(ids, counts)

    def _start(self, ids: list[int], layout: AttentionLayout) -> Tensor:
        """Begins a draft, and returns the state of each request's last slot."""
        self._ids = ids
        self._depth = 0
        kept = layout.buffer("start", self.cache.buffers["start"], 1)
        return select(kept[:, 0], (layout.starts - 1).clamp(min=0))

    def transfer(self, source: int, id: int) -> None:
        self.cache.transfer(source, id)

    def copy(self, source: int, id: int, length: int) -> None:
        self.cache.copy(source, id, length)

    def free(self, id: int) -> None:
        self.cache.free(id)

    def memory(self) -> int:
        return memory(self.head) + packed_bytes(self.head.output_rows) + self.cache.nbytes


class AutoregressiveDrafter(HeadDrafter[AutoregressiveHead]):
    def _mask(self, layout: AttentionLayout, dtype: torch.dtype, layer: int) -> Tensor:
        return layout.additive_mask(dtype, self.head.layer_window(layer))

    def _run(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: Tensor | None, depth: int) -> Tensor:
        mix = _cached_attention(layout, partial(self._mask, layout, state.dtype), keep)
        result: Tensor = self.head(self.target.embed(tokens), state, layout.positions, mix, keep, depth)
        return result

    def _read(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, last: Tensor) -> Tensor:
        return self._run(tokens, state, layout, last, 0)

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        self._state = self._start(ids, self.cache.layout(ids, causal(len(roots), 1, roots.device)))
        return self.head.logits(self._state)

    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        self._depth += 1
        layout = self.cache.layout(self._ids, mask)
        self._state = self._run(tokens, select(self._state, parents), layout, None, self._depth)
        return self.head.logits(self._state)


class CascadeDrafter(AutoregressiveDrafter):
    """Module k reads a token with module k - 1's state at the token before, and drafts for depth k.

    So a node of depth d passes through modules d and up, and the states are cached beside the keys.
    """

    def _run(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: Tensor | None, depth: int) -> Tensor:
        assert self.max_depth
        embedded = self.target.embed(tokens)
        positions = layout.positions
        dtype = state.dtype
        key_positions = (layout.additive_mask(dtype) == 0).cumsum(-1) - 1
        parent_slots = (key_positions[:, 0] == positions[..., None] - 1).byte().argmax(-1)

        def mask_of(module: int) -> Tensor:
            # Module k has nothing to read in a text's first k slots. Their own queries still see them,
            # since fused attention may give NaN for a query that sees nothing.
            hidden = (key_positions < module) & (positions[:, None, :, None] >= module)
            return self._mask(layout, dtype, module).masked_fill(hidden, torch.finfo(dtype).min)

        mix = _cached_attention(layout, mask_of)
        outputs = []
        for module in range(depth, self.max_depth):
            if module:
                state = select(layout.buffer((module - 1, "states"), state, 1)[:, 0], parent_slots)
            outputs.append(self.head(embedded, state, positions, mix, None, module))
            layout.store((module, "states"), outputs[-1][:, None])
        return select(outputs[0], keep)


class ParallelDrafter(HeadDrafter[ParallelHead]):
    def _mask(self, layout: AttentionLayout, dtype: torch.dtype, layer: int) -> Tensor:
        """A block is no tree, so each of its slots is at the position of that number."""
        device = layout.starts.device
        slots = torch.arange(layout.end, device=device)
        queries = (layout.starts + torch.arange(layout.num_new, device=device))[:, None, :, None]
        newest = queries if self.head.layer_is_causal(layer) else queries[:, :, -1:].expand_as(queries)
        seen = slots <= newest
        if window := self.head.layer_window(layer):
            seen &= queries - slots < window
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)

    def _read(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, last: Tensor) -> Tensor:
        for layer, (keys, values) in enumerate(self.head.context(state, layout.positions)):
            layout.store((layer, "keys"), keys)
            layout.store((layer, "values"), values)
        return select(state, last)

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        block = self.head.num_block_slots()
        layout = self.cache.layout(ids, torch.ones(len(roots), block, block, dtype=torch.bool, device=roots.device))
        state = self._start(ids, layout)
        mix = _cached_attention(layout, partial(self._mask, layout, state.dtype))
        self._state = self.head(self.target.embed(roots[:, None]), state, layout.starts - 1, mix)
        return self.head.logits(self._state[:, 0], roots[:, None])

    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        self._depth += 1
        return self.head.logits(self._state[:, self._depth], tokens).expand(-1, tokens.shape[1], -1)


def forward_drafter(head: Head, target: Target) -> Drafter:
    """Through the head's own `forward`."""
    if isinstance(head, ParallelHead):
        return ParallelDrafter(head, target)
    assert isinstance(head, AutoregressiveHead)
    return CascadeDrafter(head, target) if head.cascade else AutoregressiveDrafter(head, target)


def head_drafter(head: Head, target: Target, quantized: bool = False) -> Drafter:
    """In the CPU kernel where that can run the head, and there with int8 weights if `quantized`."""
    drafter = forward_drafter(head, target)
    return kernel_drafter(head, target, drafter, quantized) or drafter
