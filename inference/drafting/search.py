"""From a drafter's logits and text lookup to a tree, decided on the host: the way of CPUs.

Looking at a result costs a CPU nothing, so each level is drafted only if it is likely to pay, and the tree ends
with the last node that is worth its time.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice

import torch
from torch import Tensor

from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.ngram import Guess, NgramIndex, sigmoid
from drafthead.inference.drafting.topk import Shape
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.tree import Tree


@dataclass(frozen=True)
class Prices:
    """What work costs, in tokens that a row could have had in that time."""

    level: float = 0.02
    node: float = 0  # no less likely one is looked at
    trees: Sequence[float] | None = None  # entry n - 1 for n nodes; None takes all the nodes that the shape allows
    gain: float = 0.45  # about the chance that the best child which a level adds to a node is right


@dataclass(slots=True)
class _Node:
    token: int
    chance: float  # that its whole path is accepted
    guess: Guess | None  # for its child
    path: tuple[int, ...] = ()  # among the nodes that the drafter has extended, once it is one of them
    children: list["_Node"] = field(default_factory=list)


class _Search:
    """One row's candidates."""

    def __init__(self, root: int, text: NgramIndex | None, floor: float) -> None:
        self.floor = floor
        self.text, self.root = text, _Node(root, 1, text.guess() if text else None)
        self.level = [self.root]  # the nodes that the drafter extends next
        self._chances = [1.0]

    def _child(self, parent: _Node, token: int, chance: float) -> _Node:
        return _Node(token, parent.chance * chance, self.text.after(parent.guess, token) if self.text else None)

    def branch(self, node: _Node, offered: dict[int, float], head_chance: float | None, shape: Shape) -> None:
        """Gives a node the drafter's likeliest tokens and lookup's guess, to which the drafter gave `head_chance`."""
        if node.guess and not math.isnan(head_chance or 0):
            chance = node.guess.chance(head_chance)
            rest = (1 - chance) / max(1 - (head_chance or 0), 1e-4)
            offered = {token: min(other * rest, 1) for token, other in offered.items()} | {node.guess.token: chance}
        for token in sorted(offered, key=offered.__getitem__, reverse=True)[: shape.children]:
            if not node.chance * offered[token] >= self._weakest(shape):  # NaN too
                break
            node.children.append(self._child(node, token, offered[token]))
            self._chances = sorted([*self._chances, node.children[-1].chance], reverse=True)[: shape.nodes]

    def _weakest(self, shape: Shape) -> float:
        """The chance that a node must beat to get into the tree."""
        return self._chances[-1] if len(self._chances) == shape.nodes else self.floor

    def descend(self, shape: Shape, prices: Prices) -> list[int]:
        """Moves to the children that are worth extending, if any. Returns the places of their parents."""
        weakest = self._weakest(shape)

        def gain(node: _Node) -> float:
            return prices.gain * node.chance * (1 - sigmoid(node.guess.odds) if node.guess else 1) - weakest

        children = [(child, place) for place, node in enumerate(self.level) for child in node.children]
        best = [pair for pair in sorted(children, key=lambda pair: -gain(pair[0]))[: shape.width] if gain(pair[0]) > 0]
        best = best if sum(gain(child) for child, _ in best) > prices.level else []
        for child, place in best:
            child.path = self.level[place].path
        self.level = [child for child, _ in best]
        return [place for _, place in best]

    def likeliest(self) -> Iterator[tuple[int, int, float]]:
        """Nodes, likeliest first, as (token, parent's index, chance). Lookup goes on where the drafter ends."""
        order = count(1)
        waiting = [(-1.0, 0, 0, self.root)]
        for index in count():
            if not waiting or -waiting[0][0] < self.floor:
                return
            _, _, parent, node = heapq.heappop(waiting)
            yield node.token, parent, node.chance
            if node.guess and not node.children:
                node.children.append(self._child(node, node.guess.token, sigmoid(node.guess.odds)))
            for child in node.children:
                heapq.heappush(waiting, (-child.chance, next(order), index, child))


def _branch(searches: Sequence[_Search], chances: Tensor, vocab: list[int] | None, shape: Shape) -> None:
    """`chances` are [batch, width, draft vocabulary], for the nodes of each search's level."""
    best, picks = (x.tolist() for x in chances.topk(min(shape.children, chances.shape[-1])))
    ids, table = vocab or range(chances.shape[-1]), chances.numpy()
    for row, search in enumerate(searches):
        for place, node in enumerate(search.level):
            head_chance = None
            if node.guess and (at := bisect_left(ids, node.guess.token)) < len(ids) and ids[at] == node.guess.token:
                head_chance = float(table[row, place, at])
            offered = {ids[pick]: chance for pick, chance in zip(picks[row][place], best[row][place], strict=True)}
            search.branch(node, offered, head_chance, shape)


def _draft(drafter: Drafter, searches: Sequence[_Search], shape: Shape, sampler: Sampler, prices: Prices) -> None:
    logits, extended = drafter.begin(torch.tensor([search.root.token for search in searches])), 0
    levels = min(shape.depth, drafter.max_depth or shape.depth)
    for depth in range(levels):
        _branch(searches, sampler.forecast(logits, drafter.vocab, depth).softmax(-1), drafter.vocab_ids, shape)
        parents = [search.descend(shape, prices) for search in searches] if depth + 1 < levels else []
        if not (width := max(map(len, parents), default=0)):
            return
        tokens, visible = [], []
        for search, places in zip(searches, parents, strict=True):
            spare = [_Node(0, 0, None) for _ in range(width - len(places))]  # their results are ignored
            places += [0] * len(spare)
            for place, node in enumerate(search.level + spare):
                node.path += (extended + place,)
            tokens.append([node.token for node in search.level + spare])
            visible.append([[i in node.path for i in range(extended + width)] for node in search.level + spare])
        extended += width
        logits = drafter.extend(torch.tensor(tokens), torch.tensor(parents), torch.tensor(visible))


def search_tree(
    drafter: Drafter | None,
    roots: Sequence[int],
    texts: Sequence[NgramIndex] | None,
    shape: Shape,
    sampler: Sampler,
    prices: Prices = Prices(),
) -> tuple[Tree, float]:
    """The tree, and the number of its drafts that are expected to be accepted, over all rows."""
    searches = [_Search(root, texts[row] if texts else None, prices.node) for row, root in enumerate(roots)]
    if drafter and shape.depth:
        _draft(drafter, searches, shape, sampler, prices)
    rows = [list(islice(search.likeliest(), shape.nodes)) for search in searches]
    size = shape.nodes if prices.trees is None else max(map(len, rows))
    rows = [row + [(0, index - 1, 0) for index in range(len(row), size)] for row in rows]  # they share one size
    expected = list(accumulate(sum(node[2] for node in same_rank) for same_rank in zip(*rows, strict=True)))
    if prices.trees is not None:
        profits = [tokens / len(rows) - price for tokens, price in zip(expected, prices.trees, strict=False)]
        size = profits.index(max(profits)) + 1
    tokens, parents = torch.tensor([[node[:2] for node in row[:size]] for row in rows]).unbind(2)
    masks = []
    for row in rows:
        masks.append([[False] * size])
        for index, (_, parent, _) in enumerate(row[:size]):
            masks[-1][index:] = [[seen or i == index for i, seen in enumerate(masks[-1][parent])]]
    return Tree(tokens, parents, mask=torch.tensor(masks)), expected[size - 1] - len(rows)
