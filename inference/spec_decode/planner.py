"""Decides what each step drafts. It drafts nothing itself."""

import torch

from drafthead.inference.batch import PLAIN, Builder, DraftPlan, EngineConfig, Prices
from drafthead.inference.spec_decode.costs import CostModel
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.tuner import Choice, Tuner
from drafthead.targets.backends.base import Backend

_FIXED_DEPTH = 6


def needs_static_shapes(device: torch.device) -> bool:
    """Looking at a result in the middle of a step would stall an accelerator."""
    return device.type != "cpu"


def choose_builder(config: EngineConfig, sampling: bool, static_shapes: bool) -> Builder:
    if config.acceptance == "ratio" and sampling:
        return Builder.SAMPLED_CHAIN
    if static_shapes or config.rank_scores is not None:
        return Builder.TOP_K
    return Builder.SEARCH


def fixed_depth(device: torch.device, branching: bool) -> int | None:
    """For a tree of a given size.

    An accelerator pays for every level, since it cannot stop early.
    """
    return _FIXED_DEPTH if branching and needs_static_shapes(device) else None


class Planner:
    def __init__(self, backend: Backend, drafter: Drafter | None, config: EngineConfig) -> None:
        self._config = config
        self._device = backend.target.device
        self._supports_trees = backend.supports_trees
        self._has_drafter = drafter is not None
        self.tuner: Tuner | None = None
        if config.tree_nodes is None and (drafter or config.lookup):
            costs = CostModel(cpu=self._device.type == "cpu", batched=backend.supports_trees)
            max_depth = drafter.max_depth if drafter else None
            few_shapes = bool(config.capture or config.pool)
            self.tuner = Tuner(costs, self._has_drafter, config.lookup, max_depth, few_shapes)

    def plan(self, batch: int, context: float, sampling: bool, captured: bool) -> DraftPlan:
        """`context` is the texts' mean length, and `sampling` whether any request samples."""
        choice = self.tuner.choose(batch, context) if self.tuner else None
        return self._plan(choice, sampling, captured or needs_static_shapes(self._device))

    def all_plans(self, batch: int, sampling: bool) -> list[DraftPlan]:
        """Every plan that `plan` can give for a captured step."""
        if self.tuner is None:
            return [self._plan(None, sampling, static_shapes=True)]
        return [
            self._plan(choice, sampling, static_shapes=True) for choice in self.tuner.choices(batch)
        ]

    def _plan(self, choice: Choice | None, sampling: bool, static_shapes: bool) -> DraftPlan:
        builder = choose_builder(self._config, sampling and self._has_drafter, static_shapes)
        branching = self._supports_trees and builder is not Builder.SAMPLED_CHAIN
        nodes = self._config.tree_nodes or 1
        depth = fixed_depth(self._device, branching)
        prices = Prices()
        if choice:
            nodes = choice.nodes
            depth = choice.depth
            if builder is Builder.SEARCH and nodes > 1 and choice.prices and choice.prices.trees:
                prices = choice.prices
                nodes = len(choice.prices.trees)
                depth = None if depth else 0
        if not self._has_drafter:
            depth = 0
        # In a top-k tree, lookup's chain branches off the drafter's nodes, if there are any.
        lookup = self._config.lookup and (
            branching or builder is Builder.SEARCH or not self._has_drafter
        )
        if nodes == 1 or (depth == 0 and not lookup):
            return PLAIN
        return DraftPlan.of(builder, nodes, branching, depth, lookup, prices)
