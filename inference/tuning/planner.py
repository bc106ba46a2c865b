"""Decides what each step drafts, and drafts it where steps run eagerly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.inference import step
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.search import Prices, search_tree
from drafthead.inference.drafting.topk import Shape
from drafthead.inference.graphs import Graphs
from drafthead.inference.rows import Row
from drafthead.inference.sampling.acceptance import Rule, ratio
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.settings import Settings
from drafthead.inference.step import Design
from drafthead.inference.tree import Tree
from drafthead.inference.tuning.costs import CostBook, Costs, measure
from drafthead.inference.tuning.tuner import Tuner
from drafthead.targets.backends.tree import Backend

_PLAIN = Design(Shape.of(1, False), lookup=False, sampled=False)


def _searches(device: torch.device) -> bool:
    return device.type == "cpu"


def fixed_depth(device: torch.device, branching: bool) -> int | None:
    """For a tree of a given size. An accelerator pays for every level, since it cannot stop early."""
    return 6 if branching and not _searches(device) else None


def _guessed(row: Row, drafts: Sequence[int]) -> int:
    """How many of a row's next tokens, from the first, lookup alone would have found."""
    text = row.suffixes()
    guess = text.guess()
    for count, token in enumerate(drafts):
        if not guess or guess.token != token:
            return count
        guess = text.after(guess, token)
    return len(drafts)


class Planner:
    def __init__(
        self,
        backend: Backend,
        drafter: Drafter | None,
        graphs: Graphs | None,
        nodes: int | None,
        rule: Rule,
        rank_scores: Tensor | None,
        lookup: bool,
    ) -> None:
        self.backend, self.drafter, self.graphs, self.device = backend, drafter, graphs, backend.target.device
        self.nodes, self.rule, self.rank_scores, self.lookup = nodes, rule, rank_scores, lookup
        self.tuner = Tuner(drafter is not None, lookup) if nodes is None and (drafter or lookup) else None
        self.books = (
            {captured: CostBook(backend, drafter, captured) for captured in (False, True)} if self.tuner else {}
        )
        self.drafting = True  # whether the drafter took part in the last step
        self._design, self._searched = _PLAIN, False
        self._expected: float | None = None

    @property
    def _captured(self) -> bool:
        return bool(self.graphs and self.graphs.works)

    def measure(self, rows: Sequence[Row]) -> Costs:
        if self.drafter:
            for place, row in enumerate(rows):
                row.catch_up(self.drafter, place)
        captured = self.graphs.costs(rows) if self.graphs and self.graphs.works else None
        return captured or measure(self.backend, self.drafter, len(rows))

    def plan(self, rows: Sequence[Row], settings: Settings) -> Design:
        sampled = self.rule is ratio and settings.temperature > 0
        branching = self.backend.trees and not sampled
        self._searched = _searches(self.device) and not (sampled or self._captured) and self.rank_scores is None
        lookup = self.lookup and (branching or self._searched)
        nodes, depth = self.nodes or 1, fixed_depth(self.device, branching)
        if self.tuner:
            length = max(len(row.tokens) for row in rows)
            costs = self.books[self._captured].get(len(rows), length, lambda: self.measure(rows))
            nodes, depth = self.tuner.choose(costs)
            if self._searched:  # the search sizes each tree itself
                nodes, depth = max(costs.passes), None if depth else 0
        shape = Shape.of(nodes, branching, depth if self.drafter else 0, self.rank_scores)
        self._design = Design(shape, lookup, sampled) if nodes > 1 and (shape.depth or lookup) else _PLAIN
        self.drafting, self._expected = self._design.shape.depth > 0, None
        return self._design

    def draft(self, rows: Sequence[Row], sampler: Sampler) -> Tree:
        design, roots = self._design, [row.tokens[-1] for row in rows]
        texts = [row.suffixes() for row in rows] if design.lookup else []
        if self._searched and design is not _PLAIN:
            prices = self.tuner.prices() if self.tuner else Prices()
            tree, expected = search_tree(self.drafter, roots, texts, design.shape, sampler, prices)
            self._expected = expected / len(rows)
            return tree
        chains = [text.chain(design.lookup_length) for text in texts]
        tokens, scores = (torch.tensor([chain[part] for chain in chains], device=self.device) for part in (0, 1))
        return step.draft(self.drafter, torch.tensor(roots, device=self.device), (tokens, scores), design, sampler)

    def record(self, rows: Sequence[Row], accepted: Sequence[list[int]]) -> None:
        """Takes note of each row's accepted drafts, before the row has them."""
        if self.tuner:
            found = sum(map(_guessed, rows, accepted)) if self._design.lookup else 0
            self.tuner.record(sum(map(len, accepted)) / len(rows), found / len(rows), self._expected)
