"""The tree builder for CPUs, which decides on the host.

Looking at a result costs a CPU nothing. So each level is drafted only if it is likely to pay, and
the tree ends with the last node that is worth its time.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter, DraftLevel
from drafthead.inference.spec_decode.ngram import NO_CHAIN, Continuation, Guess, NgramIndex, sigmoid
from drafthead.inference.spec_decode.plan import DraftPlan
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.kv_cache.batch import KVBatch


class Trust:
    """How far a drafter's probabilities count against lookup's, from 0 to 1.

    It goes by the last few dozen tokens of one request, so that no request's tree depends on
    another.
    """

    _MEMORY = 0.95
    _PRIOR = 2  # hits that are granted in advance
    _SLACK = 1.5  # chance alone makes a sound drafter miss more often than it says, now and then
    _LEAST_CLAIM = 0.25  # a drafter that is rarely right earns no trust by saying so

    def __init__(self) -> None:
        self.value = 1.0
        self._hits = 0.0
        self._claimed = 0.0

    def record(self, probability: float, right: bool) -> None:
        """Notes whether the drafter's likeliest token at one place was right."""
        self._hits = self._hits * self._MEMORY + right
        self._claimed = self._claimed * self._MEMORY + max(probability, self._LEAST_CLAIM)
        self.value = min(
            (self._SLACK * self._hits + self._PRIOR) / (self._claimed + self._PRIOR), 1
        )


class Lookup(NamedTuple):
    """One request's side of prompt lookup."""

    ngrams: NgramIndex
    trust: Trust
    known: Continuation = NO_CHAIN  # what a prediction or an earlier answer says, in this step

    @classmethod
    def empty(cls) -> "Lookup":
        return cls(NgramIndex(), Trust())

    def chain(self, length: int) -> Continuation:
        """Returns the likelier of the known chain and the text's own, padded to `length`."""
        own = self.ngrams.continuation(length)
        if self.known.tokens and length:
            return max(own, self.known.padded(length), key=lambda one: sum(map(math.exp, one[1])))
        return own


@dataclass(slots=True)
class _Node:
    token: int
    probability: float  # that its whole path is accepted
    guess: Guess | None  # lookup's, for its child
    # Among the nodes that the drafter has extended, once it is one of them.
    path: tuple[int, ...] = ()
    favourite: tuple[int, float] | None = None  # the drafter's likeliest child, and its probability
    children: list["_Node"] = field(default_factory=list)


class _Kept(NamedTuple):
    token: int
    parent: int
    probability: float


class _Candidates:
    """The nodes that may get into one request's tree."""

    def __init__(self, root: int, lookup: Lookup | None, plan: DraftPlan) -> None:
        self.plan = plan
        self.lookup = lookup
        self.root = _Node(root, 1, lookup.ngrams.guess() if lookup else None)
        self.level = [self.root]  # the nodes that the drafter extends next
        self._best = [1.0]  # the highest probabilities so far, ascending

    @property
    def _weakest(self) -> float:
        """The probability that a node must reach to get into the tree."""
        return (
            self._best[0] if len(self._best) == self.plan.nodes else self.plan.costs.min_probability
        )

    def _add_child(self, parent: _Node, token: int, probability: float) -> None:
        guess = self.lookup.ngrams.after(parent.guess, token) if self.lookup else None
        parent.children.append(_Node(token, parent.probability * probability, guess))

    def branch(
        self, node: _Node, offered: dict[int, float], head_probability: float | None
    ) -> None:
        """Gives a node the drafter's tokens, and lookup's guess, which has `head_probability`."""
        favourite = next(iter(offered.items()))
        if math.isnan(favourite[1]):
            return
        node.favourite = favourite
        if node.guess and self.lookup:
            trust = self.lookup.trust.value
            guessed = trust * node.guess.probability(head_probability) + (1 - trust) * sigmoid(
                node.guess.odds
            )
            rest = trust * (1 - guessed) / max(1 - (head_probability or 0), 1e-4)
            offered = {token: min(probability * rest, 1) for token, probability in offered.items()}
            offered[node.guess.token] = guessed
        for token in sorted(offered, key=offered.__getitem__, reverse=True)[: self.plan.children]:
            if node.probability * offered[token] < self._weakest:
                break
            self._add_child(node, token, offered[token])
            insort(self._best, node.children[-1].probability)
            del self._best[: -self.plan.nodes]

    def descend(self) -> list[int]:
        """Moves to the children that are worth extending, if any.

        Returns the places of their parents.
        """
        costs = self.plan.costs
        weakest = self._weakest
        options = []
        for place, parent in enumerate(self.level):
            for child in parent.children:
                unguessed = 1 - sigmoid(child.guess.odds) if child.guess else 1
                gain = costs.gain * child.probability * unguessed - weakest
                if gain > 0:
                    options.append((gain, place, child))
        chosen = sorted(options, key=lambda option: -option[0])[: self.plan.width]
        if sum(gain for gain, _, _ in chosen) <= costs.level:
            chosen = []
        for _, place, child in chosen:
            child.path = self.level[place].path
        self.level = [child for _, _, child in chosen]
        return [place for _, place, _ in chosen]

    def _look_up(self, node: _Node) -> None:
        """Lets lookup go on where the drafter ends."""
        if node.guess and not node.children:
            self._add_child(node, node.guess.token, sigmoid(node.guess.odds))

    def _graft(self, chain: Continuation) -> None:
        """Adds a chain below the root. A node that is there already gets the higher probability."""
        node = self.root
        for token, score in islice(zip(*chain, strict=True), self.plan.nodes - 1):
            self._look_up(node)
            if all(child.token != token for child in node.children):
                self._add_child(node, token, 0)
            parent, node = node, next(child for child in node.children if child.token == token)
            node.probability = max(node.probability, math.exp(score))
            if self.plan.children == 1:
                parent.children = [max(parent.children, key=lambda child: child.probability)]

    def likeliest(self) -> Iterator[_Kept]:
        """Yields nodes, likeliest first."""
        if self.lookup and self.lookup.known.tokens:
            self._graft(self.lookup.known)
        order = count(1)
        waiting = [(-1.0, 0, 0, self.root)]
        for index in count():
            if not waiting or -waiting[0][0] < self.plan.costs.min_probability:
                return
            _, _, parent, node = heapq.heappop(waiting)
            yield _Kept(node.token, parent, node.probability)
            self._look_up(node)
            for child in node.children:
                heapq.heappush(waiting, (-child.probability, next(order), index, child))

    def observe(self, emitted: list[int]) -> None:
        node: _Node | None = self.root
        for token in emitted:
            if not (self.lookup and node and node.favourite):
                return
            favourite, probability = node.favourite
            self.lookup.trust.record(probability, favourite == token)
            node = next((child for child in node.children if child.token == token), None)


