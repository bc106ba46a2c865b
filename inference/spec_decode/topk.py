"""Tree builders for accelerators: fixed shapes, and no tensor that the host reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.heads.layers import select
from drafthead.inference.sampling.noise import Stream
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.plan import Builder, DraftPlan
from drafthead.inference.spec_decode.tree import Tree, ancestor_mask
from drafthead.targets.kv_cache.batch import KVBatch
from drafthead.targets.kv_cache.layout import causal


class LookupChains(NamedTuple):
    """What lookup expects after each root. Each is [batch, length]."""

    tokens: Tensor
    scores: Tensor


class _Candidates(NamedTuple):
    """Nodes that may get into the tree, each field [batch, count], parents before children.

    A score is the log-probability of the whole path.
    """

    tokens: Tensor
    parents: Tensor
    scores: Tensor


def _draft(
    drafter: Drafter | None,
    cached: KVBatch,
    roots: Tensor,
    plan: DraftPlan,
    sampler: Sampler,
) -> _Candidates:
    batch = len(roots)
    device = roots.device
    levels = [
        _Candidates(roots[:, None], roots.new_zeros(batch, 1), torch.zeros(batch, 1, device=device))
    ]
    if drafter is None or not plan.depth:
        return levels[0]

    extended = levels[0].parents  # among all candidates, those whose children come next
    extended_scores = levels[0].scores
    num_candidates = 1
    mask = torch.zeros(batch, 1, 0, dtype=torch.bool, device=device)
    drafted = drafter.begin(cached, roots)
    children = min(plan.children, drafted.logits.shape[-1])
    rank_scores = drafter.rank_scores if plan.builder is Builder.FIXED_TREE else None
    num_levels = min(plan.depth, drafter.max_depth or plan.depth)
    for depth in range(num_levels):
        logprobs = sampler.draft_logits(drafted.logits, drafter.vocab, depth).log_softmax(-1)
        gains, picks = logprobs.nan_to_num(-1e30, neginf=-1e30).topk(children)
        if rank_scores is not None:  # with the same scores at every step, the same shape wins
            ranks = torch.arange(children, device=device).clamp(max=rank_scores.shape[1] - 1)
            gains = rank_scores[min(depth, len(rank_scores) - 1)][ranks].expand_as(gains)
        level = _Candidates(
            tokens=(picks if drafter.vocab is None else drafter.vocab[picks]).flatten(1),
            parents=extended[..., None].expand_as(picks).flatten(1),
            scores=(extended_scores[..., None] + gains).flatten(1),
        )
        levels.append(level)
        if depth + 1 == num_levels:
            break
        extended_scores, best = level.scores.topk(min(plan.width, level.scores.shape[1]))
        extended = best + num_candidates
        num_candidates += level.scores.shape[1]
        parents = best // children
        itself = torch.eye(best.shape[1], dtype=torch.bool, device=device).expand(batch, -1, -1)
        mask = torch.cat([select(mask, parents), itself], -1)
        drafted = drafter.extend(drafted, level.tokens.gather(1, best), parents, mask)
    return _Candidates(
        tokens=torch.cat([level.tokens for level in levels], 1),
        parents=torch.cat([level.parents for level in levels], 1),
        scores=torch.cat([level.scores for level in levels], 1),
    )


def _with_lookup(drafted: _Candidates, max_depth: int, chains: LookupChains) -> _Candidates:
    """Adds lookup's chain. A node that the drafter has too gets the higher of the two scores."""
    batch, count = drafted.tokens.shape
    length = chains.tokens.shape[1]
    places = torch.arange(count + length, device=chains.tokens.device)
    ancestors = ancestor_mask(drafted.parents, max_depth)
    depths = ancestors.sum(-1) - 1
    looked_up = chains.tokens.gather(1, (depths - 1).clamp(0, length - 1))
    agrees = (drafted.tokens == looked_up) & (depths <= length)
    on_chain = ~(ancestors[..., 1:] & ~agrees[:, None, 1:]).any(-1)
    # [batch, length, count]: the drafted node, if any, that stands for each of the chain's.
    twins = on_chain[:, None] & (depths[:, None] == places[1 : length + 1, None])
    nodes = torch.where(twins.any(-1), twins.byte().argmax(-1), places[count:])
    scores = torch.cat([drafted.scores, torch.full_like(chains.scores, -torch.inf)], 1)
    return _Candidates(
        tokens=torch.cat([drafted.tokens, chains.tokens], 1),
        parents=torch.cat([drafted.parents, nodes.new_zeros(batch, 1), nodes[:, :-1]], 1),
        scores=scores.scatter(1, nodes, torch.maximum(scores.gather(1, nodes), chains.scores)),
    )


def top_k_tree(
    drafter: Drafter | None,
    cached: KVBatch,
    roots: Tensor,
    plan: DraftPlan,
    sampler: Sampler,
    chains: LookupChains | None = None,
) -> Tree:
    """Builds EAGLE-2's tree: extends each level's likeliest nodes, and keeps the likeliest paths."""
    candidates = _draft(drafter, cached, roots, plan, sampler)
    if chains is not None:
        candidates = _with_lookup(candidates, plan.depth, chains)
    # No child outscores its parent, and the stable sort settles ties for the parent: so these form
    # a tree.
    best = candidates.scores.argsort(dim=1, descending=True, stable=True)[:, : plan.nodes]
    kept = best.sort(1).values
    return Tree(
        candidates.tokens.gather(1, kept),
        torch.searchsorted(kept, candidates.parents.gather(1, kept)),
    )


def sampled_chain(
    drafter: Drafter, cached: KVBatch, roots: Tensor, plan: DraftPlan, sampler: Sampler
) -> Tree:
    """Draws a chain under each request's settings, and keeps the distribution of each draw."""
    tokens = roots[:, None]
    distributions = []
    columns = slice(None) if drafter.vocab is None else drafter.vocab
    drafted = drafter.begin(cached, roots)
    for depth in range(min(plan.depth, drafter.max_depth or plan.depth)):
        if depth:
            mask = causal(len(roots), depth, roots.device)[:, -1:]
            drafted = drafter.extend(drafted, tokens[:, -1:], torch.zeros_like(tokens[:, :1]), mask)
        # Finite everywhere, so that something can be drawn whatever the settings rule out.
        full = torch.full((len(roots), 1, sampler.vocab_size), -1e9, device=roots.device)
        full[..., columns] = drafted.logits.float().nan_to_num(0, 1e9, -1e9)
        processed = sampler.process(full)
        distributions.append(processed.softmax(-1))
        tokens = torch.cat([tokens, sampler.draw(processed, depth, Stream.DRAFT)], 1)
    return Tree.chain(tokens, torch.cat(distributions, 1))
