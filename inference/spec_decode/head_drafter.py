"""Drafting with any head, through its own forward: one drafter for each schedule.

A head's KV cache has a slot for each token that the target has read.
"""

from abc import abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.heads.layers import select
from drafthead.inference.spec_decode.cpp_heads import kernel_drafter
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.kernels.cpu.linear import memory, packed_bytes
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.kv_cache.paged import PagedKVCache
from drafthead.targets.target import Target

H = TypeVar("H", bound=Head)


def _window_start(positions: Tensor, window: int | None) -> Tensor | None:
    """The first position that each query sees."""
    return positions - (window - 1) if window else None


class HeadDrafter(Drafter, Generic[H]):
    def __init__(self, head: H, target: Target) -> None:
        self.head = head
        self.target = target
        self.taps = head.config.taps
        self.vocab = head.vocab
        self.max_depth = head.max_depth
        self.clear()

    def clear(self) -> None:
        self.cache: DenseKVCache | PagedKVCache = DenseKVCache()
        # Of the draft under way.
        self._ids: list[int] = []
        self._state = torch.empty(0)
        self._depth = 0

    def share_pages(self, cache: DenseKVCache | PagedKVCache) -> None:
        """Moves a fresh drafter to the pages of the target's cache."""
        assert isinstance(cache, PagedKVCache)
        self.cache = cache.beside(self.head)

    @torch.inference_mode()
    def copy_weights(self, source: "HeadDrafter[H]") -> None:
        """In place, from a head of the same shape. Not on a CPU, where weights are packed."""
        self.head.load_state_dict(source.head.state_dict())
        self.head.output_rows.copy_(source.head.output_rows)
        self.name = source.name
        self.provenance = source.provenance
        vars(self).pop("vocab_ids", None)

    @abstractmethod
    def _read(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, last: Tensor) -> Tensor:
        """Caches new slots from their fused states.

        Returns [batch, 1, hidden], for the slots `last`.
        """

    def absorb(self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: Tensor) -> None:
        """Fills each request's scratch slots, of which the first `counts` matter.

        No length changes.
        """
        layout = self.cache.layout(ids, causal(len(tokens), tokens.shape[1], tokens.device))
        newest = self._read(tokens, self.head.fuse(hidden_states), layout, counts[:, None] - 1)
        # A draft starts from this. It is kept by slot, so that a repeated step finds the old one
        # intact.
        layout.remember("start", newest.expand(-1, layout.num_new, -1))

    def prefill(self, id: int, tokens: list[int], hidden_states: Tensor) -> None:
        num_new = hidden_states.shape[1]
        self.cache.truncate(id, len(tokens) - 1 - num_new)
        following = torch.tensor([tokens[-num_new:]], device=hidden_states.device)
        for start in range(0, num_new, PREFILL_CHUNK):
            chunk = following[:, start : start + PREFILL_CHUNK]
            count = chunk.shape[1]
            self.absorb(
                [id], chunk, hidden_states[:, start : start + count], chunk.new_full((1,), count)
            )
            self.cache.advance([id], [count])

    def commit(
        self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]
    ) -> None:
        width = max(counts)
        self.absorb(ids, tokens[:, :width], hidden_states[:, :width], tokens.new_tensor(counts))
        self.cache.advance(ids, counts)

    def _start(self, ids: list[int], layout: AttentionLayout) -> Tensor:
        """Begins a draft, and returns the state of each request's last slot."""
        self._ids = ids
        self._depth = 0
        return layout.recall("start", self.cache.buffers["start"], (layout.starts - 1).clamp(min=0))

    def transfer(self, source: int, id: int) -> None:
        self.cache.transfer(source, id)

    def copy(self, source: int, id: int, length: int) -> None:
        self.cache.copy(source, id, length)

    def free(self, id: int) -> None:
        self.cache.free(id)

    def memory(self) -> int:
        return memory(self.head) + packed_bytes(self.head.output_rows) + self.cache.nbytes


class AutoregressiveDrafter(HeadDrafter[AutoregressiveHead]):
    def _run(
        self,
        tokens: Tensor,
        state: Tensor,
        layout: AttentionLayout,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        positions = layout.positions

        def mix(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries = None if query.shape[2] == layout.num_new else keep
            first = _window_start(positions, self.head.layer_window(layer))
            if first is not None:
                first = select(first, queries)
            return layout.attend(layer, query, keys, values, select(layout.mask, queries), first)

        result: Tensor = self.head(self.target.embed(tokens), state, positions, mix, keep, depth)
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

    def _run(
        self,
        tokens: Tensor,
        state: Tensor,
        layout: AttentionLayout,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        assert self.max_depth
        embedded = self.target.embed(tokens)
        positions = layout.positions
        # A node's parent is the scratch slot before it on its path, or else the last committed one.
        path_lengths = layout.mask.cumsum(-1)
        before_parent = (path_lengths < path_lengths[..., -1:] - 1).sum(-1)
        has_drafted_parent = path_lengths[..., -1] > 1
        parent_slots = (layout.starts + torch.where(has_drafted_parent, before_parent, -1)).clamp(
            min=0
        )

        def mix(module: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # Module k has nothing to read in a text's first k slots. Their own queries still see
            # them, since fused attention may give NaN for a query that sees nothing.
            first = (positions >= module) * module
            window_start = _window_start(positions, self.head.layer_window(module))
            if window_start is not None:
                first = torch.maximum(first, window_start)
            return layout.attend(module, query, keys, values, layout.mask, first)

        outputs = []
        for module in range(depth, self.max_depth):
            if module:
                state = layout.recall((module - 1, "states"), state, parent_slots)
            outputs.append(self.head(embedded, state, positions, mix, None, module))
            layout.remember((module, "states"), outputs[-1])
        return select(outputs[0], keep)


class ParallelDrafter(HeadDrafter[ParallelHead]):
    def _read(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, last: Tensor) -> Tensor:
        for layer, (keys, values) in enumerate(self.head.context(state, layout.positions)):
            layout.store_keys_values(layer, keys, values)
        return select(state, last)

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        block = self.head.num_block_slots()
        layout = self.cache.layout(
            ids, torch.ones(len(roots), block, block, dtype=torch.bool, device=roots.device)
        )
        state = self._start(ids, layout)

        def mix(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            mask = layout.mask.tril() if self.head.layer_is_causal(layer) else layout.mask
            # A block is no tree, so each of its slots is at the position of that number.
            positions = layout.starts + torch.arange(block, device=roots.device)
            first = _window_start(positions, self.head.layer_window(layer))
            return layout.attend(layer, query, keys, values, mask, first)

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
