"""Describes the layers of the built-in kinds of head as a `DecoderSpec`."""

from dataclasses import replace
from typing import Any

from drafthead.targets.models.families import read_spec
from drafthead.targets.models.parts import (
    module_names,
    optional,
    present,
    read_layer,
    read_mlp,
)
from drafthead.targets.models.spec import (
    AttentionSpec,
    BlockConvSpec,
    DecoderSpec,
    LayerSpec,
    RopeSpec,
)


def head_spec(head: Any, final_norm: str | None) -> DecoderSpec:
    """Describes a head whose `layers` are those of heads/layers.py."""
    shape = head.config.layer
    half, scale = shape.rope()
    rope = RopeSpec(tuple(half.tolist()), scale)
    names = module_names(head)

    def block_conv(conv: Any) -> BlockConvSpec | None:
        return conv and BlockConvSpec(
            f"{names[conv]}.base_kernel",
            names[conv.kernel_projection],
            conv.kernel_size,
            conv.group_size,
        )

    def read(index: int, layer: Any) -> LayerSpec:
        module = layer.self_attn
        attention = AttentionSpec(
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            rope=rope,
            inputs=present(module, names, "q_proj", "k_proj", "v_proj"),
            out=names[module.o_proj],
            q_norm=optional(module, names, "q_norm"),
            k_norm=optional(module, names, "k_norm"),
            window=head.layer_window(index),
            causal=head.layer_is_causal(index),
        )
        return read_layer(
            layer,
            names,
            attention=attention,
            mlp=read_mlp(layer.mlp, names),
            mixer_conv=block_conv(getattr(layer, "attention_conv", None)),
            mlp_conv=block_conv(getattr(layer, "mlp_conv", None)),
        )

    layers = tuple(read(index, layer) for index, layer in enumerate(head.layers))
    return DecoderSpec(head.hidden_size, shape.norm_epsilon, layers, final_norm)


def mtp_spec(head: Any) -> DecoderSpec | None:
    """Describes the layer of a head with one module, if the target's family has a reader."""
    spec = None if head.cascade else read_spec(head.layers[0].block.model, head)
    if spec is None:
        return None
    (layer,) = spec.layers
    assert layer.attention
    attention = replace(layer.attention, window=head.layer_window(0))
    return replace(spec, layers=(replace(layer, attention=attention),))
