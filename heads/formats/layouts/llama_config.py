"""Reads and writes a head's layers as a Llama config, as transformers 4 and 5 spell it."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from drafthead.heads.base import Head
from drafthead.heads.config import LayerShape
from drafthead.heads.formats.layouts.published import pick, require
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.schema import bounded

_SLIDING = "sliding_attention"
_FULL = "full_attention"


@dataclass(frozen=True)
class LlamaKeys:
    """The keys of a Llama config, with transformers' defaults."""

    hidden_size: int = bounded()
    intermediate_size: int = bounded()
    num_attention_heads: int = bounded()
    num_key_value_heads: int | None = bounded(None)
    head_dim: int | None = bounded(None)
    num_hidden_layers: int = bounded(1, high=1024)
    vocab_size: int | None = bounded(None)
    max_position_embeddings: int = bounded(2048)
    rms_norm_eps: float = bounded(1e-6, low=0)
    rope_theta: float = bounded(10000.0)
    partial_rotary_factor: float = 1.0
    rope_dim: int | None = bounded(None)
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    rope_parameters: dict[str, Any] = field(default_factory=dict)

    def shape(self) -> LayerShape:
        heads = self.num_attention_heads
        context = self.max_position_embeddings
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads or head_dim % 2 or not head_dim:
            raise DraftheadError(
                f"{heads} query heads and {kv_heads} key heads of width {head_dim} do not make a layer."
            )
        rope = {"rope_theta": self.rope_theta} | self.rope_parameters | self.rope_scaling
        older = rope.pop("type", "default")
        rope["rope_type"] = rope.get("rope_type") or older
        share = rope.pop("partial_rotary_factor", None) or self.partial_rotary_factor
        require({"rope_dim": rope.pop("rope_dim", self.rope_dim)}, rope_dim=head_dim)
        if rope.pop("mrope_section", None):  # which is plain RoPE on text
            rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        if rope["rope_type"] == "yarn":
            rope.setdefault("original_max_position_embeddings", context)
        if share != 1:
            if not (isinstance(share, float) and 0 < share < 1 and head_dim * share % 2 == 0):
                raise DraftheadError(
                    f"a partial_rotary_factor of {share!r} does not fit its heads."
                )
            rope["partial_rotary_factor"] = share
        epsilon = self.rms_norm_eps
        shape = LayerShape(
            heads, kv_heads, head_dim, self.intermediate_size, context, epsilon, rope
        )
        try:
            shape.rope()
        except Exception as error:  # configs are checked by several libraries
            raise DraftheadError(
                f"cannot use its RoPE settings {rope}: {first_line(error)}"
            ) from error
        return shape

    def shape_of(self, weights: Weights) -> LayerShape:
        """Returns the shape with the first layer's biases and norms, which configs misstate."""
        return replace(
            self.shape(),
            qkv_bias="layers.0.self_attn.q_proj.bias" in weights,
            output_bias="layers.0.self_attn.o_proj.bias" in weights,
            qk_norm="layers.0.self_attn.q_norm.weight" in weights,
        )


@dataclass(frozen=True)
class _WindowKeys:
    layer_types: tuple[str, ...] = ()
    sliding_window: int | None = bounded(None, low=0)
    # Qwen's configs, which may leave the types to these two.
    use_sliding_window: bool = False
    max_window_layers: int = bounded(28, low=0)


def read_llama(config: dict[str, Any]) -> LlamaKeys:
    require(config, hidden_act="silu", rope_is_neox_style=True, is_neox_style=True)
    return pick(LlamaKeys, config)


def read_windows(config: dict[str, Any], num_layers: int) -> dict[str, Any]:
    """Returns the head's options for its sliding window, which are none if no layer has one."""
    keys = pick(_WindowKeys, config)
    types = keys.layer_types
    if not types and keys.use_sliding_window:
        types = tuple(
            _SLIDING if layer >= keys.max_window_layers else _FULL for layer in range(num_layers)
        )
    if _SLIDING not in types:
        return {}
    if len(types) != num_layers:
        warnings.warn(
            f"layer_types is not for the head's {num_layers} layers, so it is taken for the target's, and ignored.",
            stacklevel=2,
        )
        return {}
    if unknown := set(types) - {_SLIDING, _FULL}:
        raise DraftheadError(
            f"it has layers of the type {min(unknown)}, which drafthead cannot run."
        )
    if not keys.sliding_window:
        raise DraftheadError("its config lists sliding layers, and no sliding_window.")
    full = [layer for layer, kind in enumerate(types) if kind == _FULL]
    return {"sliding_window": keys.sliding_window, "full_attention_layers": full or None}


def write_windows(head: Head, num_layers: int) -> dict[str, Any]:
    types = [_SLIDING if head.layer_window(layer) else _FULL for layer in range(num_layers)]
    if _SLIDING not in types:
        return {}
    # Without the last key, Qwen3's config and llama.cpp's converter drop the window.
    return {
        "layer_types": types,
        "sliding_window": head.options.sliding_window,
        "use_sliding_window": True,
    }


def write_llama(shape: LayerShape, hidden_size: int, layers: int, target: Target) -> dict[str, Any]:
    """Returns the Llama config of a head's layers.

    Nothing is copied from the target's: `tie_word_embeddings` would spoil a head in SGLang.
    """
    scaling = {key: value for key, value in shape.rope_parameters.items() if key != "rope_theta"}
    dtype = str(target.dtype).removeprefix("torch.")
    return {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "hidden_size": hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": layers,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_epsilon,
        "vocab_size": target.vocab_size,
        # SGLang rejects a shorter one.
        "max_position_embeddings": max(shape.max_positions, target.context),
        "rope_parameters": shape.rope_parameters,
        "rope_theta": shape.rope_parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "attention_bias": shape.qkv_bias and shape.output_bias,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
        "dtype": dtype,
        "torch_dtype": dtype,
    }
