"""Builds one step's draft tree, with the builder that its plan names."""

from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.plan import Builder, DraftPlan
from drafthead.inference.spec_decode.search import Lookup, TreeSearch
from drafthead.inference.spec_decode.topk import LookupChains, sampled_chain, top_k_tree
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.kv_cache.batch import KVBatch


class Proposal(NamedTuple):
    tree: Tree
    search: TreeSearch | None = None  # that built it, and is to be told what the target said


def propose_static(
    drafter: Drafter | None,
    batch: KVBatch,
    roots: Tensor,
    plan: DraftPlan,
    sampler: Sampler,
    chains: LookupChains | None,
) -> Tree:
    """Builds a tree from tensors alone, so that it can run inside a graph."""
    if plan.nodes == 1:
        return Tree.chain(roots[:, None])
    if plan.builder is Builder.SAMPLED_CHAIN:
        assert drafter
        return sampled_chain(drafter, batch, roots, plan, sampler)
    return top_k_tree(drafter, batch, roots, plan, sampler, chains)


def propose(
    drafter: Drafter | None,
    batch: KVBatch,
    roots: list[int],
    plan: DraftPlan,
    sampler: Sampler,
    lookups: list[Lookup] | None,
) -> Proposal:
    """Builds a tree behind each root. `batch` is the drafter's."""
    if plan.builder is Builder.SEARCH:
        search = TreeSearch(drafter, batch, roots, plan, sampler, lookups)
        return Proposal(search.tree, search)
    device = sampler.device
    chains = None
    if lookups:
        found = [lookup.chain(plan.lookup_length) for lookup in lookups]
        chains = LookupChains(
            tokens=torch.tensor([chain.tokens for chain in found], device=device),
            scores=torch.tensor([chain.scores for chain in found], device=device),
        )
    root_tokens = torch.tensor(roots, device=device)
    return Proposal(propose_static(drafter, batch, root_tokens, plan, sampler, chains))
