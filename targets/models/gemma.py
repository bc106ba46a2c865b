"""Reads the `DecoderSpec` of Gemma 3 and Gemma 4."""

from dataclasses import replace
from typing import Any

from drafthead.targets.models.parts import (
    Names,
    Unsupported,
    read_attention,
    read_mlp,
    read_rope,
    read_stacked_mlp,
)
from drafthead.targets.models.spec import (
    DecoderSpec,
    ExpertsSpec,
    LayerInputSpec,
    LayerInputsSpec,
    LayerSpec,
)


def _read_gemma(decoder: Any, names: Names) -> DecoderSpec:
    config = decoder.config

    def read(layer: Any, layer_type: str) -> LayerSpec:
        attention = layer.self_attn
        if not attention.is_causal:
            raise Unsupported
        rope = read_rope(decoder.rotary_emb, layer_type)
        return LayerSpec(
            mixer_norm=names[layer.input_layernorm],
            attention=read_attention(
                attention, names, rope, attention.sliding_window, scale=attention.scaling
            ),
            post_mixer_norm=names[layer.post_attention_layernorm],
            mlp_norm=names[layer.pre_feedforward_layernorm],
            mlp=read_mlp(layer.mlp, names, config.hidden_activation),
            post_mlp_norm=names[layer.post_feedforward_layernorm],
        )

    return DecoderSpec(
        hidden_size=config.hidden_size,
        norm_epsilon=config.rms_norm_eps,
        layers=tuple(map(read, decoder.layers, config.layer_types)),
        final_norm=names[decoder.norm],
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


def read_gemma3(decoder: Any, names: Names) -> DecoderSpec:
    return replace(_read_gemma(decoder, names), norm_offset=1)


def _experts(layer: Any, names: Names) -> ExpertsSpec:
    config = layer.config
    return ExpertsSpec(
        num_experts=config.num_experts,
        top_k=config.top_k_experts,
        mlp=read_stacked_mlp(layer.experts, names, config.hidden_activation),
        router=names[layer.router.proj],
        norm=names[layer.pre_feedforward_layernorm_2],
        router_norm=f"{names[layer.router]}.scale",
        expert_scales=f"{names[layer.router]}.per_expert_scale",
        routed_norm=names[layer.post_feedforward_layernorm_2],
        dense_norm=names[layer.post_feedforward_layernorm_1],
    )


def read_gemma4(decoder: Any, names: Names) -> DecoderSpec:
    common = _read_gemma(decoder, names)
    width = getattr(decoder, "hidden_size_per_layer_input", 0)
    last_with_kv: dict[str, int] = {}  # by type of layer
    layers = []
    for index, (layer, spec) in enumerate(zip(decoder.layers, common.layers, strict=True)):
        assert spec.attention and spec.mlp
        own = layer.self_attn
        attention = replace(spec.attention, v_norm=True)
        if own.is_kv_shared_layer:
            attention = replace(attention, kv_from=last_with_kv[own.layer_type])
        else:
            attention = replace(attention, keys_as_values=own.v_proj is None)
            last_with_kv[own.layer_type] = index
        layer_input = None
        if width:
            layer_input = LayerInputSpec(
                gate=names[layer.per_layer_input_gate],
                out=names[layer.per_layer_projection],
                norm=names[layer.post_per_layer_input_norm],
                activation=spec.mlp.activation,
            )
        experts = _experts(layer, names) if hasattr(layer, "experts") else None
        scalar = f"{names[layer]}.layer_scalar"
        layers.append(
            replace(
                spec, attention=attention, experts=experts, layer_input=layer_input, scalar=scalar
            )
        )
    layer_inputs = None
    if width:
        layer_inputs = LayerInputsSpec(
            width=width,
            embedding=names[decoder.embed_tokens_per_layer],
            projection=names[decoder.per_layer_model_projection],
            norm=names[decoder.per_layer_projection_norm],
        )
    return replace(common, layers=tuple(layers), layer_inputs=layer_inputs)
