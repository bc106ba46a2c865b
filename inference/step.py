"""The parts of a step that work on tensors alone, which run eagerly or inside a captured graph."""

from typing import NamedTuple

from torch import Tensor

from drafthead.heads.layers import select
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.topk import Shape, grow_tree, sample_chain
from drafthead.inference.sampling.acceptance import Rule, longest_path
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.tree import Tree
from drafthead.targets.backends.hf import TargetOutput

LOOKUP_LENGTH = 8


class Design(NamedTuple):
    """What kind of tree a step drafts."""

    shape: Shape
    lookup: bool
    sampled: bool  # a chain drawn from the drafter, for the ratio rule

    @property
    def lookup_length(self) -> int:
        return min(LOOKUP_LENGTH, self.shape.nodes - 1) * self.lookup


class Verdict(NamedTuple):
    summary: Tensor  # from `longest_path`
    states: Tensor  # along the accepted path
    logits: Tensor  # of all nodes


def draft(
    drafter: Drafter | None, roots: Tensor, found: tuple[Tensor, Tensor], design: Design, sampler: Sampler
) -> Tree:
    if design.shape.nodes == 1:
        return Tree.chain(roots[:, None])
    if design.sampled:
        assert drafter
        return sample_chain(drafter, roots, design.shape.depth + 1, sampler)
    return grow_tree(drafter, roots, design.shape, sampler, found if design.lookup else None)


def accept(tree: Tree, scored: TargetOutput, rule: Rule, sampler: Sampler) -> Verdict:
    summary = longest_path(tree, *rule(tree, sampler.process(scored.logits, tree), sampler))
    states = scored.states if summary.shape[2] == 1 else select(scored.states, summary[:, 0])
    return Verdict(summary, states, scored.logits)
