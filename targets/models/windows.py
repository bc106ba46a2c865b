"""Attention windows that a config sets and the model's own code does not apply as it says."""

import inspect
import sys
import warnings

from torch import nn
from transformers import PreTrainedConfig

from drafthead.utils.errors import DraftheadError

_LEAST_CONTEXT = 256


def usable_context(decoder: nn.Module, config: PreTrainedConfig, context: int, name: str) -> int:
    """transformers cuts its KV cache by the config, but masks by the model's code.

    Where the two disagree, as for a Llama with a leftover `sliding_window`, a token past the window
    depends on whether it was in the prompt. Within the window there is one right result, so the
    context ends there.
    """
    for key, layer_type in (
        ("sliding_window", "sliding_attention"),
        ("attention_chunk_size", "chunked_attention"),
    ):
        window = getattr(config, key, None)
        if (
            not isinstance(window, int)
            or not 0 < window < context
            or _agree(decoder, config, key, layer_type)
        ):
            continue
        cause = (
            f"the config of {name} sets {key}={window}, which a {config.model_type} model does "
            "not apply as the config says, so transformers' own results past it differ with and "
            "without a KV cache"
        )
        remedy = f"Set {key} to null in config.json if the model has no such window."
        if window < _LEAST_CONTEXT:
            raise DraftheadError(f"{cause}. {remedy}")
        warnings.warn(f"{cause}. The context is limited to {window} tokens. {remedy}", stacklevel=1)
        context = window
    return context


def _agree(decoder: nn.Module, config: PreTrainedConfig, key: str, layer_type: str) -> bool:
    """A short probe cannot reach a window, so the model's source is searched for the keys."""
    try:
        source = inspect.getsource(sys.modules[decoder.forward.__module__])
    except (OSError, TypeError, KeyError):
        return True
    layer_types = getattr(config, "layer_types", None) or [layer_type]
    if key not in source and layer_type not in source:
        return layer_type not in layer_types
    return "layer_type" in source or "full_attention" not in layer_types
