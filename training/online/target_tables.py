"""All that a head reads of its target's weights, for a process that does not hold the target."""

import torch
from torch import Tensor, nn

from drafthead.heads.embedding import stored_embedding
from drafthead.targets.target import Target
from drafthead.utils.fallbacks import Fallbacks

_ROWS_AT_ONCE = 512


class TargetTables:
    """A copy of a target's `TokenTables` that can be pickled.

    It is on the CPU wherever the target is. A learner on the server's GPU would take the memory
    that requests need, and pausing its process would not stop the kernels that it has queued.
    """

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, source: Target) -> None:
        self.name = source.name
        self.hidden_size = source.hidden_size
        self.vocab_size = source.vocab_size
        self.context = source.context
        self.fallbacks = Fallbacks()
        parts = torch.arange(source.vocab_size, device=source.device).split(_ROWS_AT_ONCE)
        self._embedded = torch.cat([source.embed(part).cpu() for part in parts])
        # Heads compare the first rows with those, to find how the family scales them.
        first_rows = stored_embedding(source, parts[0]).cpu()
        self.embedding: nn.Module = nn.Embedding.from_pretrained(first_rows)
        rows = torch.cat([source.output_rows(part).cpu() for part in parts])
        self._output_rows = self._embedded if torch.equal(rows, self._embedded) else rows

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedded[tokens].to(self.dtype)

    def output_rows(self, tokens: Tensor) -> Tensor:
        return self._output_rows[tokens].to(self.dtype)
