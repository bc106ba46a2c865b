"""Masked grouped-query attention that does not repeat keys and values."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

FOLDED = "drafthead"


def without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN's attention builds a plan for each new shape, and its masked backward can
    return NaN.
    """
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def fold_mask(mask: Tensor, groups: int) -> Tensor:
    """[batch, 1, queries, slots] -> [batch, 1, groups * queries, slots], or one row that
    broadcasts.
    """
    return mask if groups == 1 or mask.shape[2] == 1 else mask.repeat(1, 1, groups, 1)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None = None
) -> Tensor:
    """[batch, heads, queries, width] -> [batch, queries, heads, width].

    The mask may be folded already.

    The heads that share keys are folded into the query axis: masked SDPA would otherwise copy the
    cache for each.
    """
    batch, heads, queries, width = query.shape
    if mask.shape[2] == queries:
        mask = fold_mask(mask, heads // keys.shape[1])
    folded = query.reshape(batch, keys.shape[1], -1, width)
    with without_cudnn(query.device):
        mixed = nn.functional.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return mixed.reshape(batch, heads, queries, -1).transpose(1, 2)


def _interface(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    **options: Any,
) -> Any:
    special = any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias"))
    if special or attention_mask.shape[1] != 1:
        with without_cudnn(query.device):
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return attend(query, key, value, attention_mask, options.get("scaling")).contiguous(), None


def tree_attention(model: Any, current: str) -> str:
    """The implementation to score trees with: it takes a 4D mask and computes what
    `current` does.
    """
    if current == "eager":
        return current
    if current == "sdpa":
        return FOLDED if model.is_backend_compatible() else current
    softcapped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return FOLDED if model._supports_sdpa and not softcapped else "eager"


# No mask function goes with it: it is switched on only during our own passes, which bring their
# masks.
AttentionInterface.register(FOLDED, _interface)
