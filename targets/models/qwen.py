"""Reads the `DecoderSpec` of Qwen3-MoE, and of Qwen3.5 with or without experts."""

from typing import Any

from drafthead.targets.models.parts import (
    Names,
    Unsupported,
    optional,
    present,
    read_attention,
    read_conv,
    read_layer,
    read_mlp,
    read_rope,
    read_stacked_mlp,
)
from drafthead.targets.models.spec import DecoderSpec, DeltaNetSpec, ExpertsSpec, LayerSpec
from drafthead.targets.models.windows import layer_windows


def _feed_forward(layer: Any, names: Names, activation: str) -> dict[str, Any]:
    block = layer.mlp
    if not hasattr(block, "experts"):
        return {"mlp": read_mlp(block, names, activation)}
    experts = ExpertsSpec(
        num_experts=block.gate.num_experts,
        top_k=block.gate.top_k,
        mlp=read_stacked_mlp(block.experts, names, activation),
        router=names[block.gate],
        norm=names[layer.post_attention_layernorm],
        normalize=getattr(block.gate, "norm_topk_prob", True),
        shared_gate=optional(block, names, "shared_expert_gate"),
    )
    shared = read_mlp(block.shared_expert, names, activation) if experts.shared_gate else None
    return {"experts": experts, "mlp": shared}


def read_qwen3_moe(decoder: Any, names: Names) -> DecoderSpec:
    config = decoder.config
    rope = read_rope(decoder.rotary_emb)

    def read(layer: Any, window: int | None) -> LayerSpec:
        attention = read_attention(layer.self_attn, names, rope, window)
        feed_forward = _feed_forward(layer, names, config.hidden_act)
        return read_layer(layer, names, attention=attention, **feed_forward)

    layers = tuple(map(read, decoder.layers, layer_windows(config)))
    return DecoderSpec(config.hidden_size, config.rms_norm_eps, layers, names[decoder.norm])


def _delta_net(net: Any, names: Names) -> DeltaNetSpec:
    if net.activation != "silu":
        raise Unsupported
    return DeltaNetSpec(
        num_key_heads=net.num_k_heads,
        num_value_heads=net.num_v_heads,
        key_dim=net.head_k_dim,
        value_dim=net.head_v_dim,
        inputs=present(net, names, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
        conv=read_conv(net.conv1d, names),
        a_log=f"{names[net]}.A_log",
        dt_bias=f"{names[net]}.dt_bias",
        norm=names[net.norm],
        out=names[net.out_proj],
    )


def read_qwen3_5(decoder: Any, names: Names) -> DecoderSpec:
    config = decoder.config
    rope = read_rope(decoder.rotary_emb)  # in text, the three axes of its positions are the same

    def read(layer: Any) -> LayerSpec:
        parts = _feed_forward(layer, names, config.hidden_act)
        if hasattr(layer, "linear_attn"):
            parts["delta_net"] = _delta_net(layer.linear_attn, names)
        else:
            parts["attention"] = read_attention(layer.self_attn, names, rope, gated=True)
        return read_layer(layer, names, **parts)

    layers = tuple(map(read, decoder.layers))
    final_norm = names[decoder.norm]
    return DecoderSpec(config.hidden_size, config.rms_norm_eps, layers, final_norm, norm_offset=1)
