"""Acceptance statistics of a head, from one teacher-forced pass over greedy answers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.evaluation.replay import tau
from drafthead.heads.base import Head
from drafthead.targets.target import Target
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective.unroll import unroll

_LONGEST_CHAIN = 8
_TREE_DEPTH = 3
_RANKS = 10
_FOLLOWED = 2  # a draft goes on while the true token is among this many best


@torch.no_grad()
def true_token_ranks(head: Head, example: Example, target: Target) -> Tensor:
    """Returns the true token's rank [anchors, depth], from 0 for the head's best to `_RANKS`.

    It is -1 past the answer's end, and behind a token that was not followed.
    """
    batch = collate([example], target)
    depth = min(_LONGEST_CHAIN, head.max_depth or _LONGEST_CHAIN)
    ranks = batch.anchors.new_full((len(batch.anchors), depth), -1)
    reached = torch.ones_like(batch.anchors, dtype=torch.bool)
    for level in unroll(head, batch, depth, _FOLLOWED):
        anchors = level.anchors
        ranked = head.vocab[level.logits.topk(min(_RANKS, len(head.vocab))).indices]
        true_tokens = batch.tokens[batch.anchors[anchors] + level.depth + 1]
        found = ranked == true_tokens[:, None]
        rank = torch.where(found.any(-1), found.int().argmax(-1), _RANKS)
        ranks[anchors, level.depth] = torch.where(reached[anchors], rank, -1)
        reached[anchors] &= rank < _FOLLOWED
    return ranks.cpu()


def acceptance_by_rank(answers: Sequence[Tensor]) -> list[list[float]]:
    """Returns how often [depth, rank] the true token has each rank, where a tree reaches it."""
    if not answers:
        return []
    shares = []
    for ranks in torch.cat(list(answers)).T[:_TREE_DEPTH]:
        tried = ranks[ranks >= 0]
        if len(tried):
            counts = tried.bincount(minlength=_RANKS)[:_RANKS].tolist()
            shares.append([round(count / len(tried), 4) for count in counts])
    return shares


def chain_tau(answers: Sequence[Tensor]) -> dict[str, float]:
    """Returns τ of a greedy chain, by the number of tokens that it drafts."""
    if not answers:
        return {}
    # For each anchor, the drafts that are right before the first that is not.
    accepted = [(ranks == 0).cumprod(1).sum(1).tolist() for ranks in answers]
    tokens = sum(map(len, accepted))
    taus = {}
    for length in range(1, answers[0].shape[1] + 1):
        steps = 0
        for counts in accepted:
            position = 0
            while position < len(counts):
                position += min(counts[position], length) + 1
                steps += 1
        taus[str(length)] = round(tau(tokens, steps), 4)
    return taus
