"""The distillation loss."""

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.training.data.batches import Batch
from drafthead.training.recipe import TrainRecipe
from drafthead.training.unroll import unroll


class Objective(nn.Module):
    """Unroll and loss in one `forward`, which is what DDP needs to see."""

    draft_ids: Tensor  # for each of the target's ids, its place in the draft vocabulary or -1

    def __init__(self, head: Head, recipe: TrainRecipe) -> None:
        super().__init__()
        self.head, self.recipe = head, recipe
        draft_ids = head.vocab.new_full((head.config.target.vocab_size,), -1)
        draft_ids[head.vocab] = torch.arange(len(head.vocab), device=draft_ids.device)
        self.register_buffer("draft_ids", draft_ids, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        """Soft cross-entropy, summed over anchors and depths. Tokens that the head cannot draft carry no weight."""
        assert self.recipe.depth
        total = torch.zeros((), device=batch.tokens.device)
        for depth, anchors, logits in unroll(self.head, batch, self.recipe.depth, self.recipe.follow_top):
            ids = self.draft_ids[batch.top_ids[anchors + depth]]
            p = batch.top_probs[anchors + depth] * (ids >= 0)
            log_q = logits.float().log_softmax(-1).gather(1, ids.clamp(min=0))
            total = total - self.recipe.depth_decay**depth * (p * log_q).sum()
        return total
