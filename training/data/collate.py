"""Joins examples into batches, in an order that depends only on the seed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count

import torch
from torch import Tensor

from drafthead.heads.embedding import TokenTables
from drafthead.training.data.store import Example
from drafthead.utils.device import send

_LONGEST_STRETCH = 8192  # positions


def batch_order(anchors: Sequence[int], batch_tokens: int, seed: int) -> Iterator[list[int]]:
    """Yields batches of example indices without end, each with about `batch_tokens` anchors."""
    batch_tokens = min(batch_tokens, sum(anchors))
    batch: list[int] = []
    size = 0
    for epoch in count():
        for index in random.Random(f"{seed} epoch {epoch}").sample(
            range(len(anchors)), len(anchors)
        ):
            batch.append(index)
            size += anchors[index]
            if size >= batch_tokens:
                yield batch
                batch = []
                size = 0


def steps_for(epochs: float, anchors: Sequence[int], batch_tokens: int, seed: int) -> int:
    taken = accumulate(map(len, batch_order(anchors, batch_tokens, seed)))
    return next(step for step, examples in enumerate(taken, 1) if examples >= epochs * len(anchors))


def balance(batch: list[int], anchors: Sequence[int], num_parts: int) -> list[list[int]]:
    """Splits a batch into parts of about equal work, each in the batch's own order.

    Some may be empty.
    """
    parts: list[list[int]] = [[] for _ in range(num_parts)]
    loads = [0] * num_parts
    for place in sorted(range(len(batch)), key=lambda place: -anchors[batch[place]]):
        lightest = loads.index(min(loads))
        parts[lightest].append(place)
        loads[lightest] += anchors[batch[place]]
    return [[batch[place] for place in sorted(part)] for part in parts]


@dataclass(frozen=True)
class Batch:
    """Examples laid end to end. Slot p of an example holds the target's state at p and token p + 1.

    An anchor is a slot from which the engine could draft: its token is the target's own, and
    another follows.
    """

    states: Tensor  # [slots, taps * hidden]
    inputs: Tensor  # the same, with the head's training noise
    embedded: Tensor  # [slots, hidden]
    tokens: Tensor  # [slots]
    positions: Tensor  # [slots] counted from the start of each example
    rope_positions: Tensor  # the same, but where a prompt is stretched
    lengths: list[int]  # slots of each example
    anchors: Tensor  # [anchors] slots, ascending
    chosen: Tensor  # indices of the anchors that are drafted from
    remaining: Tensor  # [anchors] tokens that follow the anchor's own
    # Row a + k is the target's distribution for the token that anchor a drafts at depth k, if k <
    # remaining[a].
    top_ids: Tensor  # [anchors, top]
    top_probs: Tensor


def _rope_positions(
    example: Example, share: float, context: int, generator: torch.Generator
) -> Tensor:
    """Returns the RoPE positions, with the start of the prompt stretched in a `share` of examples.

    The head then meets the distances of a long text at the cost of a short one.
    """
    positions = torch.arange(len(example.tokens) - 1)
    draw, cut_share, gap_share = torch.rand(3, generator=generator).tolist()
    cut = int(cut_share * (example.start - 1))
    if draw >= share or not cut:
        return positions
    gap = int(gap_share * max(min(context, _LONGEST_STRETCH) - len(example.tokens), 0))
    return positions + positions.clamp(max=cut) * gap // cut


def collate(
    examples: Sequence[Example],
    target: TokenTables,
    seeds: Sequence[int] = (),
    anchor_share: float = 1,
    noise: float = 0,
    stretch_share: float = 0,
) -> Batch:
    """Joins examples into a batch on the target's device.

    Each example draws from its own seed, so that it does not matter which process gets it.
    """

    def joined(parts: Sequence[Tensor | None]) -> Tensor:
        return torch.cat([send(part, target.device) for part in parts if part is not None])

    lengths = [len(example.tokens) - 1 for example in examples]
    tokens = joined([example.tokens[1:] for example in examples])
    ends = zip(examples, accumulate(lengths), strict=True)
    states = inputs = joined([example.states for example in examples])
    generators = [torch.Generator().manual_seed(seed) for seed in seeds or range(len(examples))]
    orders = [
        torch.randperm(e.anchors, generator=g) for e, g in zip(examples, generators, strict=True)
    ]
    chosen = torch.cat([order < len(order) * anchor_share for order in orders]).nonzero()[:, 0]
    rope_positions = [
        _rope_positions(example, stretch_share, target.context, generator)
        for example, generator in zip(examples, generators, strict=True)
    ]
    if noise:
        if target.device.type == "cuda":
            generators = [
                torch.Generator(target.device).manual_seed(g.initial_seed()) for g in generators
            ]
        draws = [
            torch.rand(length, states.shape[1], generator=generator, device=generator.device)
            for length, generator in zip(lengths, generators, strict=True)
        ]
        inputs = states + (joined(draws) * 2 - 1) * noise
    return Batch(
        states=states,
        inputs=inputs,
        chosen=send(chosen, target.device),
        embedded=target.embed(tokens),
        tokens=tokens,
        positions=joined([torch.arange(length) for length in lengths]),
        rope_positions=joined(rope_positions),
        lengths=lengths,
        anchors=joined([torch.arange(end - 1 - example.anchors, end - 1) for example, end in ends]),
        remaining=joined([torch.arange(example.anchors, 0, -1) for example in examples]),
        top_ids=joined([example.top_ids[1:] for example in examples]).long(),
        top_probs=joined([example.top_log_probs[1:] for example in examples]).float().exp(),
    )
