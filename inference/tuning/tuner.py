"""Chooses the size and depth of trees for the most tokens a second, from measured costs and the acceptance seen."""

import math
from typing import NamedTuple

import numpy

from drafthead.inference.drafting.search import Prices
from drafthead.inference.tuning.costs import Costs

_MEMORY, _IDLE_MEMORY = 0.99, 0.995  # of evidence, for each step that brings more, and each that does not
_DEPTHS = (1, 2, 3, 4, 6, 8)
_LEAST_CHANCE = 0.03  # of a node that is worth the search's own time
_INERTIA = 1.03  # another plan must be this much faster, since a GPU has to capture it


def _reach(nodes: int) -> float:
    """The draft of rank i is accepted about 1 / i as often as the first, so τ - 1 grows as this sum."""
    return math.log(nodes - 0.5) + 0.5772 if nodes > 1 else 0


class _Ratio:
    """Of two sums over recent steps. Without evidence it drifts back to its prior, so what failed is tried again."""

    def __init__(self, prior: float, weight: float) -> None:
        self._prior, self._weight, self._got, self._of = prior, weight, 0.0, 0.0

    def add(self, got: float, of: float) -> None:
        memory = _MEMORY if of else _IDLE_MEMORY
        self._got, self._of = self._got * memory + got, self._of * memory + of

    @property
    def value(self) -> float:
        return (self._got + self._prior * self._weight) / (self._of + self._weight)


class Plan(NamedTuple):
    nodes: int
    depth: int  # levels of the drafter; with 0 it rests


class Tuner:
    def __init__(self, drafts: bool, lookup: bool) -> None:
        self._depths = [0] * lookup + [*_DEPTHS] * drafts
        # How often the first draft is accepted: for what lookup finds, and for what the drafter adds to that.
        self._lookup, self._drafter = _Ratio(0.2 * lookup, 2), _Ratio(0.6, 2)
        self._trust = _Ratio(1, 4)  # accepted drafts for each one that was expected
        self.plan, self._costs, self._age = Plan(1, 1), Costs({}, 0), 0

    def _speed(self, plan: Plan, costs: Costs) -> float:
        """Expected tokens a second, for each row."""
        reach = _reach(plan.nodes)
        found, drafted = (min(ratio.value * reach, plan.nodes - 1) for ratio in (self._lookup, self._drafter))
        # Accepted paths have about geometric lengths, of which a depth cuts off the tail.
        drafted *= 1 - (drafted / (1 + drafted)) ** plan.depth
        return min(1 + found + drafted, plan.nodes) / (costs.passes[plan.nodes] + plan.depth * costs.level)

    def choose(self, costs: Costs) -> Plan:
        self._age += 1
        if costs is not self._costs or self._age % 8 == 0:
            plans = [Plan(1, 0), *(Plan(n, depth) for n in costs.passes for depth in self._depths if n > max(depth, 1))]
            self.plan = max(plans, key=lambda plan: self._speed(plan, costs) * (_INERTIA if plan == self.plan else 1))
        if costs is not self._costs:
            sizes = range(1, max(costs.passes) + 1)
            self._costs, self._passes = costs, numpy.interp(sizes, [*costs.passes], [*costs.passes.values()]).tolist()
        return self.plan

    def prices(self) -> Prices:
        """For a search that settles each tree's size and depth by itself."""
        rate = self._speed(self.plan, self._costs) / max(self._trust.value, 0.01)
        gain = min(max(self._drafter.value, Prices.gain), 1)  # a strong drafter is worth more levels
        return Prices(self._costs.level * rate, _LEAST_CHANCE, [seconds * rate for seconds in self._passes], gain)

    def record(self, accepted: float, found: float, expected: float | None) -> None:
        """Means over the rows: drafts accepted, how many of them lookup had guessed, and how many were expected."""
        reach = _reach(self.plan.nodes)
        self._lookup.add(found * bool(reach), reach)
        self._drafter.add(*((accepted - found, reach) if self.plan.depth else (0, 0)))
        self._trust.add(*((0, 0) if expected is None else (accepted, expected)))
