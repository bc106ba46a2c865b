"""An embedding of the head's own, which some published heads have."""

import torch
from torch import Tensor, nn

from drafthead.targets.target import Target

_COLUMNS = 32


class OwnEmbedding(nn.Module):
    """A frozen table. Heads are handed the target's embedding of a token and not its id, so a hash recovers the id."""

    factors: Tensor
    hashes: Tensor  # of the target's rows, ascending
    tokens: Tensor  # the id behind each

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(vocab_size, width), requires_grad=False)
        for name, x in ("factors", torch.randint(1 << 62, [_COLUMNS])), ("hashes", None), ("tokens", None):
            self.register_buffer(name, x, persistent=False)

    def _hash(self, embedded: Tensor) -> Tensor:
        bits = embedded[..., :_COLUMNS].float().contiguous().view(torch.int32)
        return (bits * self.factors[: bits.shape[-1]]).sum(-1)

    def bind(self, target: Target) -> None:
        self.to(target.device)
        ids = torch.arange(len(self.weight), device=target.device)
        self.hashes, self.tokens = torch.cat([self._hash(target.embed(part)) for part in ids.split(4096)]).sort()

    def forward(self, embedded: Tensor) -> Tensor:
        places = torch.searchsorted(self.hashes, self._hash(embedded)).clamp(max=len(self.hashes) - 1)
        return self.weight[self.tokens[places]]
