"""Training's schedules: the head drafts from every anchor at once, exactly as it will in the engine."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.targets.attention import attend
from drafthead.training.data.batches import Batch

_QUERY_CHUNK = 256


class Level(NamedTuple):
    depth: int  # 0 for the first drafted token
    anchors: Tensor  # indices into the batch's anchors
    state: Tensor  # [anchors, hidden]
    logits: Tensor  # [anchors, draft vocabulary]


class _DraftAttention:
    """A draft sees its example's slots up to its anchor, and what it has itself added so far."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.live = batch, batch.chosen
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
        pieces = [(e, min(_QUERY_CHUNK, n - i)) for e, n in enumerate(counts) for i in range(0, n, _QUERY_CHUNK)]
        sizes = [size for _, size in pieces]
        parts = (x.split(sizes, 3) for x in (query.unflatten(2, (-1, len(slots))), *own))
        mixed = []
        for (example, size), positions, queries, *mine in zip(
            pieces, self.batch.positions[slots].split(sizes), *parts, strict=True
        ):
            earlier = torch.arange(self.batch.lengths[example], device=slots.device) <= positions[:, None]
            itself = torch.eye(size, dtype=torch.bool, device=slots.device).repeat(1, mine[0].shape[2])
            mask = torch.cat([earlier, itself], 1).repeat(1, 1, queries.shape[2], 1)
            seen = (
                torch.cat([c[example], x.flatten(2, 3)], 2) for c, x in zip(self._context[layer], mine, strict=True)
            )
            mixed.append(attend(queries.flatten(2, 3), next(seen), next(seen), mask).unflatten(1, (-1, size)))
        return torch.cat(mixed, 2).flatten(1, 2)


def _autoregressive(head: AutoregressiveHead, batch: Batch, depth: int, follow_top: int) -> Iterator[Level]:
    attention = _DraftAttention(batch)
    state = head(
        batch.embedded[None], head.fuse(batch.inputs[None]), batch.positions[None], attention, attention.slots[None], 0
    )
    for level in range(depth):
        logits = head.logits(state)[0]
        yield Level(level, attention.live, state[0], logits)
        if level + 1 == depth:
            return
        slots, goes_on = attention.slots + level + 1, batch.remaining[attention.live] > level + 1
        if follow_top:
            likeliest = head.vocab[logits.detach().topk(min(follow_top, logits.shape[-1])).indices]
            goes_on &= (likeliest == batch.tokens[slots, None]).any(-1)
        kept = goes_on.nonzero()[:, 0]
        if not len(kept):
            return
        attention.narrow(kept)
        slots = slots[None, kept]
        state = head(batch.embedded[slots], state[:, kept], batch.positions[slots], attention, None, level + 1)


def _cascade(head: AutoregressiveHead, batch: Batch, depth: int) -> Iterator[Level]:
    attention, state = _DraftAttention(batch), head.fuse(batch.inputs[None])
    for level in range(depth):
        # The roll brings a neighbour's tokens into an example's last slots, which nothing that counts can see.
        state = head(batch.embedded.roll(-level, 0)[None], state, batch.positions[None] + level, attention, None, level)
        live = batch.chosen[batch.remaining[batch.chosen] > level]
        mine = state[0, batch.anchors[live]]
        yield Level(level, live, mine, head.logits(mine))


def _parallel(head: ParallelHead, batch: Batch, depth: int) -> Iterator[Level]:
    attention, state = _DraftAttention(batch), head.fuse(batch.inputs[None])
    for layer, (keys, values) in enumerate(head.context(state, batch.positions[None])):
        attention.set_context(layer, keys, values)
    slots = attention.slots
    block = head(batch.embedded[None, slots], state[:, slots], batch.positions[None, slots], attention)[0]
    for level in range(depth):
        inside = batch.remaining[batch.chosen] > level
        mine = block[level, inside]
        yield Level(level, batch.chosen[inside], mine, head.logits(mine, batch.tokens[slots[inside] + level]))


def unroll(head: Head, batch: Batch, depth: int, follow_top: int = 0) -> Iterator[Level]:
    """Each level is given the true tokens before it.

    With `follow_top`, an autoregressive draft goes on only while the true token is among the head's that many
    likeliest: a tree would not have held the others, so the steps behind them are not worth their cost.
    """
    depth = min(depth, head.max_depth or depth)
    if isinstance(head, ParallelHead):
        return _parallel(head, batch, depth)
    assert isinstance(head, AutoregressiveHead)
    return _cascade(head, batch, depth) if head.cascade else _autoregressive(head, batch, depth, follow_top)
