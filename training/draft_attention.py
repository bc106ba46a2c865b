"""Attention for an unrolled head, in memory that is linear in the tokens of a batch."""

import copy
from collections.abc import Callable
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.targets.attention import attend
from drafthead.training.data.batches import Batch

QUERY_CHUNK = 256
# Masks and joined keys grow with the square of an example's length, so past this they are made again for the backward.
KEPT_SLOTS = 1024


def _attend_chunk(positions: Tensor, queries: Tensor, *seen: Tensor) -> Tensor:
    """`seen` is the example's keys and values, and then those that these anchors' drafts have added."""
    context, own, size = seen[:2], seen[2:], len(positions)
    earlier = torch.arange(context[0].shape[2], device=positions.device) <= positions[:, None]
    itself = torch.eye(size, dtype=torch.bool, device=positions.device).repeat(1, own[0].shape[2])
    mask = torch.cat([earlier, itself], 1).repeat(1, 1, queries.shape[2], 1)
    keys, values = (torch.cat([c, x.flatten(2, 3)], 2) for c, x in zip(context, own, strict=True))
    mixed: Tensor = attend(queries.flatten(2, 3), keys, values, mask).unflatten(1, (-1, size))
    return mixed


class DraftAttention:
    """A draft sees its example's slots up to its anchor, and what it has itself added so far."""

    def __init__(self, batch: Batch, recompute: bool = False) -> None:
        self.batch, self.live, self.recompute = batch, batch.chosen, recompute
        self._ends = torch.tensor(list(accumulate(batch.lengths)), device=self.live.device)
        # By layer, for keys and for values.
        self._context: dict[int, list[tuple[Tensor, ...]]] = {}  # by example, [1, heads, slots, width]
        self._own: dict[int, list[Tensor]] = {}  # [1, heads, steps, live anchors, width]

    @property
    def slots(self) -> Tensor:
        return self.batch.anchors[self.live]

    def set_context(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._context[layer] = [x.split(self.batch.lengths, 2) for x in (keys, values)]
        self._own[layer] = [x.new_zeros(*x.shape[:2], 0, len(self.live), x.shape[-1]) for x in (keys, values)]

    def narrow(self, kept: Tensor) -> None:
        self.live = self.live[kept]
        self._own = {layer: [x[:, :, :, kept] for x in own] for layer, own in self._own.items()}

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._context, other._own = dict(self._context), dict(self._own)
        return other

    def step(self, forward: Callable[..., Tensor], inputs: tuple[Tensor, Tensor, Tensor], *more: object) -> Tensor:
        """Calls a head's `forward` with this attention. With `recompute`, it keeps only the inputs for the backward."""
        if not self.recompute:
            return forward(*inputs, self, *more)
        before, first = self._copy(), [self]

        def run(*inputs: Tensor) -> Tensor:  # a step adds to the attention, so a repeat needs it as it was
            return forward(*inputs, first.pop() if first else before._copy(), *more)

        state: Tensor = checkpoint(run, *inputs, use_reentrant=False)
        return state

    def __call__(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        slots = self.slots
        if layer in self._context:
            new = [x.unflatten(2, (-1, len(slots))) for x in (keys, values)]
            own = self._own[layer] = [torch.cat(pair, 2) for pair in zip(self._own[layer], new, strict=True)]
        else:  # a layer's first call brings the keys of all slots, and queries for all or only for the anchors
            self.set_context(layer, keys, values)
            slots = slots if query.shape[2] == len(slots) else torch.arange(keys.shape[2], device=slots.device)
            own = [x.new_zeros(*x.shape[:2], 0, len(slots), x.shape[-1]) for x in (keys, values)]
        counts = torch.bincount(torch.bucketize(slots, self._ends, right=True), minlength=len(self._ends)).tolist()
        # Example by example and in chunks, so that no score is computed between strangers.
        pieces = [(e, min(QUERY_CHUNK, n - i)) for e, n in enumerate(counts) for i in range(0, n, QUERY_CHUNK)]
        sizes = [size for _, size in pieces]
        parts = (x.split(sizes, 3) for x in (query.unflatten(2, (-1, len(slots))), *own))
        mixed = []
        for (example, _), positions, queries, *mine in zip(
            pieces, self.batch.positions[slots].split(sizes), *parts, strict=True
        ):
            inputs = positions, queries, *(context[example] for context in self._context[layer]), *mine
            long = self.batch.lengths[example] > KEPT_SLOTS
            mixed.append(checkpoint(_attend_chunk, *inputs, use_reentrant=False) if long else _attend_chunk(*inputs))
        return torch.cat(mixed, 2).flatten(1, 2)
