"""What the Triton kernels compute, in torch.

A kernel is checked against these, and gives way to them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.attention import attend
from drafthead.targets.kv_cache.layout import additive, seen_slots
from drafthead.targets.kv_cache.paged import PAGE


class Rope(NamedTuple):
    """RoPE in the half-split layout, after an optional RMS norm of each head."""

    frequencies: Tensor  # float32 [width / 2]
    scale: float = 1  # on cos and sin
    value_heads: int = 0  # the last heads, which are left as they are
    norm_weight: Tensor | None = None  # [other heads, width]
    epsilon: float = 0


class CacheWrite(NamedTuple):
    cache: Tensor  # [heads, the pool's slots, width]; it takes that many of the last heads
    slots: Tensor  # [batch, tokens]


def add_norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The sum, and its RMS norm."""
    total = x if delta is None else x + delta
    normed = nn.functional.rms_norm(total.float(), total.shape[-1:], eps=epsilon)
    return total, normed.to(weight.dtype) * weight


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return nn.functional.silu(gate) * up


def rope(x: Tensor, positions: Tensor, settings: Rope, write: CacheWrite | None = None) -> Tensor:
    """`x` is [batch, tokens, heads, width], and `positions` [batch, tokens]."""
    num_rotated = x.shape[2] - settings.value_heads
    heads = x[:, :, :num_rotated]
    if settings.norm_weight is not None:
        _, heads = add_norm(heads, None, settings.norm_weight, settings.epsilon)
    angles = positions[..., None, None] * settings.frequencies
    cos = angles.cos() * settings.scale
    sin = angles.sin() * settings.scale
    first, second = heads.chunk(2, -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    out = torch.cat([rotated.to(x.dtype), x[:, :, num_rotated:]], 2)
    if write:
        write.cache[:, write.slots] = out[:, :, -len(write.cache) :].permute(2, 0, 1, 3)
    return out


def attend_pages(
    query: Tensor, cache: Tensor, tables: Tensor, starts: Tensor, mask: Tensor, first: Tensor | None
) -> Tensor:
    """[batch, queries, heads, width], in and out. This version copies every page of `tables`.

    `cache` is [key heads and then value heads, the pool's slots, width]. The other arguments are
    those of `seen_slots`.
    """
    slots = (tables[..., None] * PAGE + torch.arange(PAGE, device=tables.device)).flatten(1)
    seen = seen_slots(starts, mask, first, slots.shape[1])
    # Even a masked slot enters the product with the values, and an unused one may hold NaN.
    gathered = cache[:, slots].masked_fill(~seen.any(1)[..., None], 0)
    keys, values = gathered.transpose(0, 1).chunk(2, 1)
    return attend(query.transpose(1, 2), keys, values, additive(seen, query.dtype))
