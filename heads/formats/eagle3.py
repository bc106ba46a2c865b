"""EAGLE-3 as vLLM, SGLang, SpecForge and the EAGLE repository store it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from drafthead._errors import DraftheadError
from drafthead._schema import bounded
from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.formats.llama_config import read_llama, write_llama
from drafthead.heads.formats.published import (
    OUTPUT,
    Published,
    Tables,
    body,
    check_sizes,
    inner_taps,
    output_matrices,
    pick,
    require,
    vocabulary_map,
)
from drafthead.heads.formats.traits import default_taps
from drafthead.heads.kinds import build_head
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target


@dataclass(frozen=True)
class _Keys:
    draft_vocab_size: int | None = bounded(None)
    target_hidden_size: int | None = bounded(None)
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    eagle_config: dict[str, Any] = field(default_factory=dict)
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_residual: bool = False


def _their_name(name: str, joined: bool) -> str:
    if name.startswith("tap_norms."):
        return "input_norm.weight" if joined else name.replace("tap_norms", "fc_norm")
    return {
        "embedding_norm.weight": "layers.0.input_layernorm.weight",
        "layers.0.input_layernorm.weight": "layers.0.hidden_norm.weight",
    }.get(name, name)


def _later_norm(weights: Weights, index: int, width: int) -> torch.Tensor:
    """In later layers, vLLM applies `input_layernorm` and SGLang `hidden_norm`. The other one is left at ones."""
    names = [f"layers.{index}.{norm}.weight" for norm in ("input_layernorm", "hidden_norm")]
    found = [weights.take(name, [width]) for name in [name for name in names if name in weights] or names[:1]]
    trained = [weight for weight in found if (weight != 1).any()] or found
    if not torch.equal(trained[0], trained[-1]):
        raise DraftheadError(f"{names[0]} and {names[1]} differ, and engines disagree on which of them applies.")
    return trained[0]


def read(published: Published, target: Target) -> Head:
    llama, keys = read_llama(published.config), pick(_Keys, published.config)
    nested = pick(_Keys, keys.eagle_config)
    require(keys.eagle_config, use_aux_hidden_state=True)
    check_sizes(target, hidden_size=keys.target_hidden_size or llama.hidden_size, vocab_size=llama.vocab_size)
    # SpecForge's nested ids name the layer whose output is read.
    taps = keys.eagle_aux_hidden_state_layer_ids or tuple(i + 1 for i in nested.eagle_aux_hidden_state_layer_ids)
    joined = keys.norm_before_fc or nested.norm_before_fc
    options = {
        "num_layers": llama.num_hidden_layers,
        "tap_norm": "joined" if joined else "each" if keys.fc_norm else "none",
        "norm_output": keys.norm_output,
        "norm_before_residual": keys.norm_before_residual,
    }
    first = "midlayer." if any(name.startswith("midlayer.") for name in published.tensors) else "layers.0."
    weights = Weights(published.tensors, lambda name: published.spell(name.replace("layers.0.", first)))
    layer = llama.shape(*(f"layers.0.self_attn.{name}" in weights for name in ("q_proj.bias", "q_norm.weight")))
    taps = inner_taps(taps or default_taps(target.num_layers), target)
    tables = Tables.take(weights, target, llama.hidden_size, keys.draft_vocab_size)
    config = tables.describe(HeadConfig("eagle3", TargetRecord.of(target), layer, taps, 1, options))
    later = range(1, llama.num_hidden_layers)
    norms = {f"layers.{i}.input_layernorm.weight": _later_norm(weights, i, llama.hidden_size) for i in later}
    return weights.fill(build_head(config), tables.state | norms, lambda name: _their_name(name, joined))


def write(head: Head, target: Target, engine: str) -> Published:
    options, taps = head.options, list(head.config.taps)
    tensors = body(head, lambda name: _their_name(name, options.tap_norm == "joined"))
    if engine not in ("speculators", "llama.cpp"):
        for i in range(1, options.num_layers):
            tensors[f"layers.{i}.hidden_norm.weight"] = tensors[f"layers.{i}.input_layernorm.weight"]
        tensors = {name.replace("layers.0.", "midlayer."): x for name, x in tensors.items()}
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        **write_llama(head.config.layer, head.hidden_size, options.num_layers, target),
        "draft_vocab_size": len(head.vocab),
        "target_hidden_size": target.hidden_size,
        "num_aux_hidden_states": len(taps),
        "eagle_aux_hidden_state_layer_ids": taps,  # for vLLM and llama.cpp
        "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": [i - 1 for i in taps]},
        "norm_before_fc": options.tap_norm == "joined",
        "fc_norm": options.tap_norm == "each",
        "norm_output": options.norm_output,
        "norm_before_residual": options.norm_before_residual,
    }
    return Published(config, tensors | vocabulary_map(head) | {OUTPUT: output_matrices(head)[0]})
