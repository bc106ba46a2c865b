"""Accepts a path of a verified tree. It works on tensors alone, eagerly or inside a graph."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.heads.layers import select
from drafthead.inference.sampling.logprobs import Logprobs
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.plan import Builder, DraftPlan
from drafthead.inference.spec_decode.rejection import RULES, AcceptedPaths, Path, longest_paths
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
        """Brings the paths and logprobs to the host, in the step's one read of the device."""
        if not with_logprobs:  # a graph may compute them regardless
            return self.paths.read(), None
        assert self.logprobs
        paths, top_ids, top, chosen = _to_host(
            self.paths.packed, self.logprobs.top_ids, self.logprobs.top, self.logprobs.chosen
        )
        return AcceptedPaths(paths).read(), Logprobs(chosen, top_ids, top)


def _to_host(*tensors: Tensor) -> list[Tensor]:
    """Moves tensors in one copy. Wider dtypes must come first, so that each stays aligned."""
    joined = torch.cat([x.flatten().view(torch.uint8) for x in tensors]).cpu()
    parts = joined.split([x.nbytes for x in tensors])
    return [part.view(x.dtype).view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def accept(
    tree: Tree,
    output: TargetOutput,
    spec: StepSpec,
    sampler: Sampler,
    rule: str,
    forbidden: Tensor | None = None,
) -> Accepted:
    """Applies an acceptance rule. `forbidden` is a grammar's mask, whose tree may be deeper."""
    logits = output.logits if forbidden is None else output.logits.masked_fill(forbidden, -math.inf)
    decisions = RULES[rule](tree, logits, sampler)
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
