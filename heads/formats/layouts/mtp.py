"""Reads and writes an MTP module under its family's names."""

import math
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.formats.layouts.llama_config import read_llama, write_llama
from drafthead.heads.formats.layouts.mtp_families import MIMO, NATIVE, Family, family_of
from drafthead.heads.formats.layouts.published import Published, body, check_sizes
from drafthead.heads.kinds import build_head, new_head
from drafthead.heads.weights import Weights
from drafthead.targets.loading.mtp_weights import COUNT_KEYS
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

_PARTS = tuple(
    f"layers.0.{part}.weight" for part in ("enorm", "hnorm", "eh_proj", "block.model.norm")
)
_LAYER = "layers.0.block.model.layers.0."
# A key of ours: engines differ on this for one and the same file.
_ZEROED = "mtp_zero_first_embedding"
_SCALES = "_scale_inv"  # follows the name of a tensor in block FP8


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config") or config
    return text if isinstance(text, dict) else {}


def stored_family(config: dict[str, Any]) -> tuple[Family, str] | None:
    """Returns the layout in which a model with this config would hold a module, and its prefix."""
    text = _text_config(config)
    family = (
        MIMO
        if config.get("architectures") == ["MiMoForCausalLM"]
        else NATIVE.get(str(text.get("model_type")))
    )
    return (family, family.prefix.format(text.get("num_hidden_layers"))) if family else None


def declares_module(config: dict[str, Any]) -> bool:
    return any(_text_config(config).get(key) for key in COUNT_KEYS)


def check_quantization(config: dict[str, Any]) -> list[int] | None:
    """Returns the rows and columns of an FP8 block, or None if the model is not quantized."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    block = settings.get("weight_block_size") if isinstance(settings, dict) else None
    sized = isinstance(block, list) and len(block) == 2
    if (
        method == "fp8"
        and block
        and sized
        and all(type(size) is int and size > 0 for size in block)
    ):
        return list(block)
    raise DraftheadError(
        f"it is quantized with {method}, and drafthead reads an MTP module unquantized or in block "
        "FP8. Give the model's original repository as --head, and this one as --target."
    )


def _dequantized(tensors: dict[str, Tensor], block: list[int]) -> dict[str, Tensor]:
    """Multiplies each block of a matrix by its scale. The last in a row or column may be short."""
    result = dict(tensors)
    for name, values in tensors.items():
        if name + _SCALES not in tensors or values.ndim < 2:
            continue
        scales = result.pop(name + _SCALES).float()
        rows, columns = values.shape[-2:]
        shape = [*values.shape[:-2], math.ceil(rows / block[0]), math.ceil(columns / block[1])]
        if list(scales.shape) != shape:
            raise DraftheadError(f"{name}{_SCALES} has shape {list(scales.shape)}, not {shape}.")
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        result[name] = values.float() * scales[..., :rows, :columns]
    return result


def _their_name(name: str, family: Family, target: Target) -> str:
    prefix = family.prefix.format(target.num_layers)
    if name in _PARTS:
        return f"{prefix}{family.parts[_PARTS.index(name)]}.weight"
    return prefix + family.layer + name.removeprefix(_LAYER)


def _their_names(name: str, tensor: Tensor, family: Family, target: Target) -> list[str]:
    """Returns the names of the matrices that a file holds for one of our tensors.

    transformers stacks all experts in one tensor, with gate and up joined.
    """
    name = _their_name(name, family, target)
    if ".experts." not in name:
        return [name]
    stem, _, last = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    return [f"{stem}.{expert}.{part}.weight" for expert in range(len(tensor)) for part in parts]


def _convert(state: dict[str, Tensor], family: Family, direction: int) -> dict[str, Tensor]:
    """Converts from a file's conventions to ours if `direction` is 1, and back if it is -1."""
    state = state | {
        name: state[name].float() + direction * family.norm_offset for name in _PARTS[:2]
    }
    projection = state[_PARTS[2]]
    return state | {_PARTS[2]: projection.roll(len(projection), 1)} if family.state_first else state


def _mimo_head(config: dict[str, Any], target: Target) -> Head:
    llama = read_llama(config)
    block = write_llama(llama.shape(), llama.hidden_size, 1, target) | {"model_type": "qwen2"}
    block = {
        key: value
        for key, value in block.items()
        if key not in ("rope_theta", "rope_scaling", "torch_dtype")
    }
    options = {"modules": 1, "zero_first_embedding": True}
    taps = (target.num_layers,)
    return build_head(
        HeadConfig(
            "mtp", TargetRecord.of(target), llama.shape(), taps, target.vocab_size, options, block
        )
    )


def read(published: Published, target: Target) -> Head:
    text = _text_config(published.config)
    found = stored_family(published.config)
    assert found
    family = found[0]
    block = check_quantization(published.config)
    weights = Weights(_dequantized(published.tensors, block) if block else published.tensors)
    check_sizes(
        target, hidden_size=text.get("hidden_size"), num_layers=text.get("num_hidden_layers")
    )
    if family is MIMO:
        head = _mimo_head(published.config, target)
    elif family is family_of(target):
        options = {"zero_first_embedding": published.config.get(_ZEROED) is True}
        head = new_head("mtp", target, target.vocab_size, options=options)
    else:
        raise DraftheadError(f"it is for a {text['model_type']} model, and {target.name} is none.")
    # Engines put the target's in their place.
    weights.drop(*(name.format(target.num_layers) for name in family.tables))
    state = {}
    for name, wanted in body(head).items():
        if (whole := _their_name(name, family, target)) in weights:
            state[name] = weights.take(whole, wanted.shape)
            continue
        names = _their_names(name, wanted, family, target)
        shape = (
            wanted.shape
            if wanted.ndim < 3
            else [wanted.shape[:2].numel() // len(names), wanted.shape[2]]
        )
        state[name] = torch.cat([weights.take(part, shape) for part in names]).view(wanted.shape)
    return weights.fill(head, _convert(state, family, 1) | {"vocab": head.vocab})


def write(head: Head, target: Target, engine: str) -> Published:
    """Returns the module with a MiMo config, or else with the changes to the target's config."""
    family = family_of(target)
    tensors = dict[str, Tensor]()
    for name, x in _convert(body(head), family, -1).items():
        names = _their_names(name, x, family, target)
        tensors |= dict(
            zip(names, x.flatten(0, 1).chunk(len(names)) if x.ndim == 3 else [x], strict=True)
        )
    tables = target.embedding.get_parameter("weight").detach(), target.output_weight.detach()
    tensors |= {
        name.format(target.num_layers): x for name, x in zip(family.tables, tables, strict=False)
    }
    if family is not MIMO:
        changes = {family.count_key: 1, _ZEROED: bool(head.options.zero_first_embedding)}
        if getattr(target.config, "layer_types", None):  # these two are for transformers
            return Published(
                changes | {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}, tensors
            )
        return Published(changes, tensors)
    for name in "qkv":  # MiMo's layer is Qwen2's
        stem = f"{family.prefix}self_attn.{name}_proj."
        tensors.setdefault(stem + "bias", torch.zeros(len(tensors[stem + "weight"])))
    shape = read_llama(head.config.block).shape()
    config = write_llama(shape, target.hidden_size, target.num_layers, target)
    return Published(
        config | {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", family.count_key: 1},
        tensors,
    )
