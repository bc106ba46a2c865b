"""Reads the `DecoderSpec` of Llama, and of Mistral, Phi-3, Qwen2, Qwen3 and SmolLM3."""

from typing import Any

from drafthead.targets.models.parts import Names, read_attention, read_layer, read_mlp, read_rope
from drafthead.targets.models.spec import DecoderSpec, LayerSpec, RopeSpec
from drafthead.targets.models.windows import layer_windows


def read_llama(decoder: Any, names: Names) -> DecoderSpec:
    config = decoder.config
    rope = read_rope(decoder.rotary_emb)

    def read(layer: Any, window: int | None) -> LayerSpec:
        has_rope = getattr(layer.self_attn, "use_rope", True)  # some of SmolLM3's layers have none
        attention = read_attention(layer.self_attn, names, rope if has_rope else RopeSpec(), window)
        mlp = read_mlp(layer.mlp, names, config.hidden_act)
        return read_layer(layer, names, attention=attention, mlp=mlp)

    layers = tuple(map(read, decoder.layers, layer_windows(config)))
    return DecoderSpec(config.hidden_size, config.rms_norm_eps, layers, names[decoder.norm])
