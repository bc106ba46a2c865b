"""`DraftPlan`: what one decode step is to draft."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

MAX_DEPTH = 8
LOOKUP_LENGTH = 8
STATIC_CHAINS = (8, 16, 32)  # nodes of a known chain, where each shape costs a capture


class Builder(Enum):
    """The ways to build a draft."""

    SEARCH = auto()  # decides on the host, level by level
    TOP_K = auto()  # has fixed tensor shapes, for graphs
    FIXED_TREE = auto()  # like TOP_K, but scores a draft by its rank, so one shape always wins
    SAMPLED_CHAIN = auto()  # is drawn from the drafter, for the ratio rule


@dataclass(frozen=True)
class CostEstimates:
    """What the search's work costs, in tokens that a request could have had in that time."""

    level: float = 0.02
    min_probability: float = 0  # no less likely node is looked at
    trees: list[float] | None = None  # entry n - 1 for n nodes; None takes all that the plan allows
    gain: float = 0.45  # about the probability that the best child which a level adds is right


@dataclass(frozen=True)
class DraftPlan:
    builder: Builder
    nodes: int  # with the root
    depth: int  # levels of the drafter; with 0 it is paused, and only lookup proposes
    children: int = 1  # candidates under each extended node
    width: int = 1  # nodes extended on each level
    lookup: bool = False
    costs: CostEstimates = field(default=CostEstimates(), compare=False)
    max_lookup_length: int = LOOKUP_LENGTH

    @classmethod
    def of(
        cls,
        builder: Builder,
        nodes: int,
        branching: bool,
        depth: int | None = None,
        lookup: bool = False,
        costs: CostEstimates = CostEstimates(),
    ) -> "DraftPlan":
        """Plans a tree, or without `branching` a chain, in the usual proportions for its size."""
        if depth is None:
            depth = MAX_DEPTH if branching else nodes
        children = max(min(nodes - 1, 10), math.isqrt(nodes)) if branching else 1
        width = min(max(nodes // 3, 1), children)
        return cls(builder, nodes, min(depth, nodes - 1), children, width, lookup, costs)

    @property
    def lookup_length(self) -> int:
        """The length of the one chain that lookup adds to a top-k tree."""
        return min(self.max_lookup_length, self.nodes - 1) if self.lookup else 0

    @property
    def longest_path(self) -> int:
        """The most nodes on a path of a top-k tree, with the root."""
        return 1 + max(self.depth, self.lookup_length)


NO_DRAFT = DraftPlan(Builder.TOP_K, nodes=1, depth=0)
