"""The embedding that a head reads: the target's, scaled as its family does, or one of its own."""

from typing import Protocol

import torch
from torch import Tensor, nn

from drafthead.targets.loading.mapped import MappedTarget
from drafthead.utils.fallbacks import Fallbacks

_COLUMNS = 32
_SAMPLED_ROWS = 16
_ROUNDING = 0.02  # of half precision


class TokenTables(Protocol):
    """What a head needs of its target to train and to draft: the embedding and the output rows."""

    name: str
    dtype: torch.dtype
    device: torch.device
    hidden_size: int
    vocab_size: int
    context: int
    fallbacks: Fallbacks

    @property
    def embedding(self) -> nn.Module: ...

    def embed(self, tokens: Tensor) -> Tensor: ...

    def output_rows(self, tokens: Tensor) -> Tensor: ...


def stored_embedding(target: TokenTables, tokens: Tensor) -> Tensor:
    """Returns the rows as the checkpoint has them, which is what serving engines hand a head."""
    if isinstance(target, MappedTarget):
        return target.embed(tokens.to(target.device)) / target.spec.embedding_scale
    weight = target.embedding.get_parameter("weight")
    return weight.detach()[tokens.to(weight.device)]


def _sample(target: TokenTables) -> tuple[Tensor, Tensor]:
    """Returns some stored rows, and what the target's module makes of them."""
    tokens = torch.arange(min(_SAMPLED_ROWS, target.vocab_size), device=target.device)
    return stored_embedding(target, tokens).float(), target.embed(tokens).float()


def embedding_multiplier(target: TokenTables) -> float | None:
    """Returns the factor on the stored rows, or None if the module does more than scale them."""
    stored, embedded = _sample(target)
    if torch.equal(stored, embedded):
        return 1.0
    factor = float((stored * embedded).sum() / stored.square().sum())
    return factor if (stored * factor - embedded).norm() <= _ROUNDING * embedded.norm() else None


def keeps_directions(target: TokenTables) -> bool:
    """Tells whether the module's embedding equals the stored rows once both are normed."""
    stored, embedded = (nn.functional.normalize(rows, dim=-1) for rows in _sample(target))
    return bool((stored - embedded).norm(dim=-1).max() <= _ROUNDING)


class Projections(nn.Module):
    """Frozen maps from the target's embedding and output rows to those that a head has learned on.

    They take a fraction of the room of the tables themselves.
    """

    def __init__(self, target_width: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.zeros(width, target_width), requires_grad=False)
        self.output = nn.Parameter(torch.zeros(width, target_width), requires_grad=False)

    def embed(self, embedded: Tensor) -> Tensor:
        return nn.functional.linear(embedded.to(self.embedding.dtype), self.embedding)

    def output_rows(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self.output.to(rows.device))


class OwnEmbedding(nn.Module):
    """A head's own frozen embedding table.

    Heads are handed the target's embedding of a token and not its id, so a hash recovers the id.
    """

    factors: Tensor
    hashes: Tensor  # of the target's rows, ascending
    tokens: Tensor  # the id behind each

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(vocab_size, width), requires_grad=False)
        for name, x in (
            ("factors", torch.randint(1 << 62, [_COLUMNS])),
            ("hashes", None),
            ("tokens", None),
        ):
            self.register_buffer(name, x, persistent=False)

    def _hash(self, embedded: Tensor) -> Tensor:
        bits = embedded[..., :_COLUMNS].float().contiguous().view(torch.int32)
        return (bits * self.factors[: bits.shape[-1]]).sum(-1)

    def bind(self, target: TokenTables) -> None:
        self.to(target.device)
        ids = torch.arange(len(self.weight), device=target.device)
        self.hashes, self.tokens = torch.cat(
            [self._hash(target.embed(part)) for part in ids.split(4096)]
        ).sort()

    def forward(self, embedded: Tensor) -> Tensor:
        places = torch.searchsorted(self.hashes, self._hash(embedded)).clamp(
            max=len(self.hashes) - 1
        )
        return self.weight[self.tokens[places]]
