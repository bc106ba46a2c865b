"""Computes in torch what the Triton kernels do. A kernel is checked against these, or gives way."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.attention import attend, fold_mask
from drafthead.targets.kv_cache.layout import AttentionLayout, additive

# Takes queries [batch, queries, heads, head_dim], and a buffer of the cache with the key heads and
# then the value heads. The result has the queries' shape.
PagedAttention = Callable[[Tensor, Tensor], Tensor]


class Rope(NamedTuple):
    """Describes RoPE in the half-split layout, after an optional RMS norm of each head."""

    frequencies: Tensor  # float32 [head_dim / 2]
    scale: float = 1  # on cos and sin
    value_heads: int = 0  # the last heads, which are left as they are
    norm_weight: Tensor | None = None  # [other heads, head_dim]
    epsilon: float = 0


class CacheWrite(NamedTuple):
    """Says where `rope` stores keys and values, which are as many last heads as the cache has."""

    cache: Tensor  # [blocks, heads, BLOCK_SIZE, head_dim]
    blocks: Tensor  # [batch, tokens]
    offsets: Tensor


def add_norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns the sum, and its RMS norm."""
    total = x if delta is None else x + delta
    normed = nn.functional.rms_norm(total.float(), total.shape[-1:], eps=epsilon)
    return total, normed.to(weight.dtype) * weight


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return nn.functional.silu(gate) * up


def rope(x: Tensor, positions: Tensor, settings: Rope, write: CacheWrite | None = None) -> Tensor:
    """Rotates x [batch, tokens, heads, head_dim] by its positions [batch, tokens].

    Under M-RoPE those are [batch, tokens, frequencies].
    """
    num_rotated = x.shape[2] - settings.value_heads
    heads = x[:, :, :num_rotated]
    if settings.norm_weight is not None:
        _, heads = add_norm(heads, None, settings.norm_weight, settings.epsilon)
    angles = positions.reshape(*positions.shape[:2], 1, -1) * settings.frequencies
    cos = angles.cos() * settings.scale
    sin = angles.sin() * settings.scale
    first, second = heads.chunk(2, -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    out = torch.cat([rotated.to(x.dtype), x[:, :, num_rotated:]], 2)
    if write:
        write.cache[write.blocks, :, write.offsets] = out[:, :, -write.cache.shape[1] :]
    return out


def paged_attention(layout: AttentionLayout, mask: Tensor, first: Tensor | None) -> PagedAttention:
    """Plans attention for all layers in which a query sees its row of `mask`, from `first` on.

    This version copies the keys and values out of their blocks.
    """
    seen = layout.seen(layout.within(mask, first), first)

    @cache
    def folded_mask(dtype: torch.dtype, groups: int) -> Tensor:
        return fold_mask(additive(seen, dtype), groups)

    def run(query: Tensor, buffer: Tensor) -> Tensor:
        keys, values = layout.gather(buffer).chunk(2, 1)
        mask = folded_mask(query.dtype, query.shape[2] // keys.shape[1])
        return attend(query.transpose(1, 2), keys, values, mask)

    return run
