"""All that a head reads of its target's weights, for a process that does not hold the target."""

import torch
from torch import Tensor, nn

from drafthead.heads.embedding import stored_embedding
from drafthead.targets.target import Target

_ROWS_AT_ONCE = 512


class TargetTables(Target):
    """The embedding and the output rows, which may be pickled. It has no model and no tokenizer."""

    def __init__(self, source: Target) -> None:
        self.name = source.name
        self.dtype = source.dtype
        self.device = source.device
        self.hidden_size = source.hidden_size
        self.vocab_size = source.vocab_size
        self.context = source.context
        parts = torch.arange(source.vocab_size, device=source.device).split(_ROWS_AT_ONCE)
        self._embedded = torch.cat([source.embed(part).cpu() for part in parts])
        # Heads compare the first rows with those, to find how the family scales them.
        self.embedding = nn.Embedding.from_pretrained(stored_embedding(source, parts[0]))
        rows = torch.cat([source.output_rows(part).cpu() for part in parts])
        self.output_weight = self._embedded if torch.equal(rows, self._embedded) else rows

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedded[tokens.cpu()].to(self.device)

    def output_rows(self, tokens: Tensor) -> Tensor:
        return self.output_weight[tokens.cpu()].to(self.device)
