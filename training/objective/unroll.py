"""Has a head draft from every anchor at once, exactly as it will in the engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.training.data.collate import Batch
from drafthead.training.objective.attention import DraftAttention
from drafthead.training.objective.sampled_softmax import SampledSoftmax

CHUNK_LOGITS = 1 << 25  # the most that are held at once
PickLogProbs = Callable[[Tensor, Tensor], Tensor]


def log_probs_at(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(1, ids)


@dataclass(frozen=True)
class Kernels:
    """The parts of a pass that a GPU has faster forms of."""

    attention: type[DraftAttention]
    log_probs_at: PickLogProbs


REFERENCE_KERNELS = Kernels(DraftAttention, log_probs_at)


@dataclass
class Level:
    """The drafts of all live anchors at one depth."""

    head: Head
    depth: int  # 0 for the first drafted token
    anchors: Tensor  # indices into the batch's anchors
    state: Tensor  # [anchors, hidden]
    # [anchors] for a parallel head: the token before the one that it predicts.
    previous: Tensor | None = None
    top: int = 0  # how many of the likeliest tokens the schedule will ask for
    valid: Tensor | None = None  # [anchors] with static shapes: false where the draft has ended
    sampled_softmax: SampledSoftmax | None = (
        None  # takes the draft vocabulary's place in `log_probs`
    )
    _likeliest: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        """Returns the logits [anchors, draft vocabulary], all at once."""
        return self.head.logits(self.state, self.previous)

    @property
    def _vocab(self) -> Tensor:
        return self.sampled_softmax.vocab if self.sampled_softmax else self.head.vocab

    def _chunk(
        self, pick: PickLogProbs, state: Tensor, ids: Tensor, previous: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self.sampled_softmax:
            logits = self.sampled_softmax.logits(self.head.features(state))
        else:
            logits = self.head.logits(state, previous)
        likeliest = (
            logits.detach().topk(min(self.top, logits.shape[-1])).indices
            if self.top
            else ids[:, :0]
        )
        return pick(logits, ids), likeliest

    def log_probs(self, ids: Tensor, pick: PickLogProbs = log_probs_at) -> Tensor:
        """Returns the head's logprobs at [anchors, k] places in the draft vocabulary.

        Logits that do not fit in one chunk are dropped chunk by chunk, and computed again for the
        backward.
        """
        size = max(1, CHUNK_LOGITS // len(self._vocab))
        if len(ids) <= size:
            log_probs, self._likeliest = self._chunk(pick, self.state, ids, self.previous)
            return log_probs
        states = self.state.split(size)
        previous = [None] * len(states) if self.previous is None else self.previous.split(size)
        chunks = zip(states, ids.split(size), previous, strict=True)
        results = [checkpoint(self._chunk, pick, *chunk, use_reentrant=False) for chunk in chunks]
        log_probs, self._likeliest = (torch.cat(parts) for parts in zip(*results, strict=True))
        return log_probs

    def likeliest(self) -> Tensor:
        """Returns the target's ids [anchors, top] of the head's likeliest tokens.

        They come with `log_probs`, which has mostly been asked for by now.
        """
        if self._likeliest is None:
            with torch.no_grad():
                self.log_probs(self.anchors.new_zeros(len(self.anchors), 1))
        return self._vocab[self._likeliest]


def _later(batch: Batch, slots: Tensor, distance: int) -> Tensor:
    """Returns later slots, clamped since a draft that has ended can point past the batch."""
    return (slots + distance).clamp(max=len(batch.tokens) - 1)


def _autoregressive(
    head: AutoregressiveHead, batch: Batch, attention: DraftAttention, depth: int, follow_top: int
) -> Iterator[Level]:
    inputs = batch.embedded[None], head.fuse(batch.inputs[None]), batch.rope_positions[None]
    state = attention.step(head, inputs, attention.slots[None], 0)
    valid = None
    for level in range(depth):
        last = level + 1 == depth
        drafted = Level(
            head, level, attention.live, state[0], top=0 if last else follow_top, valid=valid
        )
        yield drafted
        if last:
            return
        slots = _later(batch, attention.slots, level + 1)
        goes_on = batch.remaining[attention.live] > level + 1
        if follow_top:
            goes_on &= (drafted.likeliest() == batch.tokens[slots, None]).any(-1)
        if attention.static_shapes:
            valid = goes_on if valid is None else valid & goes_on
        else:
            kept = goes_on.nonzero()[:, 0]
            if not len(kept):
                return
            attention.narrow(kept)
            slots = slots[kept]
            state = state[:, kept]
        inputs = batch.embedded[None, slots], state, batch.rope_positions[None, slots]
        state = attention.step(head, inputs, None, level + 1)


def _within_answers(
    batch: Batch, attention: DraftAttention, level: int
) -> tuple[Tensor | slice, Tensor | None]:
    """Returns which of the chosen anchors a level holds, and its `valid`."""
    inside = batch.remaining[batch.chosen] > level
    return (slice(None), inside) if attention.static_shapes else (inside, None)


def _cascade(
    head: AutoregressiveHead, batch: Batch, attention: DraftAttention, depth: int
) -> Iterator[Level]:
    state = head.fuse(batch.inputs[None])
    for level in range(depth):
        # The roll brings a neighbour's tokens into an example's last slots, which nothing that
        # counts can see.
        inputs = batch.embedded.roll(-level, 0)[None], state, batch.rope_positions[None] + level
        state = attention.step(head, inputs, None, level)
        held, valid = _within_answers(batch, attention, level)
        live = batch.chosen[held]
        yield Level(head, level, live, state[0, batch.anchors[live]], valid=valid)


def _parallel(
    head: ParallelHead, batch: Batch, attention: DraftAttention, depth: int
) -> Iterator[Level]:
    state = head.fuse(batch.inputs[None])
    for layer, (keys, values) in enumerate(head.context(state, batch.rope_positions[None])):
        attention.set_context(layer, keys, values)
    slots = attention.slots
    block = attention.step(
        head, (batch.embedded[None, slots], state[:, slots], batch.rope_positions[None, slots])
    )[0]
    for level in range(depth):
        held, valid = _within_answers(batch, attention, level)
        previous = batch.tokens[_later(batch, slots[held], level)]
        yield Level(head, level, batch.chosen[held], block[level, held], previous, valid=valid)


def unroll(
    head: Head,
    batch: Batch,
    depth: int,
    follow_top: int = 0,
    recompute: bool = False,
    attention_type: type[DraftAttention] = DraftAttention,
) -> Iterator[Level]:
    """Yields the drafts depth by depth, each given the true tokens before it.

    `recompute` is activation checkpointing, level by level.

    With `follow_top`, an autoregressive draft goes on only while the true token is among the head's
    that many likeliest: a tree would not have held the others, so the steps behind them are not
    worth their cost.
    """
    depth = min(depth, head.max_depth or depth)
    attention = attention_type(head, batch, recompute)
    if isinstance(head, ParallelHead):
        return _parallel(head, batch, attention, depth)
    assert isinstance(head, AutoregressiveHead)
    if head.cascade:
        return _cascade(head, batch, attention, depth)
    return _autoregressive(head, batch, attention, depth, follow_top)