def _tensor(rows: list[list[int]] | list[list[list[bool]]]) -> Tensor:
    """Makes a tensor of lists, several times as fast as `torch.tensor`."""
    return torch.from_numpy(numpy.array(rows))


def _ancestor_mask(nodes: list[_Kept]) -> list[list[bool]]:
    mask = [[True] + [False] * (len(nodes) - 1)]
    for index in range(1, len(nodes)):
        row = mask[nodes[index].parent].copy()
        row[index] = True
        mask.append(row)
    return mask


class TreeSearch:
    """Searches for one step's trees when it is made. `tree` is the result."""

    def __init__(
        self,
        drafter: Drafter | None,
        batch: KVBatch,
        roots: list[int],
        plan: DraftPlan,
        sampler: Sampler,
        lookups: list[Lookup] | None = None,
    ) -> None:
        self._plan = plan
        self._requests = [
            _Candidates(root, lookups[i] if lookups else None, plan) for i, root in enumerate(roots)
        ]
        self.num_levels = 0  # that the drafter has run
        if drafter and plan.depth:
            self._draft(drafter, drafter.begin(batch, torch.tensor(roots)), sampler)
        rows = self._choose_nodes()
        # Drafts that should be accepted, for each request.
        self.expected = sum(node.probability for row in rows for node in row) / len(rows) - 1
        self.tree = Tree(
            tokens=_tensor([[node.token for node in row] for row in rows]),
            parents=_tensor([[node.parent for node in row] for row in rows]),
            mask=_tensor([_ancestor_mask(row) for row in rows]),
        )

    def observe(self, emitted: list[list[int]]) -> None:
        """Takes note of what the target said, for each request's `Trust`."""
        for request, tokens in zip(self._requests, emitted, strict=True):
            request.observe(tokens)

    def _draft(self, drafter: Drafter, drafted: DraftLevel, sampler: Sampler) -> None:
        max_levels = min(self._plan.depth, drafter.max_depth or self._plan.depth)
        num_extended = 0
        while True:
            self._branch(
                sampler.draft_logits(drafted.logits, drafter.vocab, self.num_levels).softmax(-1),
                drafter.vocab_ids,
            )
            self.num_levels += 1
            if self.num_levels == max_levels:
                return
            parents = [request.descend() for request in self._requests]
            width = max(map(len, parents))
            if not width:
                return
            tokens = []
            masks = []
            for request, places in zip(self._requests, parents, strict=True):
                # Their results are ignored.
                padding = [_Node(0, 0, None) for _ in range(width - len(places))]
                places += [0] * len(padding)
                level = request.level + padding
                for place, node in enumerate(level):
                    node.path += (num_extended + place,)
                tokens.append([node.token for node in level])
                masks.append(
                    [[i in node.path for i in range(num_extended + width)] for node in level]
                )
            num_extended += width
            drafted = drafter.extend(drafted, _tensor(tokens), _tensor(parents), _tensor(masks))

    def _branch(self, probabilities: Tensor, vocab: list[int] | None) -> None:
        """Gives each request's level its children, by probabilities [batch, width, vocabulary]."""
        top = probabilities.topk(min(self._plan.children, probabilities.shape[-1]))
        values = top.values.tolist()
        picks = top.indices.tolist()
        ids = vocab or range(probabilities.shape[-1])
        table = probabilities.numpy()
        for row, request in enumerate(self._requests):
            for place, node in enumerate(request.level):
                head_probability = None
                if node.guess:
                    column = bisect_left(ids, node.guess.token)
                    if column < len(ids) and ids[column] == node.guess.token:
                        head_probability = float(table[row, place, column])
                tokens = [ids[pick] for pick in picks[row][place]]
                request.branch(
                    node, dict(zip(tokens, values[row][place], strict=True)), head_probability
                )

    def _choose_nodes(self) -> list[list[_Kept]]:
        """Cuts all requests' trees to one size: the plan's, or with costs the most profitable."""
        costs = self._plan.costs.trees
        rows = [list(islice(request.likeliest(), self._plan.nodes)) for request in self._requests]
        size = self._plan.nodes if costs is None else max(map(len, rows))
        for row in rows:
            row += [_Kept(0, index - 1, 0) for index in range(len(row), size)]
        if costs is not None:
            by_rank = [
                sum(node.probability for node in nodes) / len(rows)
                for nodes in zip(*rows, strict=True)
            ]
            profits = [
                tokens - price for tokens, price in zip(accumulate(by_rank), costs, strict=False)
            ]
            size = profits.index(max(profits)) + 1
        return [row[:size] for row in rows]
