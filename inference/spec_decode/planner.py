"""Decides what each step drafts. It drafts nothing itself."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from drafthead.inference.config import EngineConfig
from drafthead.inference.spec_decode.costs import CostModel, Work
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.ngram import Continuation
from drafthead.inference.spec_decode.plan import (
    NO_DRAFT,
    STATIC_CHAINS,
    Builder,
    CostEstimates,
    DraftPlan,
)
from drafthead.inference.spec_decode.tuner import MOST_CAPTURED_POSITIONS, SIZES, Choice, Tuner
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
        self._costs = CostModel(device.type == "cpu", supports_trees, sizes)
        self.tuner: Tuner | None = None
        if config.tree_nodes is None and (drafter or config.lookup):
            few_shapes = config.capture is not None
            self.tuner = Tuner(
                self._costs, self._has_drafter, config.lookup, self._max_depth, few_shapes
            )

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

    def plan(
        self,
        batch: int,
        context: float,
        sampling: bool,
        captured: bool,
        known: Sequence[Continuation] = (),
    ) -> DraftPlan:
        """Plans a step. `context` is the texts' mean length, and `sampling` whether any samples.

        `known` are the chains of those requests that have one from known text.
        """
        choice = self.tuner.choose(batch, context) if self.tuner else None
        static_shapes = captured or needs_static_shapes(self._device)
        plan = self._plan(choice, sampling, static_shapes)
        if known and (nodes := self._chain_nodes(plan, known, batch, context, static_shapes)):
            builder = Builder.TOP_K if static_shapes else Builder.SEARCH
            plan = DraftPlan.of(builder, nodes, self._supports_trees, depth=0, lookup=True)
            return replace(plan, max_lookup_length=nodes - 1)
        return plan

    def _chain_nodes(
        self,
        plan: DraftPlan,
        known: Sequence[Continuation],
        batch: int,
        context: float,
        static_shapes: bool,
    ) -> int:
        """Returns the size of a step of known chains without the drafter, or 0 if `plan` is faster.

        Speeds are geometric means over the batch, so that one request's gain cannot hold up the rest.
        """
        if self.tuner:
            nodes, depth, usual = self.tuner.usual
            most = SIZES[-1]
        else:  # with a guess at what a fixed tree gives
            nodes, depth, usual = plan.nodes, min(plan.depth, 3), 1 + math.log(plan.nodes)
            most = nodes if nodes > 1 else MAX_FORCED  # whose slots a plain step has to spare
        sizes = np.arange(2, most + 1)
        if static_shapes:
            fitting = (size for size in STATIC_CHAINS if size * batch <= MOST_CAPTURED_POSITIONS)
            sizes = np.array([min(size, most) for size in fitting] or [2])
        # For each request, the tokens that a chain of 1, 2, … nodes should give.
        tokens = np.exp([[0, *chain.padded(most - 1).scores] for chain in known]).cumsum(1)
        speeds = np.log(tokens[:, sizes - 1]).sum(0) / batch
        speeds -= np.log(self._costs.cost(Work(batch, context, sizes.astype(float), 0)))

        # A tree with lookup takes in the beginning of a known chain too.
        within = np.maximum(tokens[:, nodes - 1 if plan.lookup else 0], usual)
        planned = (np.log(within).sum() + (batch - len(known)) * math.log(usual)) / batch
        planned -= math.log(self._costs.cost(Work(batch, context, nodes, depth)))
        return int(sizes[speeds.argmax()]) if speeds.max() > planned else 0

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
