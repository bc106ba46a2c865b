"""The distillation losses, between the target's distribution p and the head's q."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.training.data.collate import Batch
from drafthead.training.objective.sampled_softmax import SampledSoftmax
from drafthead.training.objective.unroll import REFERENCE_KERNELS, Kernels, unroll
from drafthead.training.recipe import TrainRecipe

_PACE_SMOOTHING = 0.5  # keeps a deep position's weight alive while the head is still poor


# Each takes p and log q at the target's likeliest tokens, likeliest first, and gives [anchors].
# p is 0 at a token that the head cannot draft.
def overlap(p: Tensor, log_q: Tensor) -> Tensor:
    return torch.minimum(p, log_q.exp()).sum(-1)


def soft_cross_entropy(p: Tensor, log_q: Tensor) -> Tensor:
    return -(p * log_q).sum(-1)


def hard_cross_entropy(p: Tensor, log_q: Tensor) -> Tensor:
    return -log_q[:, 0] * (p[:, 0] > 0)


def total_variation(p: Tensor, log_q: Tensor) -> Tensor:
    return 1 - overlap(p, log_q)


def lk(p: Tensor, log_q: Tensor) -> Tensor:
    """Mixes KL with total variation, which has almost no gradient while the overlap is small."""
    share = (-3 * overlap(p, log_q).detach()).exp()
    divergence = torch.xlogy(p, p).sum(-1) + soft_cross_entropy(p, log_q)
    return share * divergence + (1 - share) * total_variation(p, log_q)


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "soft_ce": soft_cross_entropy,
    "hard_ce": hard_cross_entropy,
    "tv": total_variation,
    "lk": lk,
}


def pace_weights(overlaps: Tensor, present: Tensor) -> Tensor:
    """Returns D-PACE's weights: how much of the expected accepted length runs through each.

    All are [depth, anchors].
    """
    survival = ((_PACE_SMOOTHING + (1 - _PACE_SMOOTHING) * overlaps) * present).cumprod(0)
    return survival.flip(0).cumsum(0).flip(0)


class Objective(nn.Module):
    """Unrolls a head and computes its loss in one `forward`, which is what DDP needs to see."""

    draft_ids: Tensor  # for each of the target's ids, its place in the draft vocabulary or -1

    def __init__(
        self, head: Head, recipe: TrainRecipe, kernels: Kernels = REFERENCE_KERNELS
    ) -> None:
        super().__init__()
        self.head = head
        self.recipe = recipe
        self.kernels = kernels
        self.index_vocab()

    def index_vocab(self) -> None:
        """Reads the head's draft vocabulary. Call it again whenever that changes."""
        vocab = self.head.vocab
        draft_ids = vocab.new_full((self.head.config.target.vocab_size,), -1)
        draft_ids[vocab] = torch.arange(len(vocab), device=vocab.device)
        self.register_buffer("draft_ids", draft_ids, persistent=False)

    def forward(self, batch: Batch, sampled_softmax: SampledSoftmax | None = None) -> Tensor:
        """Returns the loss, summed over anchors and depths."""
        recipe = self.recipe
        assert recipe.depth and recipe.depth_decay is not None
        losses, overlaps, present = (
            batch.top_probs.new_zeros(recipe.depth, len(batch.anchors)) for _ in range(3)
        )
        levels = unroll(
            self.head,
            batch,
            recipe.depth,
            recipe.follow_top,
            recipe.checkpointing,
            self.kernels.attention,
        )
        for level in levels:
            depth = level.depth
            anchors = level.anchors
            state = level.state
            # Only a draft that has ended can point past the batch.
            rows = (anchors + depth).clamp(max=len(batch.anchors) - 1)
            ids = (sampled_softmax.places if sampled_softmax else self.draft_ids)[
                batch.top_ids[rows]
            ]
            p = batch.top_probs[rows] * (ids >= 0)
            if sampled_softmax:
                p = p * sampled_softmax.weights[ids]
                level.sampled_softmax = sampled_softmax
            log_q = level.log_probs(ids.clamp(min=0), self.kernels.log_probs_at)
            next_taps = batch.states[batch.anchors[rows] + 1]
            acceptance = overlap(p, log_q.detach())
            loss = self.head.loss(LOSSES[recipe.loss](p, log_q), state, next_taps)
            loss = loss + self.head.confidence_loss(state, level.previous, acceptance)
            valid = torch.ones_like(anchors).bool() if level.valid is None else level.valid
            losses[depth, anchors] = loss.where(valid, 0)
            overlaps[depth, anchors] = acceptance
            present[depth, anchors] = valid.to(present.dtype)
        if recipe.depth_weights == "dpace":
            return (losses * pace_weights(overlaps, present)).sum()
        return (
            losses.sum(1) * recipe.depth_decay ** torch.arange(recipe.depth, device=losses.device)
        ).sum()
