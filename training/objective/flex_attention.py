"""`DraftAttention` for a GPU: one `flex_attention` call for all examples, with static shapes.

A query sees one run of slots, which is all that the block mask has to say. The few keys that its
own draft has added are scored apart, and the two softmaxes are joined by their log-sum-exps. So the
compiled kernel has the same shapes at every depth.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._functorch import config as autograd_config
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from drafthead.training.objective.attention import DraftAttention, query_offsets, steps_seen
from drafthead.utils.errors import first_line

BLOCK = 128
_SHORTEST = 4 * BLOCK
_MOST_SHAPES = 64  # pairs of buckets; Dynamo's own limit is 8
_UNCOMPILED: set[tuple[int, int]] = set()  # the buckets of queries and of slots that have failed


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _bucket(length: int) -> int:
    """Rounds a length up to one of a few sizes, since each costs a compile."""
    return max(1 << (length - 1).bit_length(), _SHORTEST)


def _padded(x: Tensor) -> Tensor:
    """Pads [1, heads, tokens, head_dim] to a bucket of tokens."""
    return nn.functional.pad(x, (0, 0, 0, _bucket(x.shape[2]) - x.shape[2])).contiguous()


def _block_mask(first: Tensor, last: Tensor, num_slots: int) -> BlockMask:
    """Returns a mask in which query i sees slots `first[i]` to `last[i]`, and padding none."""
    padding = (0, _bucket(len(first)) - len(first))
    first = nn.functional.pad(first, padding, value=num_slots).int()
    last = nn.functional.pad(last, padding, value=-1).int()

    def sees(batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        return (first[query] <= slot) & (slot <= last[query])

    num_blocks = num_slots // BLOCK
    first_blocks = first.view(-1, BLOCK).amin(1) // BLOCK
    last_blocks = last.view(-1, BLOCK).amax(1) // BLOCK
    counts = (last_blocks - first_blocks + 1).clamp(min=0)
    blocks = (first_blocks[:, None] + torch.arange(num_blocks, device=first.device)) % num_blocks
    return BlockMask.from_kv_blocks(
        counts[None, None], blocks.int()[None, None], BLOCK_SIZE=BLOCK, mask_mod=sees
    )


def _attend_runs(
    query: Tensor, keys: Tensor, values: Tensor, first: Tensor, last: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the output [heads, queries, head_dim], and the log-sum-exp of the scores."""
    # An empty run, which a window can leave, is computed as one slot and then given no weight.
    mask = _block_mask(torch.minimum(first, last), last, keys.shape[2])
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES, optimize_ddp=False),
        # The backward compiles now too, while a failure can still be made up for.
        autograd_config.patch(force_non_lazy_backward_lowering=True),
    ):
        attn_output, aux = _compiled()(
            _padded(query),
            keys,
            values,
            block_mask=mask,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
    num_queries = query.shape[2]
    return attn_output[0, :, :num_queries], aux.lse[0, :, :num_queries].masked_fill(
        first > last, -torch.inf
    )


def _join_steps(
    attn_output: Tensor, log_sum: Tensor, query: Tensor, own: list[Tensor], seen: Tensor
) -> Tensor:
    """Adds a draft's own keys and values, of which a query sees `seen`, to `_attend_runs`' result.

    The axes are key heads (h), the query heads of each (g), an anchor's queries (q), anchors (a),
    steps (s) and width (w).
    """
    keys = own[0][0]
    values = own[1][0]
    shape = (len(keys), -1, len(seen), keys.shape[2])
    width = query.shape[-1]
    scores = torch.einsum("hgqaw,hsaw->hgqas", query.float().reshape(*shape, width), keys.float())
    scores = (scores * width**-0.5).masked_fill(~seen[:, None], -torch.inf)
    weights = torch.cat([log_sum.reshape(*shape, 1), scores], -1).softmax(-1).to(values.dtype)
    from_context = weights[..., :1] * attn_output.reshape(*shape, attn_output.shape[-1])
    from_steps = torch.einsum("hgqas,hsaw->hgqaw", weights[..., 1:], values)
    return (from_context + from_steps).reshape(attn_output.shape)


class FlexDraftAttention(DraftAttention):
    static_shapes = True

    def _pieces(self, context: Tensor) -> tuple[Tensor, ...]:
        return (_padded(context),)

    def _attend(self, layer: int, slots: Tensor, query: Tensor, own: list[Tensor]) -> Tensor:
        keys, values = (pieces[-1] for pieces in self._context[layer])
        num_steps = own[0].shape[2]
        num_queries = query.shape[2] // len(slots)  # for each anchor
        window = self.head.layer_window(layer)
        causal = self.head.layer_is_causal(layer)

        last = slots.expand(num_queries, -1)
        first = last - self.batch.positions[slots]
        if window:
            offsets = query_offsets(num_steps, num_queries, slots.device)
            first = torch.maximum(first, last + offsets[:, None] - window + 1)
        # Under autocast, norms and RoPE may have left these in float32.
        query = query.to(values.dtype)
        keys = keys.to(values.dtype)
        with torch.autocast(query.device.type, enabled=False):
            attn_output, log_sum = _attend_runs(
                query, keys, values, first.flatten(), last.flatten()
            )
            if num_steps:
                seen = steps_seen(num_steps, num_queries, window, causal, slots.device)
                attn_output = _join_steps(attn_output, log_sum, query, own, seen)
        return attn_output.transpose(0, 1)[None]


class FlexAttentionWithFallback(FlexDraftAttention):
    """Uses the reference attention for any pair of buckets that fails to compile."""

    def _pieces(self, context: Tensor) -> tuple[Tensor, ...]:
        return *DraftAttention._pieces(self, context), _padded(context)

    def _attend(self, layer: int, slots: Tensor, query: Tensor, own: list[Tensor]) -> Tensor:
        buckets = (_bucket(query.shape[2]), _bucket(len(self.batch.positions)))
        if buckets not in _UNCOMPILED:
            try:
                return super()._attend(layer, slots, query, own)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                _UNCOMPILED.add(buckets)
                logging.getLogger("drafthead").warning(
                    "batches of up to %d queries and %d tokens train without flex_attention, "
                    "and so slower (%s)",
                    *buckets,
                    first_line(getattr(error, "inner_exception", error)),
                )
        return DraftAttention._attend(self, layer, slots, query, own)
