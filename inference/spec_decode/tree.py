"""A draft tree. Node 0 is the root: the newest emitted token, which the target has not read yet."""

import torch
from torch import Tensor


class Tree:
    def __init__(
        self,
        tokens: Tensor,
        parents: Tensor,
        proposal: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        self.tokens = tokens  # [batch, nodes]
        # [batch, nodes]; parents precede their children, and the root is its own.
        self.parents = parents
        # Of a sampled chain: [batch, nodes - 1, vocabulary], the distribution of each node's child.
        self.proposal = proposal
        self.mask = ancestor_mask(parents) if mask is None else mask
        self.depths = self.mask.sum(-1) - 1

    @classmethod
    def chain(cls, tokens: Tensor, proposal: Tensor | None = None) -> "Tree":
        parents = (torch.arange(tokens.shape[1], device=tokens.device) - 1).clamp(min=0)
        return cls(tokens, parents.expand_as(tokens), proposal)


def ancestor_mask(parents: Tensor, max_depth: int | None = None) -> Tensor:
    """Returns [batch, nodes, nodes], true where the column lies on the row's path."""
    batch, nodes = parents.shape
    if max_depth is None:
        max_depth = nodes - 1
    mask = torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(batch, -1, -1)
    # Each round doubles the number of generations covered.
    for _ in range(max_depth.bit_length()):
        mask = mask | mask.gather(1, parents[..., None].expand(-1, -1, nodes))
        parents = parents.gather(1, parents)
    return mask
