"""Finds the tokens that a grammar allows at each node of a draft tree.

The target's logits are masked before any other stage, so a request draws from the same distribution
with drafts as without.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from drafthead.inference.request import SamplingParams
from drafthead.inference.sampling.triggers import Place
from drafthead.inference.spec_decode.tree import Tree
from drafthead.utils.errors import DraftheadError

Mask = NDArray[numpy.bool_]  # [vocabulary], true where a token is allowed


class _Node(NamedTuple):
    token: int
    parent: int
    mask: Mask | None = None  # for the token after it


class GrammarState:
    """Tracks one request's place in its grammar."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        assert params.grammar
        self._grammar = params.grammar
        self._place = params.grammar.start
        self._matcher = params.grammar.matcher.deep_copy()
        self._consumed: list[int] = []  # the held output, and during a walk the path behind it
        self._vocab_size = vocab_size
        self._eos_ids = params.eos_ids
        self._banned = [token for token, bias in params.logit_bias.items() if bias == -math.inf]
        self._unread: list[int] = []
        # Each run of forced tokens on that path, with the position of its first.
        self._runs: list[tuple[int, list[int]]] = []
        self.error: DraftheadError | None = None  # once no token can follow the output

    def extend(self, tokens: list[int]) -> None:
        self._unread += tokens

    def _forced_token(self) -> int | None:
        """Returns the next token if the grammar forces it.

        llguidance would work through the rest of a run for each mask, so it is asked once a run.
        """
        position = len(self._consumed)
        start, run = self._runs[-1] if self._runs else (0, [])
        if position >= start + len(run):
            start, run = position, self._matcher.compute_ff_tokens()
            if not run:
                return None
            self._runs.append((start, run))
        return run[position - start]

    def _mask(self) -> Mask | None:
        """Returns the allowed tokens, or None if there are none or llguidance has met a limit."""
        if (token := self._forced_token()) is not None:
            mask = numpy.zeros(self._vocab_size, numpy.bool_)
            mask[token : token + 1] = True  # the model may have no row for it
        else:
            bits = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
            mask = numpy.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        mask[self._banned] = False
        return mask if mask.any() and not self._matcher.is_error() else None

    def _read(self) -> None:
        for token in self._unread:
            before, self._place = self._place, self._grammar.after(self._place, token)
            if before.is_held:
                self._forced_token()  # so that a run begins at the same token with drafts as without
                self._consume(token)
            elif self._place.is_held:
                self._consumed = list(self._place.entry)
                self._runs = []
                self._restart()
        self._unread = []

    def next_mask(self) -> Mask | None:
        """Returns the mask for the token after the output, or None, and then `error` says why."""
        self._read()
        if not self._place.is_held:
            return numpy.ones(self._vocab_size, numpy.bool_)
        mask = self._mask()
        if mask is None:
            cause = (
                self._matcher.get_error().partition("\n")[0][:200]
                or "no token that it allows is left"
            )
            self.error = DraftheadError(
                f"the schema cannot be followed after {len(self._consumed)} tokens: {cause}"
            )
        return mask

    def _consume(self, token: int) -> None:
        self._consumed.append(token)
        self._matcher.consume_token(token)

    def _roll_back(self) -> None:
        self._consumed.pop()
        if self._runs and self._runs[-1][0] > len(self._consumed):
            self._runs.pop()
        if not self._matcher.rollback(1):  # a matcher never leaves its error state
            self._restart()

    def _restart(self) -> None:
        self._matcher = self._grammar.matcher.deep_copy()
        self._matcher.consume_tokens(self._consumed)

    def _walk_free_text(self, tokens: list[int], parents: list[int]) -> list[_Node]:
        nodes = [_Node(tokens[0], 0)]
        kept = {0: (0, self._place)}  # for each node of the draft: its new index, and its place
        for index in range(1, len(tokens)):
            if parents[index] in kept:
                parent, before = kept[parents[index]]
                place = self._grammar.after(before, tokens[index])
                if not place.is_held:
                    kept[index] = len(nodes), place
                    nodes.append(_Node(tokens[index], parent))
        return nodes

    def walk(self, tokens: list[int], parents: list[int], max_forced: int) -> list[_Node]:
        """Returns the drafted nodes that the grammar allows, and up to `max_forced` that it forces.

        A token that begins or ends free text gets no node. Its parent draws it, and the step ends.
        """
        self._read()
        if not self._place.is_held:
            return self._walk_free_text(tokens, parents)
        children = defaultdict(list)
        for index in range(1, len(tokens)):
            children[parents[index]].append(index)
        nodes = [_Node(tokens[0], 0, self.next_mask())]

        def descend(parent: int, mask: Mask, drafts: list[int], before: Place) -> None:
            nonlocal max_forced
            options = {
                tokens[draft]: children[draft] for draft in reversed(drafts) if mask[tokens[draft]]
            }
            if not options and max_forced and numpy.count_nonzero(mask) == 1:
                options = {int(mask.argmax()): []}
                max_forced -= 1
            for token in reversed(options):
                place = self._grammar.after(before, token)
                if token in self._eos_ids or not place.is_held:
                    continue
                self._consume(token)
                child_mask = self._mask()
                if child_mask is not None:
                    nodes.append(_Node(token, parent, child_mask))
                    descend(len(nodes) - 1, child_mask, options[token], place)
                self._roll_back()

        if nodes[0].mask is not None:
            descend(0, nodes[0].mask, children[0], self._place)
        return nodes


class GuidedTree(NamedTuple):
    tree: Tree
    forbidden: Tensor | None  # [batch, nodes, vocabulary]; None while all the text is free
    # For each request, how many of its first nodes may emit a token. The others have no mask, since
    # an empty one would give NaN.
    num_valid: list[int]


def guide_tree(
    tree: Tree, guides: list[GrammarState | None], vocab_size: int, max_forced: int
) -> GuidedTree:
    """Drops the drafts that a request's grammar forbids, and adds the tokens that it forces.

    A sampled chain stays as it is, since the ratio rule is exact only on the drafter's own draws.
    """
    sampled = tree.proposal is not None
    rows = []
    for guide, tokens, parents in zip(
        guides, tree.tokens.tolist(), tree.parents.tolist(), strict=True
    ):
        if guide:
            rows.append(guide.walk(tokens, parents, 0 if sampled else max_forced))
        else:
            rows.append(
                [_Node(token, parent) for token, parent in zip(tokens, parents, strict=True)]
            )
    num_valid = [len(row) for row in rows]
    is_free = all(row[0].mask is None for row in rows)
    if is_free and min(num_valid) == tree.tokens.shape[1]:
        return GuidedTree(tree, None, num_valid)
    size = tree.tokens.shape[1] if sampled else max(num_valid)

    forbidden = numpy.zeros((len(rows), size, vocab_size), numpy.bool_)
    for index, row in enumerate(rows):
        for place, node in enumerate(row):
            if node.mask is not None:
                forbidden[index, place] = ~node.mask
        row += [_Node(0, place - 1) for place in range(len(row), size)]  # a chain stays a chain

    device = tree.tokens.device
    if not sampled:
        tree = Tree(
            tokens=torch.tensor([[node.token for node in row] for row in rows], device=device),
            parents=torch.tensor([[node.parent for node in row] for row in rows], device=device),
        )
    return GuidedTree(tree, torch.from_numpy(forbidden).to(device), num_valid)
