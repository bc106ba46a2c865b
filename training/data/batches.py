"""Examples into batches, in an order that depends only on the seed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count

import torch
from torch import Tensor

from drafthead.targets.target import Target
from drafthead.training.data.store import Example


def batch_order(anchors: Sequence[int], batch_tokens: int, seed: int) -> Iterator[list[int]]:
    """Endless lists of examples, each with about `batch_tokens` anchors, or with all there are."""
    batch_tokens = min(batch_tokens, sum(anchors))
    batch: list[int] = []
    size = 0
    for epoch in count():
        for index in random.Random(f"{seed} epoch {epoch}").sample(range(len(anchors)), len(anchors)):
            batch.append(index)
            size += anchors[index]
            if size >= batch_tokens:
                yield batch
                batch, size = [], 0


@dataclass(frozen=True)
class Batch:
    """Examples laid end to end. Slot p of an example holds the target's state at p and token p + 1.

    An anchor is a slot from which the engine could draft: its token is the target's own, and another follows.
    """

    states: Tensor  # [slots, taps * hidden]
    embedded: Tensor  # [slots, hidden]
    tokens: Tensor  # [slots]
    positions: Tensor  # [slots]
    lengths: list[int]  # slots of each example
    anchors: Tensor  # [anchors] slots, ascending
    remaining: Tensor  # [anchors] tokens that follow the anchor's own
    # Row a + k is the target's distribution for the token that anchor a drafts at depth k, if k < remaining[a].
    top_ids: Tensor  # [anchors, top]
    top_probs: Tensor


def collate(examples: Sequence[Example], target: Target) -> Batch:
    def joined(parts: Sequence[Tensor | None]) -> Tensor:
        return torch.cat([part for part in parts if part is not None]).to(target.device)

    lengths = [len(example.tokens) - 1 for example in examples]
    tokens = joined([example.tokens[1:] for example in examples])
    ends = zip(examples, accumulate(lengths), strict=True)
    return Batch(
        states=joined([example.states for example in examples]),
        embedded=target.embed(tokens),
        tokens=tokens,
        positions=joined([torch.arange(length) for length in lengths]),
        lengths=lengths,
        anchors=joined([torch.arange(end - 1 - example.anchors, end - 1) for example, end in ends]),
        remaining=joined([torch.arange(example.anchors, 0, -1) for example in examples]),
        top_ids=joined([example.top_ids[1:] for example in examples]).long(),
        top_probs=joined([example.top_log_probs[1:] for example in examples]).float().exp(),
    )
