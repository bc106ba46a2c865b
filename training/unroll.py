"""Training's schedule: the head drafts several tokens from every anchor at once, exactly as it will in the engine."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.targets.attention import attend
from drafthead.training.data.batches import Batch

_QUERY_CHUNK = 256


class Level(NamedTuple):
    depth: int  # 0 for the first drafted token
    anchors: Tensor  # indices into the batch's anchors
    logits: Tensor  # [anchors, draft vocabulary]


class _DraftAttention:
    """An anchor sees its example's slots up to its own, and the earlier steps of its own draft."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.live = torch.arange(len(batch.anchors), device=batch.anchors.device)
        self._ends = torch.tensor(list(accumulate(batch.lengths)), device=self.live.device)
        self._context: dict[int, tuple[Tensor, ...]] = {}  # by layer and example: [2, heads, slots, width]
        self._own: dict[int, Tensor] = {}  # by layer: [2, heads, steps, live anchors, width]

    def narrow(self, kept: Tensor) -> None:
        self.live = self.live[kept]
        self._own = {layer: own[:, :, :, kept] for layer, own in self._own.items()}

    def __call__(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        new = torch.cat([keys, values])
        if layer in self._context:
            self._own[layer] = torch.cat([self._own[layer], new[:, :, None]], 2)
        else:
            self._context[layer] = new.split(self.batch.lengths, 2)
            self._own[layer] = new.new_zeros(*new.shape[:2], 0, len(self.live), new.shape[-1])
        slots = self.batch.anchors[self.live]
        counts = torch.bincount(torch.bucketize(slots, self._ends, right=True), minlength=len(self._ends)).tolist()
        # Example by example and in chunks, so that no score is computed between strangers.
        pieces = [(e, min(_QUERY_CHUNK, n - i)) for e, n in enumerate(counts) for i in range(0, n, _QUERY_CHUNK)]
        sizes = [size for _, size in pieces]
        parts = query.split(sizes, 2), self._own[layer].split(sizes, 3), self.batch.positions[slots].split(sizes)
        mixed = []
        for (example, size), queries, own, positions in zip(pieces, *parts, strict=True):
            context = self._context[layer][example]
            earlier = torch.arange(context.shape[2], device=slots.device) <= positions[:, None]
            itself = torch.eye(size, dtype=torch.bool, device=slots.device).repeat(1, own.shape[2])
            seen_keys, seen_values = torch.cat([context, own.flatten(2, 3)], 2).chunk(2)
            mixed.append(attend(queries, seen_keys, seen_values, torch.cat([earlier, itself], 1)[None, None]))
        return torch.cat(mixed, 1)


def unroll(head: Head, batch: Batch, depth: int, follow_top: int = 0) -> Iterator[Level]:
    """Each level feeds on the head's own state and the true token.

    With `follow_top`, a draft goes on only while the true token is among the head's that many likeliest: a tree would
    not have held the others, so the steps behind them are not worth their cost.
    """
    attention = _DraftAttention(batch)
    state = head(
        batch.embedded[None], head.fuse(batch.states[None]), batch.positions[None], attention, batch.anchors[None]
    )
    for level in range(depth):
        logits = head.logits(state)[0]
        yield Level(level, attention.live, logits)
        slots = batch.anchors[attention.live] + level + 1
        goes_on = batch.remaining[attention.live] > level + 1
        if follow_top and level + 1 < depth:
            likeliest = head.vocab[logits.detach().topk(min(follow_top, logits.shape[-1])).indices]
            goes_on &= (likeliest == batch.tokens[slots, None]).any(-1)
        kept = goes_on.nonzero()[:, 0]
        if level + 1 == depth or not len(kept):
            return
        attention.narrow(kept)
        slots = slots[None, kept]
        state = head(batch.embedded[slots], state[:, kept], batch.positions[slots], attention, None)
