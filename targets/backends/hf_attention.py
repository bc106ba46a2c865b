"""The attention function that transformers' layers are given while they verify a tree."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from drafthead.targets.kernels.attention import attend, without_cudnn

FOLDED = "drafthead"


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
    """Names an implementation that takes a 4D mask, and computes what `current` does."""
    if current == "eager":
        return current
    if current == "sdpa":
        return FOLDED if model.is_backend_compatible() else current
    softcapped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return FOLDED if model._supports_sdpa and not softcapped else "eager"


# No mask function goes with it: it is switched on only during our own passes, which bring their
# masks.
AttentionInterface.register(FOLDED, _interface)
