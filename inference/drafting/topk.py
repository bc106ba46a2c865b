"""From a drafter's logits to a tree, in tensors of fixed shape that the host never reads: the way of accelerators."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.heads.layers import select
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.sampling.noise import Stream
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.tree import Tree, ancestor_mask
from drafthead.targets.cache.dense import causal

MAX_NODES = 512
MAX_DEPTH = 8


@dataclass(frozen=True)
class Shape:
    nodes: int  # with the root
    children: int  # candidates under each extended node
    width: int  # nodes extended on each level
    depth: int  # levels of the drafter; with 0 it rests, and only lookup proposes
    # For a fixed shape: [depth, rank], the log of how often the drafter's token of that rank was accepted.
    rank_scores: Tensor | None = None

    @classmethod
    def of(cls, nodes: int, branching: bool, depth: int | None = None, rank_scores: Tensor | None = None) -> "Shape":
        depth = min(nodes - 1, (MAX_DEPTH if branching else nodes) if depth is None else depth)
        if not branching:
            return cls(nodes, 1, 1, depth, rank_scores)
        children = max(min(nodes - 1, 10), math.isqrt(nodes))
        return cls(nodes, children, min(max(nodes // 3, 1), children), depth, rank_scores)


class Candidates(NamedTuple):
    """Each [batch, count], parents before children. A score is the log-probability of the whole path."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor


def _drafted(drafter: Drafter | None, roots: Tensor, shape: Shape, sampler: Sampler) -> Candidates:
    batch, device = len(roots), roots.device
    tokens, parents = [roots[:, None]], [roots.new_zeros(batch, 1)]  # a level to an entry
    scores = [torch.zeros(batch, 1, device=device)]
    if drafter is None or not shape.depth:
        return Candidates(tokens[0], parents[0], scores[0])
    extended, extended_scores, count = parents[0], scores[0], 1
    visible = torch.zeros(batch, 1, 0, dtype=torch.bool, device=device)
    logits = drafter.begin(roots)
    levels = min(shape.depth, drafter.max_depth or shape.depth)
    for depth in range(levels):
        children = min(shape.children, logits.shape[-1])
        chances = sampler.forecast(logits, drafter.vocab, depth).log_softmax(-1)
        gains, picks = chances.nan_to_num(-1e30, neginf=-1e30).topk(children)
        if shape.rank_scores is not None:  # with the same scores at every step, the same shape wins
            ranks = torch.arange(children, device=device).clamp(max=shape.rank_scores.shape[1] - 1)
            gains = shape.rank_scores[min(depth, len(shape.rank_scores) - 1)][ranks].expand_as(gains)
        tokens.append((picks if drafter.vocab is None else drafter.vocab[picks]).flatten(1))
        scores.append((extended_scores[..., None] + gains).flatten(1))
        parents.append(extended[..., None].expand_as(picks).flatten(1))
        if depth + 1 == levels:
            break
        extended_scores, best = scores[-1].topk(min(shape.width, scores[-1].shape[1]))
        extended, count = best + count, count + scores[-1].shape[1]
        itself = torch.eye(best.shape[1], dtype=torch.bool, device=device).expand(batch, -1, -1)
        visible = torch.cat([select(visible, best // children), itself], -1)
        logits = drafter.extend(tokens[-1].gather(1, best), best // children, visible)
    return Candidates(torch.cat(tokens, 1), torch.cat(parents, 1), torch.cat(scores, 1))


def _with_chain(drafted: Candidates, depth: int, chain: Tensor, chain_scores: Tensor) -> Candidates:
    """Adds lookup's continuation. Where the drafter has the same path, that node gets the higher score instead."""
    (batch, count), length = drafted.tokens.shape, chain.shape[1]
    places = torch.arange(count + length, device=chain.device)
    depths = (ancestors := ancestor_mask(drafted.parents, depth)).sum(-1) - 1
    agrees = (drafted.tokens == chain.gather(1, (depths - 1).clamp(0, length - 1))) & (depths <= length)
    shared = ~(ancestors[..., 1:] & ~agrees[:, None, 1:]).any(-1)
    # [batch, length, count]: the drafted node, if any, that stands for each of the chain's
    twins = shared[:, None] & (depths[:, None] == places[1 : length + 1, None])
    nodes = torch.where(twins.any(-1), twins.byte().argmax(-1), places[count:])
    scores = torch.cat([drafted.scores, torch.full_like(chain_scores, -torch.inf)], 1)
    return Candidates(
        torch.cat([drafted.tokens, chain], 1),
        torch.cat([drafted.parents, nodes.new_zeros(batch, 1), nodes[:, :-1]], 1),
        scores.scatter(1, nodes, torch.maximum(scores.gather(1, nodes), chain_scores)),
    )


def grow_tree(
    drafter: Drafter | None, roots: Tensor, shape: Shape, sampler: Sampler, found: tuple[Tensor, Tensor] | None = None
) -> Tree:
    """EAGLE-2's dynamic tree: extend the likeliest nodes of each level, then keep the likeliest paths of all.

    `found` is what lookup expects after each root: tokens [batch, length], and the scores of their paths.
    """
    candidates = _drafted(drafter, roots, shape, sampler)
    tokens, parents, scores = candidates if found is None else _with_chain(candidates, shape.depth, *found)
    # No child outscores its parent, and the stable sort settles ties for the parent, so the kept nodes form a tree.
    kept = scores.argsort(dim=1, descending=True, stable=True)[:, : shape.nodes].sort(1).values
    return Tree(tokens.gather(1, kept), torch.searchsorted(kept, parents.gather(1, kept)))


def sample_chain(drafter: Drafter, roots: Tensor, nodes: int, sampler: Sampler) -> Tree:
    """A chain drawn from the drafter under the call's settings, with the exact law of each draw."""
    tokens, laws = roots[:, None], []
    logits = drafter.begin(roots)
    for depth in range(min(nodes - 1, drafter.max_depth or nodes)):
        if depth:
            visible = causal(len(roots), depth, roots.device)[:, -1:]
            logits = drafter.extend(tokens[:, -1:], torch.zeros_like(tokens[:, :1]), visible)
        # Finite everywhere, so that there is a law to draw from whatever the settings rule out.
        full = torch.full((len(roots), 1, sampler.vocab_size), -1e9, device=roots.device)
        full[..., slice(None) if drafter.vocab is None else drafter.vocab] = logits.float().nan_to_num(0, 1e9, -1e9)
        processed = sampler.process(full)
        laws.append(processed.softmax(-1))
        tokens = torch.cat([tokens, sampler.draw(processed, depth, Stream.DRAFT)], 1)
    return Tree.chain(tokens, torch.cat(laws, 1))
