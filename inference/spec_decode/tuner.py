"""Chooses the size and depth of trees for the most tokens a second, from the steps taken so far."""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafthead.inference.spec_decode.costs import CostModel, Floats, Work
from drafthead.inference.spec_decode.plan import CostEstimates

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_DEPTHS = (1, 2, 3, 4, 6, 8)
# Where steps are graphs, each shape costs a capture, and the largest step sets their memory.
_FEW_TREES = ((4, 3), (8, 0), (8, 4), (32, 6))  # nodes and depth
MOST_CAPTURED_POSITIONS = 512
_MEMORY = 0.99  # of evidence, for each step that brings more
_IDLE_MEMORY = 0.995  # and for each that does not
_MIN_PROBABILITY = 0.03  # of a node that is worth the search's own time
_INERTIA = 1.03  # another shape must be this much faster, since a GPU has to capture it
_INTERVAL = 8  # steps between choices
_LONGEST_ROUTINE = 128  # steps of one size, after which another is timed


def _reach(nodes: int | Floats) -> Floats:
    """Models how τ - 1 grows: the draft of rank i is accepted 1 / i as often as the first."""
    return np.where(nodes > 1, np.log(nodes - 0.5) + 0.5772, 0)


class _Ratio:
    """The ratio of two sums over recent steps.

    Without evidence it drifts back to its prior: what failed is retried.
    """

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
        return (self._numerator + self._prior * self._weight) / (self._denominator + self._weight)


class Choice(NamedTuple):
    nodes: int
    depth: int  # levels of the drafter; with 0 it is paused
    costs: CostEstimates | None = (
        None  # with them, a search may settle the size and the depth itself
    )


class Outcome(NamedTuple):
    """What a step took and gave. The counts are means over its requests."""

    work: Work
    seconds: float
    accepted: (
        float | None
    )  # drafts; None if known text was drafted, which says nothing of other text
    guessed: float  # of those, the ones that lookup alone would have found
    expected: float | None  # accepted drafts, as the search foresaw them


def _shapes(drafts: bool, lookup: bool, max_depth: int | None, few: bool) -> list[tuple[int, int]]:
    """Lists the nodes and depth of each step to choose from, plain decoding first."""
    trees = _FEW_TREES if few else product(SIZES[1:], (0, *_DEPTHS))
    shapes = {(1, 0)}
    for nodes, depth in trees:
        has_source = drafts if depth else lookup
        if has_source and depth < nodes:
            shapes.add((nodes, min(depth, max_depth or depth)))
    return sorted(shapes)


