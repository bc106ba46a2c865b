"""Training's schedules: the head drafts from every anchor at once, exactly as it will in the engine."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.training.data.batches import Batch
from drafthead.training.draft_attention import DraftAttention

CHUNK_LOGITS = 1 << 25  # the most that are held at once


@dataclass
class Level:
    head: Head
    depth: int  # 0 for the first drafted token
    anchors: Tensor  # indices into the batch's anchors
    state: Tensor  # [anchors, hidden]
    previous: Tensor | None = None  # [anchors] for a parallel head, the token before the one that it predicts
    top: int = 0  # how many of the likeliest tokens the schedule will ask for
    _likeliest: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        """[anchors, draft vocabulary], all at once."""
        return self.head.logits(self.state, self.previous)

    def _chunk(self, state: Tensor, ids: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = self.head.logits(state, previous)
        likeliest = logits.detach().topk(min(self.top, logits.shape[-1])).indices if self.top else ids[:, :0]
        return logits.float().log_softmax(-1).gather(1, ids), likeliest

    def log_probs(self, ids: Tensor) -> Tensor:
        """The head's, at [anchors, k] places in the draft vocabulary.

        Logits that do not fit in one chunk are dropped chunk by chunk, and computed again for the backward.
        """
        size = max(1, CHUNK_LOGITS // len(self.head.vocab))
        if len(ids) <= size:
            log_probs, self._likeliest = self._chunk(self.state, ids, self.previous)
            return log_probs
        states = self.state.split(size)
        previous = [None] * len(states) if self.previous is None else self.previous.split(size)
        chunks = zip(states, ids.split(size), previous, strict=True)
        results = [checkpoint(self._chunk, *chunk, use_reentrant=False) for chunk in chunks]
        log_probs, self._likeliest = (torch.cat(parts) for parts in zip(*results, strict=True))
        return log_probs

    def likeliest(self) -> Tensor:
        """[anchors, top] ids of the target. They come with `log_probs`, which has mostly been asked for by now."""
        if self._likeliest is None:
            with torch.no_grad():
                self.log_probs(self.anchors.new_zeros(len(self.anchors), 1))
        return self.head.vocab[self._likeliest]


def _autoregressive(
    head: AutoregressiveHead, batch: Batch, attention: DraftAttention, depth: int, follow_top: int
) -> Iterator[Level]:
    inputs = batch.embedded[None], head.fuse(batch.inputs[None]), batch.positions[None]
    state = attention.step(head, inputs, attention.slots[None], 0)
    for level in range(depth):
        last = level + 1 == depth
        yield (drafted := Level(head, level, attention.live, state[0], top=0 if last else follow_top))
        if last:
            return
        slots, goes_on = attention.slots + level + 1, batch.remaining[attention.live] > level + 1
        if follow_top:
            goes_on &= (drafted.likeliest() == batch.tokens[slots, None]).any(-1)
        kept = goes_on.nonzero()[:, 0]
        if not len(kept):
            return
        attention.narrow(kept)
        slots = slots[None, kept]
        state = attention.step(head, (batch.embedded[slots], state[:, kept], batch.positions[slots]), None, level + 1)


def _cascade(head: AutoregressiveHead, batch: Batch, attention: DraftAttention, depth: int) -> Iterator[Level]:
    state = head.fuse(batch.inputs[None])
    for level in range(depth):
        # The roll brings a neighbour's tokens into an example's last slots, which nothing that counts can see.
        inputs = batch.embedded.roll(-level, 0)[None], state, batch.positions[None] + level
        state = attention.step(head, inputs, None, level)
        live = batch.chosen[batch.remaining[batch.chosen] > level]
        yield Level(head, level, live, state[0, batch.anchors[live]])


def _parallel(head: ParallelHead, batch: Batch, attention: DraftAttention, depth: int) -> Iterator[Level]:
    state = head.fuse(batch.inputs[None])
    for layer, (keys, values) in enumerate(head.context(state, batch.positions[None])):
        attention.set_context(layer, keys, values)
    slots = attention.slots
    block = attention.step(head, (batch.embedded[None, slots], state[:, slots], batch.positions[None, slots]))[0]
    for level in range(depth):
        inside = batch.remaining[batch.chosen] > level
        yield Level(head, level, batch.chosen[inside], block[level, inside], batch.tokens[slots[inside] + level])


def unroll(head: Head, batch: Batch, depth: int, follow_top: int = 0, recompute: bool = False) -> Iterator[Level]:
    """Each level is given the true tokens before it. `recompute` is activation checkpointing, level by level.

    With `follow_top`, an autoregressive draft goes on only while the true token is among the head's that many
    likeliest: a tree would not have held the others, so the steps behind them are not worth their cost.
    """
    depth, attention = min(depth, head.max_depth or depth), DraftAttention(head, batch, recompute)
    if isinstance(head, ParallelHead):
        return _parallel(head, batch, attention, depth)
    assert isinstance(head, AutoregressiveHead)
    if head.cascade:
        return _cascade(head, batch, attention, depth)
    return _autoregressive(head, batch, attention, depth, follow_top)
