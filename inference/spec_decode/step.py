"""The parts of a decode step that work on tensors alone, and so run eagerly or inside a graph."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.heads.layers import select
from drafthead.inference.batch import Builder, DraftPlan, EngineConfig
from drafthead.inference.sampling.logprobs import Logprobs
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.rejection import RULES, AcceptedPaths, Path, longest_paths
from drafthead.inference.spec_decode.topk import LookupChains, sampled_chain, top_k_tree
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.base import TargetOutput


@dataclass(frozen=True)
class StepSpec:
    """What a step is to do."""

    plan: DraftPlan
    taps: tuple[int, ...]  # all that the drafter or any request wants
    num_logprobs: int | None  # the most that any request wants


class Accepted(NamedTuple):
    """A step's results, still on the device."""

    paths: AcceptedPaths
    hidden_states: Tensor  # along the paths
    logprobs: Logprobs | None
    num_nodes: int

    def read(self, with_logprobs: bool) -> tuple[list[Path], Logprobs | None]:
        """The step's one read of the device."""
        if not with_logprobs:  # a graph may compute them regardless
            return self.paths.read(), None
        assert self.logprobs
        paths, top_ids, top, chosen = _to_host(
            self.paths.packed, self.logprobs.top_ids, self.logprobs.top, self.logprobs.chosen
        )
        return AcceptedPaths(paths).read(), Logprobs(chosen, top_ids, top)


def _to_host(*tensors: Tensor) -> list[Tensor]:
    """In one copy. Wider dtypes must come first, so that each tensor stays aligned."""
    joined = torch.cat([x.flatten().view(torch.uint8) for x in tensors]).cpu()
    parts = joined.split([x.nbytes for x in tensors])
    return [part.view(x.dtype).view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def draft(
    drafter: Drafter | None,
    ids: list[int],
    roots: Tensor,
    chains: LookupChains | None,
    plan: DraftPlan,
    sampler: Sampler,
    config: EngineConfig,
) -> Tree:
    """With a builder of fixed shapes."""
    if plan.nodes == 1:
        return Tree.chain(roots[:, None])
    if plan.builder is Builder.SAMPLED_CHAIN:
        assert drafter
        return sampled_chain(drafter, ids, roots, plan, sampler)
    return top_k_tree(drafter, ids, roots, plan, sampler, chains, config.rank_scores)


def accept(
    tree: Tree,
    output: TargetOutput,
    spec: StepSpec,
    sampler: Sampler,
    config: EngineConfig,
    forbidden: Tensor | None = None,
) -> Accepted:
    """`forbidden` is the mask of a `GuidedTree`, whose paths may be longer than the plan's."""
    logits = output.logits if forbidden is None else output.logits.masked_fill(forbidden, -math.inf)
    decisions = RULES[config.acceptance](tree, logits, sampler)
    unbounded = spec.plan.builder is Builder.SEARCH or forbidden is not None
    max_length = None if unbounded else spec.plan.longest_path
    paths = longest_paths(tree, decisions, max_length)
    num_nodes = tree.tokens.shape[1]

    def along_paths(x: Tensor) -> Tensor:
        if num_nodes == 1:
            return x
        return x.index_select(1, paths.nodes[0]) if len(x) == 1 else select(x, paths.nodes)

    logprobs = None
    if spec.num_logprobs is not None:
        logprobs = Logprobs.of(along_paths(output.logits), paths.tokens, spec.num_logprobs)
    return Accepted(paths, along_paths(output.hidden_states), logprobs, num_nodes)
