"""Reads the `DecoderSpec` of LFM2."""

from dataclasses import replace
from typing import Any

from drafthead.targets.models.parts import Names, read_attention, read_conv, read_rope
from drafthead.targets.models.spec import DecoderSpec, LayerSpec, MlpSpec, ShortConvSpec


def read_lfm2(decoder: Any, names: Names) -> DecoderSpec:
    config = decoder.config
    rope = read_rope(decoder.rotary_emb)

    def read(layer: Any) -> LayerSpec:
        ffn = layer.feed_forward
        mlp = MlpSpec(ffn.w2.in_features, (names[ffn.w1], names[ffn.w3]), names[ffn.w2])
        spec = LayerSpec(names[layer.operator_norm], names[layer.ffn_norm], mlp=mlp)
        if layer.is_attention_layer:
            return replace(spec, attention=read_attention(layer.self_attn, names, rope))
        block = layer.conv
        conv = read_conv(block.conv, names)
        return replace(
            spec, short_conv=ShortConvSpec((names[block.in_proj],), conv, names[block.out_proj])
        )

    layers = tuple(map(read, decoder.layers))
    return DecoderSpec(config.hidden_size, config.norm_eps, layers, names[decoder.embedding_norm])
