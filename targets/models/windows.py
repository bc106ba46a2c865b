"""Reads the attention windows of a config, and checks that the model's code applies them."""

import inspect
import sys
import warnings
from typing import Any

from torch import nn

from drafthead.utils.errors import DraftheadError

_LEAST_CONTEXT = 256


def layer_types(config: Any) -> list[str]:
    """Returns the type of each layer, in transformers' words."""
    uniform = "full_attention"
    if getattr(config, "sliding_window", None):
        uniform = "sliding_attention"
    elif getattr(config, "attention_chunk_size", None):
        uniform = "chunked_attention"
    return list(getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers)


def layer_windows(config: Any) -> list[int | None]:
    """Returns each layer's sliding window, if it has one."""
    return [
        config.sliding_window if kind == "sliding_attention" else None
        for kind in layer_types(config)
    ]


def usable_context(decoder: nn.Module, config: Any, context: int, name: str) -> int:
    """Returns the context, cut to any window on which the config and the model's code disagree.

    transformers cuts its KV cache by the config, but masks by the model's code. So for a Llama with
    a leftover `sliding_window`, a token past the window depends on whether it was in the prompt.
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


def _agree(decoder: nn.Module, config: Any, key: str, layer_type: str) -> bool:
    """Searches the model's source for the keys, since a short probe cannot reach a window."""
    try:
        source = inspect.getsource(sys.modules[decoder.forward.__module__])
    except (OSError, TypeError, KeyError):
        return True
    kinds = getattr(config, "layer_types", None) or [layer_type]
    if key not in source and layer_type not in source:
        return layer_type not in kinds
    return "layer_type" in source or "full_attention" not in kinds
