"""From a drafter's logits to a tree."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.heads.layers import select
from drafthead.inference.drafters import Drafter
from drafthead.inference.noise import Stream
from drafthead.inference.sampling import Sampler
from drafthead.inference.tree import Tree
from drafthead.targets.cache import causal

MAX_NODES = 512
# On a CPU, a level costs about this many tokens' worth of time. It is drafted only if it may gain more.
_LEVEL_COST = 0.2


@dataclass(frozen=True)
class Shape:
    nodes: int  # with the root
    children: int  # candidates under each extended node
    width: int  # nodes extended on each level
    depth: int
    # For a fixed shape: [depth, rank], the log of how often the drafter's token of that rank was accepted.
    rank_scores: Tensor | None = None

    @classmethod
    def of(cls, nodes: int, branching: bool, device: torch.device, rank_scores: Tensor | None = None) -> "Shape":
        if not branching:
            return cls(nodes, 1, 1, nodes - 1, rank_scores)
        children = max(min(nodes - 1, 10), math.isqrt(nodes))
        width = min(max(nodes // 3, 1), children)
        return cls(nodes, children, width, min(nodes - 1, 8 if device.type == "cpu" else 6), rank_scores)


def grow_tree(drafter: Drafter, roots: Tensor, shape: Shape, sampler: Sampler) -> Tree:
    """EAGLE-2's dynamic tree: extend the likeliest nodes of each level, then keep the likeliest paths of all."""
    batch, device = len(roots), roots.device
    # All candidates so far, a level to an entry. A score is the log-probability of the whole path.
    tokens, parents = [roots[:, None]], [roots.new_zeros(batch, 1)]
    scores = [torch.zeros(batch, 1, device=device)]
    extended, extended_scores, count = parents[0], scores[0], 1
    visible = torch.zeros(batch, 1, 0, dtype=torch.bool, device=device)
    logits = drafter.begin(roots)
    levels = min(shape.depth, drafter.max_depth or shape.depth)
    for depth in range(levels):
        children = min(shape.children, logits.shape[-1])
        gains, picks = sampler.forecast(logits, drafter.vocab, depth).topk(children)
        if shape.rank_scores is not None:  # with the same scores at every step, the same shape wins
            ranks = torch.arange(children, device=device).clamp(max=shape.rank_scores.shape[1] - 1)
            gains = shape.rank_scores[min(depth, len(shape.rank_scores) - 1), ranks].expand_as(gains)
        tokens.append((picks if drafter.vocab is None else drafter.vocab[picks]).flatten(1))
        scores.append((extended_scores[..., None] + gains).flatten(1))
        parents.append(extended.repeat_interleave(children, 1))

        extended_scores, best = scores[-1].topk(min(shape.width, scores[-1].shape[1]))
        extended, count = best + count, count + scores[-1].shape[1]
        if depth + 1 == levels:
            break
        if roots.is_cpu and count >= shape.nodes:  # on an accelerator, looking at the scores would stall it
            weakest = torch.cat(scores, 1).topk(shape.nodes).values[:, -1:]
            pays = extended_scores[:, :1].exp() - weakest.exp() >= _LEVEL_COST
            if not pays.any():
                break
            extended_scores = extended_scores.where(pays, -torch.inf)  # a row's tree does not depend on the others
        itself = torch.eye(best.shape[1], dtype=torch.bool, device=device).expand(batch, -1, -1)
        visible = torch.cat([select(visible, best // children), itself], -1)
        logits = drafter.extend(tokens[-1].gather(1, best), best // children, visible)

    # No child outscores its parent, and the stable sort settles ties for the parent, so the kept nodes form a tree.
    kept = torch.cat(scores, 1).argsort(dim=1, descending=True, stable=True)[:, : shape.nodes].sort(1).values
    return Tree(torch.cat(tokens, 1).gather(1, kept), torch.searchsorted(kept, torch.cat(parents, 1).gather(1, kept)))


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
