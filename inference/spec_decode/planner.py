"""Decides what each step drafts. It drafts nothing itself."""

import torch

from drafthead.inference.config import EngineConfig
from drafthead.inference.spec_decode.costs import CostModel
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.plan import NO_DRAFT, Builder, CostEstimates, DraftPlan
from drafthead.inference.spec_decode.tuner import SIZES, Choice, Tuner
from drafthead.targets.models.sizes import Sizes

_FIXED_DEPTH = 6  # an accelerator pays for every level, since it cannot stop early
MAX_FORCED = 16  # nodes that grammars may add to a step; the rows of a batch share them


def needs_static_shapes(device: torch.device) -> bool:
    """Returns whether looking at a result in the middle of a step would stall the device."""
    return device.type != "cpu"


class Planner:
    """Turns the configured tree size, or the tuner's choice, into a `DraftPlan`."""

    def __init__(
        self,
        config: EngineConfig,
        drafter: Drafter | None,
        device: torch.device,
        supports_trees: bool,
        sizes: Sizes | None = None,
    ) -> None:
        self._config = config
        self._device = device
        self._supports_trees = supports_trees
        self._has_drafter = drafter is not None
        self._max_depth = drafter.max_depth if drafter else None
        self.tuner: Tuner | None = None
        if config.tree_nodes is None and (drafter or config.lookup):
            costs = CostModel(device.type == "cpu", supports_trees, sizes)
            few_shapes = config.capture is not None
            self.tuner = Tuner(costs, self._has_drafter, config.lookup, self._max_depth, few_shapes)

    @property
    def num_lookahead_slots(self) -> int:
        """How many slots past a text any step may write to.

        They hold the tree, a head's levels or a parallel head's block. A draft model has read one
        token more than the target.
        """
        nodes = SIZES[-1] if self.tuner else self._config.tree_nodes or 1
        largest = DraftPlan.of(Builder.SEARCH, nodes, branching=True)
        levels = largest.width * largest.depth
        return 1 + max(nodes + MAX_FORCED, levels, (self._max_depth or 0) + 1)

    def plan(self, batch: int, context: float, sampling: bool, captured: bool) -> DraftPlan:
        """Plans a step. `context` is the texts' mean length, and `sampling` whether any samples."""
        choice = self.tuner.choose(batch, context) if self.tuner else None
        return self._plan(choice, sampling, captured or needs_static_shapes(self._device))

    def all_plans(self, batch: int, sampling: bool) -> list[DraftPlan]:
        """Lists every plan that `plan` can give for a captured step."""
        choices = self.tuner.choices(batch) if self.tuner else [None]
        return [self._plan(choice, sampling, static_shapes=True) for choice in choices]

    def _builder(self, sampling: bool, static_shapes: bool) -> Builder:
        if self._config.acceptance == "ratio" and sampling and self._has_drafter:
            return Builder.SAMPLED_CHAIN
        if self._config.fixed_tree:
            return Builder.FIXED_TREE
        return Builder.TOP_K if static_shapes else Builder.SEARCH

    def _plan(self, choice: Choice | None, sampling: bool, static_shapes: bool) -> DraftPlan:
        builder = self._builder(sampling, static_shapes)
        branching = self._supports_trees and builder is not Builder.SAMPLED_CHAIN
        nodes = self._config.tree_nodes or 1
        depth = _FIXED_DEPTH if branching and needs_static_shapes(self._device) else None
        costs = CostEstimates()
        if choice:
            nodes = choice.nodes
            depth = choice.depth
            if builder is Builder.SEARCH and nodes > 1 and choice.costs and choice.costs.trees:
                costs = choice.costs
                nodes = len(choice.costs.trees)
                depth = None if depth else 0
        if not self._has_drafter:
            depth = 0
        # In a top-k tree, lookup's chain branches off the drafter's nodes, if there are any.
        lookup = self._config.lookup and (
            branching or builder is Builder.SEARCH or not self._has_drafter
        )
        if nodes == 1 or (depth == 0 and not lookup):
            return NO_DRAFT
        return DraftPlan.of(builder, nodes, branching, depth, lookup, costs)
