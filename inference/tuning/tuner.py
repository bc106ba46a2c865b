"""Chooses the size and depth of trees for the most tokens a second, from the steps taken so far."""

from typing import NamedTuple

import numpy as np

from drafthead.inference.batch import Prices
from drafthead.inference.tuning.costs import CostModel, Floats, Work

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_DEPTHS = (1, 2, 3, 4, 6, 8)
_MEMORY = 0.99  # of evidence, for each step that brings more
_IDLE_MEMORY = 0.995  # and for each that does not
_MIN_PROBABILITY = 0.03  # of a node that is worth the search's own time
_INERTIA = 1.03  # another shape must be this much faster, since a GPU has to capture it
_INTERVAL = 8  # steps between choices


def _reach(nodes: int | Floats) -> Floats:
    """The draft of rank i is accepted about 1 / i as often as the first, so τ - 1 grows as this sum."""
    return np.where(nodes > 1, np.log(nodes - 0.5) + 0.5772, 0)


class _Ratio:
    """Of two sums over recent steps. Without evidence it drifts back to its prior: what failed is retried."""

    def __init__(self, prior: float, weight: float) -> None:
        self._prior = prior
        self._weight = weight
        self._numerator = 0.0
        self._denominator = 0.0

    def add(self, numerator: float, denominator: float) -> None:
        if denominator:
            self._numerator = self._numerator * _MEMORY + numerator
            self._denominator = self._denominator * _MEMORY + denominator
        else:
            self._numerator *= _IDLE_MEMORY
            self._denominator *= _IDLE_MEMORY

    @property
    def value(self) -> float:
        return max(self._numerator + self._prior * self._weight, 0) / (self._denominator + self._weight)


class Choice(NamedTuple):
    nodes: int
    depth: int  # levels of the drafter; with 0 it is paused
    prices: Prices  # for a search, which may go up to `len(prices.trees)` nodes


class Outcome(NamedTuple):
    """Of a step. The counts are means over its requests."""

    work: Work
    seconds: float
    accepted: float  # drafts
    guessed: float  # emitted tokens that lookup alone would have drafted
    expected: float | None  # accepted drafts, as the search foresaw them


class Tuner:
    def __init__(self, costs: CostModel, drafts: bool, lookup: bool, max_depth: int | None = None) -> None:
        self._costs = costs
        depths = [0] if lookup else []
        if drafts:
            depths += sorted({min(depth, max_depth or depth) for depth in _DEPTHS})
        shapes = [(1, 0)] + [(nodes, depth) for nodes in SIZES for depth in depths if nodes > max(depth, 1)]
        self._nodes, self._depths = np.array(shapes, dtype=float).T
        self._chosen = 0  # among those
        # How often the first draft is accepted: for what lookup finds, and for what the drafter adds.
        self._lookup = _Ratio(0.2 if lookup else 0, 2)
        self._drafter = _Ratio(0.6, 2)
        self._calibration = _Ratio(1, 4)  # accepted drafts for each one that the search expected
        self._choice: Choice | None = None
        self._batch = 0
        self._age = 0

    def choose(self, batch: int, context: float) -> Choice:
        self._age += 1
        if self._choice is None or batch != self._batch or self._age >= _INTERVAL:
            self._choice = self._reconsider(batch, context)
            self._batch = batch
            self._age = 0
        return self._choice

    def _expected_tokens(self) -> Floats:
        """For each request in a step, by shape."""
        reach = _reach(self._nodes)
        guessed = np.minimum(self._lookup.value * reach, self._nodes - 1)
        drafted = np.minimum(self._drafter.value * reach, self._nodes - 1)
        # Accepted paths have about geometric lengths, of which a depth cuts off the tail.
        drafted *= 1 - (drafted / (1 + drafted)) ** self._depths
        tokens: Floats = np.minimum(1 + guessed + drafted, self._nodes)
        return tokens

    def _reconsider(self, batch: int, context: float) -> Choice:
        self._costs.redraw()
        speeds = self._expected_tokens() / self._costs.cost(Work(batch, context, self._nodes, self._depths))
        if speeds.max() > _INERTIA * speeds[self._chosen]:
            self._chosen = int(speeds.argmax())
        nodes = int(self._nodes[self._chosen])

        # The search prices work in the tokens that it expects, so its own bias is taken out.
        rate = float(speeds[self._chosen]) / max(self._calibration.value, 0.01)
        sizes = np.arange(1.0, min(max(2 * nodes, 8), SIZES[-1]) + 1)
        trees = self._costs.cost(Work(batch, context, sizes, 0))
        one_level, two_levels = self._costs.cost(Work(batch, context, np.ones(2), np.array([1.0, 2.0])))
        prices = Prices(
            level=float(two_levels - one_level) * rate,
            min_probability=_MIN_PROBABILITY,
            trees=(trees * rate).tolist(),
            gain=min(max(self._drafter.value, Prices.gain), 1),  # a strong drafter is worth more levels
        )
        return Choice(nodes, int(self._depths[self._chosen]), prices)

    def record(self, outcome: Outcome) -> None:
        self._costs.record(outcome.work, outcome.seconds)
        reach = float(_reach(self._nodes[self._chosen]))
        if outcome.work.levels:
            self._lookup.add(outcome.guessed, reach)
            self._drafter.add(outcome.accepted - outcome.guessed, reach)
        else:
            self._lookup.add(outcome.accepted, reach)
            self._drafter.add(0, 0)
        self._calibration.add(outcome.accepted, outcome.expected or 0)
