"""Runs any head through its own `forward`, on the paged KV cache."""

import torch
from torch import Tensor, nn

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.heads.embedding import TokenTables
from drafthead.heads.layers import select
from drafthead.inference.cuda.head_kernels import use_kernels
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.head_drafter import (
    AutoregressiveStep,
    HeadStep,
    ParallelStep,
    drafter_for,
)
from drafthead.targets.kernels.cpu.linear import memory, packed_bytes
from drafthead.targets.kernels.select import REFERENCE, Kernels
from drafthead.targets.kv_cache.layout import AttentionLayout


def _padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else nn.functional.pad(x, (0, width - x.shape[-1]))


def _store(layout: AttentionLayout, layer: int, keys: Tensor, values: Tensor) -> Tensor:
    """Caches a layer's new keys and values at one width, and returns its buffer."""
    width = max(keys.shape[-1], values.shape[-1])
    new = torch.cat([_padded(keys, width), _padded(values, width)], 1)
    buffer = layout.cache.buffer(layer, new, new.shape[1])
    layout.write(buffer, new.transpose(1, 2))
    return buffer


class _TorchStep(HeadStep):
    head: Head

    def __init__(self, head: Head, target: TokenTables) -> None:
        self.head = head
        self.target = target
        self.nbytes = memory(head) + packed_bytes(head.output_rows)
        self._paged_attention = REFERENCE.paged_attention

    def use_kernels(self, kernels: Kernels) -> None:
        self._paged_attention = kernels.paged_attention
        use_kernels(self.head, None if kernels == REFERENCE else kernels)

    def _attend(
        self,
        layout: AttentionLayout,
        layer: int,
        qkv: tuple[Tensor, Tensor, Tensor],
        mask: Tensor,
        first: Tensor | None,
    ) -> Tensor:
        """Caches the keys and values. A query sees its row of `mask`, from position `first` on."""
        query, keys, values = qkv
        layout = layout.through(self.head.layer_window(layer))
        buffer = _store(layout, layer, keys, values)
        width = buffer.shape[-1]
        if query.shape[-1] < width:  # attention scales by the padded width
            query = _padded(query, width) * (width / query.shape[-1]) ** 0.5
        output = self._paged_attention(layout, mask, first)(query.transpose(1, 2), buffer)
        return output[..., : values.shape[-1]]


class _Autoregressive(_TorchStep, AutoregressiveStep):
    def _run(
        self,
        tokens: Tensor,
        state: Tensor,
        layout: AttentionLayout,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries = None if query.shape[2] == layout.num_new else keep
            first = layout.first_seen(self.head.layer_window(layer))
            if first is not None:
                first = select(first, queries)
            mask = select(layout.mask, queries)
            return self._attend(layout, layer, (query, keys, values), mask, first)

        embedded = self.target.embed(tokens)
        result: Tensor = self.head(embedded, state, layout.positions, attend, keep, depth)
        return result

    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        return self._run(tokens, self.head.fuse(hidden_states), layout, layout.last_tokens, 0)

    def forward(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, depth: int) -> Tensor:
        return self._run(tokens, state, layout, None, depth)

    def logits(self, state: Tensor) -> Tensor:
        return self.head.logits(state)


class _Cascade(_Autoregressive):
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
        assert self.head.max_depth
        embedded = self.target.embed(tokens)
        positions = layout.positions
        # A node's parent is the scratch slot before it on its path, or else the last committed one.
        path_lengths = layout.mask.cumsum(-1)
        before_parent = (path_lengths < path_lengths[..., -1:] - 1).sum(-1)
        has_drafted_parent = path_lengths[..., -1] > 1
        parent_slots = layout.starts + torch.where(has_drafted_parent, before_parent, -1)

        def attend(module: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # Module k has nothing to read in a text's first k slots. Their own queries still see
            # them, since fused attention may give NaN for a query that sees nothing.
            first = (positions >= module) * module
            window_start = layout.first_seen(self.head.layer_window(module))
            if window_start is not None:
                first = torch.maximum(first, window_start)
            return self._attend(layout, module, (query, keys, values), layout.mask, first)

        outputs = []
        for module in range(depth, self.head.max_depth):
            if module:
                state = layout.recall((module - 1, "states"), parent_slots.clamp(min=0))
            output = self.head(embedded, state, positions, attend, None, module)
            layout.write(layout.cache.buffer((module, "states"), output), output[:, :, None])
            outputs.append(output)
        return select(outputs[0], keep)


class _Parallel(_TorchStep, ParallelStep):
    head: ParallelHead

    def __init__(self, head: ParallelHead, target: TokenTables) -> None:
        super().__init__(head, target)
        self.num_block_slots = head.num_block_slots()

    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        state = self.head.fuse(hidden_states)
        for layer, (keys, values) in enumerate(self.head.context(state, layout.positions)):
            _store(layout.through(self.head.layer_window(layer)), layer, keys, values)
        return select(state, layout.last_tokens)

    def forward(self, roots: Tensor, state: Tensor, layout: AttentionLayout) -> Tensor:
        def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            mask = layout.mask.tril() if self.head.layer_is_causal(layer) else layout.mask
            first = None
            if window := self.head.layer_window(layer):
                # A block is no tree, so each of its slots is at the position of that number.
                slots = torch.arange(layout.num_new, device=roots.device)
                first = layout.starts + slots - (window - 1)
            return self._attend(layout, layer, (query, keys, values), mask, first)

        result: Tensor = self.head(self.target.embed(roots), state, layout.starts - 1, attend)
        return result

    def logits(self, output: Tensor, previous: Tensor) -> Tensor:
        return self.head.logits(output, previous)


def torch_drafter(head: Head, target: TokenTables) -> Drafter:
    """Makes a drafter that runs the head's own `forward`."""
    if isinstance(head, ParallelHead):
        return drafter_for(head, _Parallel(head, target))
    assert isinstance(head, AutoregressiveHead)
    return drafter_for(head, (_Cascade if head.cascade else _Autoregressive)(head, target))
