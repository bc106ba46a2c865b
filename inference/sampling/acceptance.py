"""Acceptance rules, as pure functions. docs/lossless.md has the argument for each.

A rule says for every node whether it stands given that its parent does, and which token follows if the accepted
path ends there.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from drafthead.inference.sampling.sampler import Sampler, may_look
from drafthead.inference.tree import Tree

# (tree, the target's processed logits, sampler) -> (stands, follows), each [batch, nodes]
Rule = Callable[[Tree, Tensor, Sampler], tuple[Tensor, Tensor]]

_TYPICAL_THRESHOLD, _TYPICAL_ALPHA = 0.09, 0.3  # Medusa's defaults


def match(tree: Tree, logits: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """The target draws as it would alone; a node stands if it carries the token drawn at its parent."""
    drawn = sampler.draw(logits, tree.depths)
    return drawn.gather(1, tree.parents) == tree.tokens, drawn


def ratio(tree: Tree, logits: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """For a chain drawn from q: accept with probability min(1, p / q), or else draw from the positive part of p - q."""
    if tree.proposal is None:
        return match(tree, logits, sampler)
    p, q = logits.softmax(-1), torch.nn.functional.pad(tree.proposal, (0, 0, 0, 1))  # the last node has no child
    children = tree.tokens.roll(-1, 1)[..., None]
    child_stands = sampler.coins(tree.depths) * q.gather(2, children)[..., 0] < p.gather(2, children)[..., 0]
    residual = (p - q).clamp(min=0)
    residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, p)  # p equals q, up to rounding
    return child_stands.roll(1, 1), sampler.draw(residual.log(), tree.depths)


def typical(tree: Tree, logits: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """LOSSY: a node also stands if the target finds it likely enough, measured against its entropy."""
    stands, follows = match(tree, logits, sampler)
    if sampler.greedy:
        return stands, follows
    p = logits.softmax(-1)
    threshold = (_TYPICAL_ALPHA * (-torch.special.entr(p).sum(-1)).exp()).clamp(max=_TYPICAL_THRESHOLD)
    rows = torch.arange(len(p), device=p.device)[:, None]
    return stands | (p[rows, tree.parents, tree.tokens] > threshold.gather(1, tree.parents)), follows


RULES: dict[str, Rule] = {"match": match, "ratio": ratio, "typical": typical}


def _walk(parents: list[int], tokens: list[int], stands: list[bool], follows: list[int]) -> list[list[int]]:
    """`longest_path` for one row, on the host."""
    paths = {0: [0]}
    for node in range(1, len(parents)):
        if stands[node] and parents[node] in paths:
            paths[node] = [*paths[parents[node]], node]
    path = max(paths.values(), key=len)
    padding = [0] * (len(parents) - len(path))
    return [
        path + padding,
        [*(tokens[node] for node in path[1:]), follows[path[-1]], *padding],
        [len(path)] * len(parents),
    ]


def longest_path(tree: Tree, stands: Tensor, follows: Tensor) -> Tensor:
    """[batch, 3, nodes]: the accepted path's nodes from the root on, the token emitted at each, and its length."""
    if may_look(follows):
        return torch.tensor(list(map(_walk, *(x.tolist() for x in (tree.parents, tree.tokens, stands, follows)))))
    reached = ~(tree.mask[..., 1:] & ~stands[:, None, 1:]).any(-1)
    length, leaf = (reached * (tree.depths + 1)).max(1, keepdim=True)
    on_path = tree.mask.gather(1, leaf[..., None].expand(-1, -1, reached.shape[1]))[:, 0]
    path = (~on_path).to(torch.uint8).argsort(dim=1, stable=True)
    emitted = tree.tokens.gather(1, path).roll(-1, 1).scatter(1, length - 1, follows.gather(1, leaf))
    return torch.stack([path, emitted, length.expand_as(path)], 1)
