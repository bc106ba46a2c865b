"""Attention for an unrolled head, in memory that is linear in the tokens of a batch."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.heads.base import Head
from drafthead.targets.kernels.attention import attend
from drafthead.training.data.collate import Batch

QUERY_CHUNK = 256
# Masks and joined keys grow with the square of an example's length, so past this they are made
# again for the backward.
KEPT_SLOTS = 1024


def query_offsets(num_steps: int, num_queries: int, device: torch.device) -> Tensor:
    """Returns how many positions each query lies after its anchor.

    Step s of a draft lies s + 1 positions after its anchor, and the queries are the newest steps.
    Before the first step, the one query is the anchor itself.
    """
    return torch.arange(num_steps - num_queries, num_steps, device=device) + 1


def steps_seen(
    num_steps: int, num_queries: int, window: int | None, causal: bool, device: torch.device
) -> Tensor:
    """Returns a mask [queries, steps] of the steps of its own draft that a query sees."""
    step_offsets = torch.arange(num_steps, device=device) + 1
    behind_query = query_offsets(num_steps, num_queries, device)[:, None] - step_offsets
    seen = behind_query >= 0 if causal else torch.ones_like(behind_query, dtype=torch.bool)
    return seen & (behind_query < window) if window else seen


def _mask(
    positions: Tensor,
    num_slots: int,
    num_steps: int,
    num_queries: int,
    window: int | None,
    causal: bool,
) -> Tensor:
    """Returns the mask [queries * anchors, slots + steps * anchors] for anchors at `positions`."""
    device = positions.device
    behind_anchor = positions[:, None] - torch.arange(num_slots, device=device)
    context = (behind_anchor >= 0).expand(num_queries, -1, -1)
    if window:
        offsets = query_offsets(num_steps, num_queries, device)
        context = context & (behind_anchor < window - offsets[:, None, None])
    steps = steps_seen(num_steps, num_queries, window, causal, device)
    same_anchor = torch.eye(len(positions), dtype=torch.bool, device=device)
    own = steps[:, None, :, None] & same_anchor[None, :, None, :]
    return torch.cat([context, own.flatten(2)], 2).flatten(0, 1)


def _attend_chunk(
    window: int | None, causal: bool, positions: Tensor, queries: Tensor, *seen: Tensor
) -> Tensor:
    """Attends for a chunk of one example's anchors.

    `seen` is the example's keys and values, and then those that these anchors' drafts have added.
    """
    context = seen[:2]
    own = seen[2:]
    mask = _mask(positions, context[0].shape[2], own[0].shape[2], queries.shape[2], window, causal)
    keys, values = (torch.cat([c, x.flatten(2, 3)], 2) for c, x in zip(context, own, strict=True))
    dtype = values.dtype
    if values.is_cpu and dtype == torch.bfloat16:
        # It would compile a kernel for each new shape, and take three times as long.
        queries, keys, values = queries.float(), keys.float(), values.float()
    with torch.autocast("cpu", enabled=False):
        attn_output = attend(queries.flatten(2, 3), keys, values, mask[None, None]).to(dtype)
    by_step: Tensor = attn_output.unflatten(1, (-1, len(positions)))
    return by_step


class DraftAttention:
    """Lets each draft see its example up to its anchor, and what it has itself added so far."""

    # Whether no shape may depend on a value. An ended draft is then masked, and not dropped.
    static_shapes = False

    def __init__(self, head: Head, batch: Batch, recompute: bool = False) -> None:
        self.head = head
        self.batch = batch
        self.live = batch.chosen
        self.recompute = recompute
        # By layer, the keys and the values: of the context in pieces [1, heads, slots, head_dim],
        # and of the drafts as [1, heads, steps, live anchors, head_dim].
        self._context: dict[int, list[tuple[Tensor, ...]]] = {}
        self._own: dict[int, list[Tensor]] = {}

    @property
    def slots(self) -> Tensor:
        return self.batch.anchors[self.live]

    def _pieces(self, context: Tensor) -> tuple[Tensor, ...]:
        return context.split_with_sizes(self.batch.lengths, 2)

    def set_context(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._context[layer] = [self._pieces(keys), self._pieces(values)]
        self._own[layer] = [
            x.new_zeros(*x.shape[:2], 0, len(self.live), x.shape[-1]) for x in (keys, values)
        ]

    def narrow(self, kept: Tensor) -> None:
        self.live = self.live[kept]
        self._own = {layer: [x[:, :, :, kept] for x in own] for layer, own in self._own.items()}

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._context = dict(self._context)
        other._own = dict(self._own)
        return other

    def step(
        self, forward: Callable[..., Tensor], inputs: tuple[Tensor, Tensor, Tensor], *more: object
    ) -> Tensor:
        """Calls a head's `forward` with this attention.

        With `recompute`, it keeps only the inputs for the backward.
        """
        if not self.recompute:
            return forward(*inputs, self, *more)
        before = self._copy()
        first = [self]

        def run(*inputs: Tensor) -> Tensor:
            # A step adds to the attention, so a repeat needs it as it was.
            return forward(*inputs, first.pop() if first else before._copy(), *more)

        state: Tensor = checkpoint(run, *inputs, use_reentrant=False)
        return state

    def __call__(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        slots = self.slots
        if layer in self._context:
            new = [x.unflatten(2, (-1, len(slots))) for x in (keys, values)]
            own = self._own[layer] = [
                torch.cat(pair, 2) for pair in zip(self._own[layer], new, strict=True)
            ]
        else:
            # A layer's first call brings all slots' keys, and queries for all or just the anchors.
            self.set_context(layer, keys, values)
            slots = (
                slots
                if query.shape[2] == len(slots)
                else torch.arange(keys.shape[2], device=slots.device)
            )
            own = [x.new_zeros(*x.shape[:2], 0, len(slots), x.shape[-1]) for x in (keys, values)]
        return self._attend(layer, slots, query, own)

    def _attend(self, layer: int, slots: Tensor, query: Tensor, own: list[Tensor]) -> Tensor:
        """Attends for the drafts from `slots`, with the query laid out as [step, anchor]."""
        ends = torch.tensor(list(accumulate(self.batch.lengths)), device=slots.device)
        counts = torch.bincount(
            torch.bucketize(slots, ends, right=True), minlength=len(ends)
        ).tolist()
        # Example by example and in chunks, so that no score is computed between strangers.
        pieces = [
            (e, min(QUERY_CHUNK, n - i))
            for e, n in enumerate(counts)
            for i in range(0, n, QUERY_CHUNK)
        ]
        sizes = [size for _, size in pieces]
        parts = (x.split(sizes, 3) for x in (query.unflatten(2, (-1, len(slots))), *own))
        attend_chunk = partial(
            _attend_chunk, self.head.layer_window(layer), self.head.layer_is_causal(layer)
        )
        attn_output = []
        for (example, _), positions, queries, *mine in zip(
            pieces, self.batch.positions[slots].split(sizes), *parts, strict=True
        ):
            inputs = (
                positions,
                queries,
                *(context[example] for context in self._context[layer]),
                *mine,
            )
            long = self.batch.lengths[example] > KEPT_SLOTS
            attn_output.append(
                checkpoint(attend_chunk, *inputs, use_reentrant=False)
                if long
                else attend_chunk(*inputs)
            )
        return torch.cat(attn_output, 2).flatten(1, 2)
