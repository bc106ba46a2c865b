"""Acceptance rules, as pure functions. docs/design.md has the argument for each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.inference.sampling.sampler import Sampler, may_look
from drafthead.inference.spec_decode.tree import Tree

# Medusa's defaults.
_TYPICAL_THRESHOLD = 0.09
_TYPICAL_ALPHA = 0.3


class Decisions(NamedTuple):
    """What a rule says of each node. Both fields are [batch, nodes]."""

    accepted: Tensor  # whether a node is, given that its parent is
    next_token: Tensor  # the token that follows if the accepted path ends there


Rule = Callable[[Tree, Tensor, Sampler], Decisions]  # the tensor is the target's raw logits


def match(tree: Tree, logits: Tensor, sampler: Sampler) -> Decisions:
    """Lets the target draw as it would alone, and accepts a node if its parent drew its token."""
    return _matching(tree, sampler.sample(logits, tree))


def _matching(tree: Tree, drawn: Tensor) -> Decisions:
    return Decisions(drawn.gather(1, tree.parents) == tree.tokens, drawn)


def ratio(tree: Tree, logits: Tensor, sampler: Sampler) -> Decisions:
    """Accepts a chain drawn from q with probability min(1, p / q), or draws from (p - q)+."""
    if tree.proposal is None:
        return match(tree, logits, sampler)
    logits = sampler.process(logits, tree)
    p = logits.softmax(-1)
    q = nn.functional.pad(tree.proposal, (0, 0, 0, 1))  # the last node has no child
    children = tree.tokens.roll(-1, 1)[..., None]
    child_accepted = (
        sampler.coins(tree.depths) * q.gather(2, children)[..., 0] < p.gather(2, children)[..., 0]
    )
    residual = (p - q).clamp(min=0)
    # P equals q, up to rounding.
    residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, p)
    drawn = sampler.draw(residual.log(), tree.depths)
    # A greedy request in the same batch takes the match rule.
    best = logits.argmax(-1)
    accepted = torch.where(
        sampler.greedy, best.gather(1, tree.parents) == tree.tokens, child_accepted.roll(1, 1)
    )
    return Decisions(accepted, torch.where(sampler.greedy, best, drawn))


def typical(tree: Tree, logits: Tensor, sampler: Sampler) -> Decisions:
    """Accepts a sampled request's node also if it is merely likely, which is LOSSY."""
    if not sampler.stages.sampling:
        return match(tree, logits, sampler)
    logits = sampler.process(logits, tree)
    matched = _matching(tree, sampler.draw(logits, tree.depths))
    p = logits.softmax(-1)
    entropy = torch.special.entr(p).sum(-1)
    threshold = (_TYPICAL_ALPHA * (-entropy).exp()).clamp(max=_TYPICAL_THRESHOLD)
    rows = torch.arange(len(p), device=p.device)[:, None]
    likely = p[rows, tree.parents, tree.tokens] > threshold.gather(1, tree.parents)
    return Decisions(matched.accepted | (likely & ~sampler.greedy), matched.next_token)


RULES: dict[str, Rule] = {"match": match, "ratio": ratio, "typical": typical}


class Path(NamedTuple):
    nodes: list[int]  # from the root on
    tokens: list[int]  # the token emitted at each

    def within(self, num_nodes: int) -> "Path":
        """Returns its part among a tree's first nodes."""
        nodes = [node for node in self.nodes if node < num_nodes]
        return Path(nodes, self.tokens[: len(nodes)])


class AcceptedPaths(NamedTuple):
    """One path for each request, padded, in a single tensor so that the host reads it at once."""

    packed: Tensor  # [batch, 3, width]

    @property
    def nodes(self) -> Tensor:
        return self.packed[:, 0]

    @property
    def tokens(self) -> Tensor:
        return self.packed[:, 1]

    @property
    def lengths(self) -> Tensor:
        return self.packed[:, 2, 0]

    def read(self) -> list[Path]:
        return [
            Path(nodes[: lengths[0]], tokens[: lengths[0]])
            for nodes, tokens, lengths in self.packed.tolist()
        ]


def _walk(
    parents: list[int], tokens: list[int], accepted: list[bool], next_token: list[int]
) -> Path:
    paths = {0: [0]}
    for node in range(1, len(parents)):
        if accepted[node] and parents[node] in paths:
            paths[node] = [*paths[parents[node]], node]
    nodes = max(paths.values(), key=len)
    return Path(nodes, [*(tokens[node] for node in nodes[1:]), next_token[nodes[-1]]])


def _longest_on_host(tree: Tree, decisions: Decisions) -> AcceptedPaths:
    columns = [
        x.tolist() for x in (tree.parents, tree.tokens, decisions.accepted, decisions.next_token)
    ]
    paths = list(map(_walk, *columns))
    width = max(len(path.nodes) for path in paths)
    rows = []
    for path in paths:
        padding = [0] * (width - len(path.nodes))
        rows.append([path.nodes + padding, path.tokens + padding, [len(path.nodes)] * width])
    return AcceptedPaths(torch.tensor(rows))


def longest_paths(tree: Tree, decisions: Decisions, max_length: int | None = None) -> AcceptedPaths:
    """Finds each row's longest accepted path. A known `max_length` spares a device padding."""
    if may_look(decisions.next_token):
        return _longest_on_host(tree, decisions)
    reached = ~(tree.mask[..., 1:] & ~decisions.accepted[:, None, 1:]).any(-1)
    length, leaf = (reached * (tree.depths + 1)).max(1, keepdim=True)
    on_path = tree.mask.gather(1, leaf[..., None].expand(-1, -1, reached.shape[1]))[:, 0]
    nodes = (~on_path).to(torch.uint8).argsort(dim=1, stable=True)[:, :max_length]
    last_token = decisions.next_token.gather(1, leaf)
    tokens = tree.tokens.gather(1, nodes).roll(-1, 1).scatter(1, length - 1, last_token)
    return AcceptedPaths(torch.stack([nodes, tokens, length.expand_as(nodes)], 1))
