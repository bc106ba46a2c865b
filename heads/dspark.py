"""DSpark: DFlash's body, a Markov bias from the previous token, and a confidence in each draft.

The bias ties a block's independent guesses together. Other engines use the confidence to shorten a
draft. Ours builds its trees from the probabilities, and only trains the confidence for them.
"""

import torch
from torch import Tensor, nn

from drafthead.heads.config import HeadConfig
from drafthead.heads.dflash import BlockHead
from drafthead.heads.options import DSparkOptions


class DSpark(BlockHead):
    Options = DSparkOptions

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        rank = self.options.markov_rank
        if self.options.sample_from_anchor:
            self.max_depth = self.options.block_size
        if rank:
            self.markov_w1 = nn.Embedding(config.target.vocab_size, rank)
            self.markov_w2 = nn.Linear(rank, config.draft_vocab_size, bias=False)
            nn.init.zeros_(self.markov_w2.weight)
        self.confidence_reads_markov = self.options.confidence == "markov" and rank > 0
        if self.options.confidence != "none":
            inputs = self.hidden_size + rank if self.confidence_reads_markov else self.hidden_size
            self.confidence = nn.Linear(inputs, 1)

    def token_tables(self) -> list[str]:
        return ["markov_w1.weight"] if self.options.markov_rank else []

    def draft_vocab_tables(self) -> list[str]:
        return ["markov_w2.weight"] if self.options.markov_rank else []

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        logits = super().logits(state)
        if not self.options.markov_rank or previous is None:
            return logits
        bias: Tensor = self.markov_w2(self.markov_w1(previous))
        return logits + bias

    def confidence_loss(self, state: Tensor, previous: Tensor | None, acceptance: Tensor) -> Tensor:
        if self.options.confidence == "none":
            return torch.zeros_like(acceptance)
        inputs = self.features(state)
        if self.confidence_reads_markov:
            inputs = torch.cat([inputs, self.markov_w1(previous)], -1)
        # Detached, so that the confidence costs the drafts nothing.
        logit = self.confidence(inputs.detach())[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(
            logit.float(), acceptance, reduction="none"
        )
