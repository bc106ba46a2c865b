"""Rotary position embeddings: their frequencies, also where those depend on a text's length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def frequencies(head_dim: int, context: int, parameters: dict[str, Any]) -> tuple[Tensor, float]:
    """Returns the inverse frequencies [head_dim / 2], and the factor on cosines and sines."""
    if parameters.keys() == {"rope_type", "rope_theta"} and parameters["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0
    # Only scaled RoPE is worth the seconds that these imports take.
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    config = LlamaConfig(
        head_dim=head_dim, max_position_embeddings=context, rope_parameters=dict(parameters)
    )
    rotary = LlamaRotaryEmbedding(config)
    return rotary.inv_freq, float(rotary.attention_scaling)


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """Lists a config's `rope_parameters`: none, one, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return (
        [parameters]
        if "rope_type" in parameters
        else [p for p in parameters.values() if isinstance(p, dict)]
    )


def length_threshold(config: Any) -> int | None:
    """Returns the text length past which the frequencies change (dynamic RoPE and LongRoPE)."""
    for settings in rope_settings(config):
        if settings.get("rope_type") == "longrope":
            return int(settings["original_max_position_embeddings"])
        if "dynamic" in settings.get("rope_type", ""):
            return int(config.max_position_embeddings)
    return None


def at_lengths(rotary: Callable[..., Any], lengths: Tensor, threshold: int) -> Callable[..., Any]:
    """Wraps a stock rotary forward, so that each token gets the frequencies of its own length.

    The stock module reads one length for a whole pass off its largest position, and remembers the
    largest so far.
    """
    lengths = lengths.clamp(min=threshold)

    def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        first = torch.zeros_like(position_ids[..., :1])
        result: list[Tensor] = []
        for length in lengths.unique().tolist():
            rotary(x, first, *args, **kwargs)  # a short sequence resets the module
            positions = torch.cat([position_ids.clamp(max=length - 1), first + length - 1], -1)
            tables = [table[:, :-1] for table in rotary(x, positions, *args, **kwargs)]
            mine = (lengths == length)[..., None]
            result = [
                torch.where(mine, new, old)
                for new, old in zip(tables, result or tables, strict=True)
            ]
        rotary(x, first, *args, **kwargs)
        return tuple(result)

    return forward
