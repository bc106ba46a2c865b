"""Masked grouped-query attention that does not repeat keys and values."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """Turns off cuDNN's attention, which plans each new shape, and can give NaN gradients."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def fold_mask(mask: Tensor, groups: int) -> Tensor:
    """Repeats [batch, 1, queries, slots] for each head of a group, unless it broadcasts."""
    return mask if groups == 1 or mask.shape[2] == 1 else mask.repeat(1, 1, groups, 1)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None = None
) -> Tensor:
    """Attends with queries [batch, heads, queries, head_dim], giving [batch, queries, heads, ...].

    The heads that share keys are folded into the query axis: masked SDPA would otherwise copy the
    cache for each. The mask may be folded already.
    """
    batch, heads, queries, head_dim = query.shape
    if mask.shape[2] == queries:
        mask = fold_mask(mask, heads // keys.shape[1])
    folded = query.reshape(batch, keys.shape[1], -1, head_dim)
    with without_cudnn(query.device):
        mixed = nn.functional.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return mixed.reshape(batch, heads, queries, -1).transpose(1, 2)