class Tuner:
    """Weighs the tokens that each shape of tree should give against what it should cost."""

    def __init__(
        self,
        costs: CostModel,
        drafts: bool,
        lookup: bool,
        max_depth: int | None = None,
        few_shapes: bool = False,
    ) -> None:
        self._costs = costs
        self._has_lookup = lookup
        self._few_shapes = few_shapes
        shapes = np.array(_shapes(drafts, lookup, max_depth, few_shapes), dtype=float)
        self._nodes = shapes[:, 0]
        self._depths = shapes[:, 1]
        self._chosen = 0  # among those
        self._usual_tokens = 1.0
        # How often the first draft is accepted: what lookup finds, and what the drafter adds.
        self._lookup = _Ratio(0.2 if lookup else 0, 2)
        self._drafter = _Ratio(0.6, 2)
        self._calibration = _Ratio(1, 4)  # accepted drafts for each one that the search expected
        self._choice: Choice | None = None
        self._outcomes: list[Outcome] = []  # since the choice was made
        self._batch = 0
        self._steps_left = 0  # of the choice
        self._steps_drafted = 0  # in a row
        # Steps of one size say nothing of what other sizes cost, so now and then one is a probe.
        self._routine = 0  # steps since the size last changed
        self._last_nodes = 0
        self._num_probes = 0  # since one tree last gave way to another

    def _allowed(self, batch: int) -> NDArray[np.bool_]:
        most_nodes = max(MOST_CAPTURED_POSITIONS // batch, 1) if self._few_shapes else np.inf
        allowed: NDArray[np.bool_] = self._nodes <= most_nodes
        return allowed

    def choices(self, batch: int) -> list[Choice]:
        allowed = self._allowed(batch)
        shapes = zip(self._nodes[allowed], self._depths[allowed], strict=True)
        return [Choice(int(nodes), int(depth)) for nodes, depth in shapes]

    def choose(self, batch: int, context: float) -> Choice:
        if self._choice is None or batch != self._batch or not self._steps_left:
            self._choice = self._reconsider(batch, context)
            self._batch = batch
            on_trial = self._choice.depth and self._steps_drafted < _INTERVAL
            self._steps_left = 1 if on_trial else _INTERVAL
        self._steps_left -= 1
        if self._routine >= min(4 * 2 ** (self._num_probes // 2), _LONGEST_ROUTINE):
            return self._probe(self._choice)
        return self._choice

    def _probe(self, choice: Choice) -> Choice:
        """Tries the next size up or down, in turns.

        A paused drafter stays so if lookup can fill the tree.
        """
        self._num_probes += 1
        if self._few_shapes:  # each in turn
            choices = self.choices(self._batch)
            others = [other for other in choices if other.nodes != choice.nodes] or choices
            return others[self._num_probes % len(others)]
        place = SIZES.index(choice.nodes)
        up = place == 0 or (place + 1 < len(SIZES) and self._num_probes % 2 == 0)
        nodes = SIZES[place + 1 if up else place - 1]
        depth = choice.depth or (0 if self._has_lookup else 1)
        return Choice(nodes, depth)

    def _expected_tokens(self) -> Floats:
        """Returns the tokens that a request can expect from a step of each shape."""
        reach = _reach(self._nodes)
        guessed = np.minimum(self._lookup.value * reach, self._nodes - 1)
        drafted = np.minimum(self._drafter.value * reach, self._nodes - 1)
        # Accepted paths have about geometric lengths, of which a depth cuts off the tail.
        drafted *= 1 - (drafted / (1 + drafted)) ** self._depths
        tokens: Floats = np.minimum(1 + guessed + drafted, self._nodes)
        return tokens

    @property
    def usual(self) -> tuple[int, int, float]:
        """The nodes and depth of the chosen shape, and the tokens that it should give."""
        chosen = self._chosen
        return int(self._nodes[chosen]), int(self._depths[chosen]), self._usual_tokens

    def _reconsider(self, batch: int, context: float) -> Choice:
        # Learned in one go, since each target pass sweeps this code out of the processor's caches.
        for outcome in self._outcomes:
            self._learn(outcome)
        self._outcomes.clear()

        costs = self._costs.cost(Work(batch, context, self._nodes, self._depths))
        tokens = self._expected_tokens()
        speeds = tokens / costs * self._allowed(batch)
        best = int(speeds.argmax())
        pauses_or_resumes = bool(self._depths[best]) != bool(self._depths[self._chosen])
        if pauses_or_resumes or speeds[best] > _INERTIA * speeds[self._chosen]:
            if self._nodes[best] > 1 and self._nodes[self._chosen] > 1:
                self._num_probes = 0
            self._chosen = best
        nodes = int(self._nodes[self._chosen])
        self._usual_tokens = float(tokens[self._chosen])

        # The search prices work in the tokens that it expects, so its own bias is taken out.
        rate = float(speeds[self._chosen]) / max(self._calibration.value, 0.01)
        sizes = np.arange(1.0, min(max(2 * nodes, 8), SIZES[-1]) + 1)
        trees = self._costs.cost(Work(batch, context, sizes, 0))
        one_level, two_levels = self._costs.cost(
            Work(batch, context, np.ones(2), np.array([1.0, 2.0]))
        )
        estimates = CostEstimates(
            level=float(two_levels - one_level) * rate,
            min_probability=_MIN_PROBABILITY,
            trees=(trees * rate).tolist(),
            # A strong drafter is worth more levels.
            gain=min(max(self._drafter.value, CostEstimates.gain), 1),
        )
        return Choice(nodes, int(self._depths[self._chosen]), estimates)

    def record(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self._routine = self._routine + 1 if outcome.work.nodes == self._last_nodes else 0
        self._last_nodes = int(outcome.work.nodes)
        self._steps_drafted = self._steps_drafted + 1 if outcome.work.levels else 0

    def _learn(self, outcome: Outcome) -> None:
        self._costs.record(outcome.work, outcome.seconds)
        if outcome.accepted is None:
            return
        # A search is small where it expects little, so its steps count as being of the chosen size.
        nodes = outcome.work.nodes if outcome.expected is None else self._nodes[self._chosen]
        reach = float(_reach(nodes))
        if outcome.work.levels:
            self._lookup.add(outcome.guessed, reach)
            self._drafter.add(outcome.accepted - outcome.guessed, reach)
        else:
            self._lookup.add(outcome.accepted, reach)
            self._drafter.add(0, 0)
        self._calibration.add(outcome.accepted, outcome.expected or 0)
