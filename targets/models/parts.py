"""Describes the parts of a transformers model that several families have in common."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from drafthead.targets.models.spec import (
    Activation,
    AttentionSpec,
    ConvSpec,
    LayerSpec,
    MlpSpec,
    RopeSpec,
)

Names = Mapping[nn.Module, str]
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}


class Unsupported(Exception):
    """A model is a variant of its family that no spec describes."""


def module_names(root: nn.Module) -> Names:
    return {module: name for name, module in root.named_modules()}


def named_weight(root: nn.Module, name: str) -> tuple[Tensor, Tensor | None]:
    """Returns the weight that a spec names, and its bias."""
    owner, _, last = name.rpartition(".")
    found = getattr(root.get_submodule(owner), last)
    if isinstance(found, Tensor):
        return found, None
    return found.weight, getattr(found, "bias", None)


def named_rows(root: nn.Module, name: str, rows: slice) -> tuple[Tensor, Tensor | None]:
    """Does `named_weight` for some rows of a matrix. Stacked experts count as one tall matrix."""
    weight, bias = named_weight(root, name)
    return weight.flatten(0, -2)[rows], None if bias is None else bias[rows]


def present(owner: nn.Module, names: Names, *attributes: str) -> tuple[str, ...]:
    """Names those of some submodules that exist and have weights."""
    modules = [getattr(owner, attribute, None) for attribute in attributes]
    return tuple(names[module] for module in modules if module and hasattr(module, "weight"))


def optional(owner: nn.Module, names: Names, *attributes: str) -> str | None:
    return next(iter(present(owner, names, *attributes)), None)


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported
    return _ACTIVATIONS[name]


def read_rope(rotary: Any, layer_type: str | None = None) -> RopeSpec:
    prefix = f"{layer_type}_" if layer_type else ""
    frequencies = getattr(rotary, f"{prefix}inv_freq")
    return RopeSpec(
        tuple(frequencies.tolist()), float(getattr(rotary, f"{prefix}attention_scaling"))
    )


def read_attention(
    attention: Any, names: Names, rope: RopeSpec, window: int | None = None, **more: Any
) -> AttentionSpec:
    out = getattr(attention, "o_proj", None) or attention.out_proj
    num_heads = out.in_features // attention.head_dim
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_heads // attention.num_key_value_groups,
        head_dim=attention.head_dim,
        rope=rope,
        inputs=present(attention, names, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        out=names[out],
        q_norm=optional(attention, names, "q_norm", "q_layernorm"),
        k_norm=optional(attention, names, "k_norm", "k_layernorm"),
        window=window,
        **more,
    )


def read_conv(conv: nn.Conv1d, names: Names) -> ConvSpec:
    return ConvSpec(names[conv], conv.in_channels, conv.kernel_size[0], conv.bias is not None)


def read_mlp(mlp: Any, names: Names, activation: str = "silu") -> MlpSpec:
    gate_up = present(mlp, names, "gate_up_proj", "gate_proj", "up_proj")
    down = mlp.down_proj
    return MlpSpec(down.in_features, gate_up, names[down], read_activation(activation))


def read_stacked_mlp(experts: Any, names: Names, activation: str) -> MlpSpec:
    prefix = names[experts]
    return MlpSpec(
        experts.intermediate_dim,
        (f"{prefix}.gate_up_proj",),
        f"{prefix}.down_proj",
        read_activation(activation),
    )


def read_layer(layer: Any, names: Names, **parts: Any) -> LayerSpec:
    """Describes a layer whose two norms are named as Llama's are."""
    mixer_norm = optional(layer, names, "input_layernorm")
    return LayerSpec(mixer_norm, names[layer.post_attention_layernorm], **parts)
