"""Reads the `DecoderSpec` of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from drafthead.targets.models.rotary import length_threshold
from drafthead.targets.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, RopeSpec
from drafthead.targets.models.windows import layer_windows


def llama_layer(
    layer: Any, names: Mapping[nn.Module, str], rope: RopeSpec, window: int | None, causal: bool
) -> LayerSpec:
    """Describes a layer whose parts are named as Llama's are, which those of heads are too."""

    def norm(owner: nn.Module, attribute: str) -> str | None:
        module = getattr(owner, attribute, None)
        return names[module] if module is not None and hasattr(module, "weight") else None

    attention = layer.self_attn
    head_dim = 2 * len(rope.frequencies)
    return LayerSpec(
        attention_norm=norm(layer, "input_layernorm"),
        attention=AttentionSpec(
            num_heads=attention.q_proj.out_features // head_dim,
            num_kv_heads=attention.k_proj.out_features // head_dim,
            head_dim=head_dim,
            rope=rope,
            q=names[attention.q_proj],
            k=names[attention.k_proj],
            v=names[attention.v_proj],
            out=names[attention.o_proj],
            q_norm=norm(attention, "q_norm"),
            k_norm=norm(attention, "k_norm"),
            window=window,
            causal=causal,
        ),
        mlp_norm=names[layer.post_attention_layernorm],
        mlp=MlpSpec(
            names[layer.mlp.gate_proj], names[layer.mlp.up_proj], names[layer.mlp.down_proj]
        ),
    )


def read_llama(decoder: Any, names: Mapping[nn.Module, str]) -> DecoderSpec | None:
    config = decoder.config
    rotary = decoder.rotary_emb
    rope = RopeSpec(tuple(rotary.inv_freq.tolist()), float(rotary.attention_scaling))
    turns_whole_heads = 2 * len(rope.frequencies) == decoder.layers[0].self_attn.head_dim
    if config.hidden_act != "silu" or length_threshold(config) or not turns_whole_heads:
        return None
    layers = zip(decoder.layers, layer_windows(config), strict=True)
    return DecoderSpec(
        hidden_size=config.hidden_size,
        norm_epsilon=config.rms_norm_eps,
        layers=tuple(llama_layer(layer, names, rope, window, True) for layer, window in layers),
        final_norm=names[decoder.norm],
    )
