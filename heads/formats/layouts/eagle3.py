"""Reads and writes EAGLE-3 as vLLM, SGLang, SpecForge and the EAGLE repository store it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.embedding import keeps_directions, stored_embedding
from drafthead.heads.formats.engines.families import sglang_ids, taps_from_sglang
from drafthead.heads.formats.engines.traits import default_taps
from drafthead.heads.formats.layouts.llama_config import (
    read_llama,
    read_windows,
    write_llama,
    write_windows,
)
from drafthead.heads.formats.layouts.published import (
    EMBEDDING,
    OUTPUT,
    Published,
    Tables,
    body,
    check_sizes,
    our_taps,
    output_matrices,
    pick,
    require,
    their_taps,
    vocabulary_map,
)
from drafthead.heads.kinds import build_head
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import bounded

_OLDER_NORMS = {
    "fc_norm.0.weight": "aux_norm_low.weight",
    "fc_norm.1.weight": "aux_norm_mid.weight",
    "fc_norm.2.weight": "aux_norm_high.weight",
}


@dataclass(frozen=True)
class _Keys:
    draft_vocab_size: int | None = bounded(None)
    target_hidden_size: int | None = bounded(None)
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    # DeepSpec's, which name the layers whose outputs are read.
    target_layer_ids: tuple[int, ...] = ()
    layer_ids: tuple[int, ...] = ()
    num_target_layers: int | None = bounded(None)
    eagle_config: dict[str, Any] = field(default_factory=dict)
    norm_before_fc: bool = False
    fc_norm: bool = False
    use_aux_norm: bool = False  # SGLang's older word for fc_norm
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
    """Returns the input norm of a layer after the first.

    vLLM applies `input_layernorm` there and SGLang `hidden_norm`. The other is left at ones.
    """
    names = [f"layers.{index}.{norm}.weight" for norm in ("input_layernorm", "hidden_norm")]
    found = [
        weights.take(name, [width])
        for name in [name for name in names if name in weights] or names[:1]
    ]
    trained = [weight for weight in found if (weight != 1).any()] or found
    if not torch.equal(trained[0], trained[-1]):
        raise DraftheadError(
            f"{names[0]} and {names[1]} differ, and engines disagree on which of them applies."
        )
    return trained[0]


def _taps(keys: _Keys, nested: _Keys, target: Target) -> tuple[int, ...]:
    if keys.eagle_aux_hidden_state_layer_ids:
        return keys.eagle_aux_hidden_state_layer_ids
    if keys.target_layer_ids:
        return tuple(index + 1 for index in keys.target_layer_ids)
    if nested.eagle_aux_hidden_state_layer_ids:
        return taps_from_sglang(nested.eagle_aux_hidden_state_layer_ids, target)
    return nested.layer_ids or default_taps(target.num_layers)


def _weights(published: Published) -> Weights:
    has_midlayer = any(name.startswith("midlayer.") for name in published.tensors)

    def spell(name: str) -> str:
        if _OLDER_NORMS.get(name) in published.tensors:
            return _OLDER_NORMS[name]
        return published.spell(name.replace("layers.0.", "midlayer.") if has_midlayer else name)

    return Weights(published.tensors, spell)


def _num_layers(published: Published, stated: int) -> int:
    """Returns the head's depth.

    The EAGLE repository builds one `midlayer`, even where its config states the target's depth.
    """
    prefixes = {name.partition(".")[0] for name in published.tensors}
    return 1 if "midlayer" in prefixes and "layers" not in prefixes else stated


def read(published: Published, target: Target) -> Head:
    llama = read_llama(published.config)
    keys = pick(_Keys, published.config)
    nested = pick(_Keys, keys.eagle_config)
    require(keys.eagle_config, use_aux_hidden_state=True)
    check_sizes(
        target,
        hidden_size=keys.target_hidden_size or llama.hidden_size,
        vocab_size=llama.vocab_size,
        num_layers=keys.num_target_layers,
    )
    joined = keys.norm_before_fc or nested.norm_before_fc
    tap_norm = "none"
    if joined:
        tap_norm = "joined"
    elif keys.fc_norm or keys.use_aux_norm:
        tap_norm = "each"
    num_layers = _num_layers(published, llama.num_hidden_layers)
    options = {
        "num_layers": num_layers,
        "tap_norm": tap_norm,
        "norm_output": keys.norm_output,
        "norm_before_residual": keys.norm_before_residual,
        **read_windows(published.config, num_layers),
    }
    weights = _weights(published)
    layer = llama.shape_of(weights)
    taps = our_taps(_taps(keys, nested, target), target)
    borrows_embedding = EMBEDDING not in weights
    tables = Tables.take(weights, target, llama.hidden_size, keys.draft_vocab_size)
    if borrows_embedding and not keeps_directions(target):
        tables = replace(
            tables, embedding=stored_embedding(target, torch.arange(target.vocab_size))
        )
    config = tables.describe(HeadConfig("eagle3", TargetRecord.of(target), layer, taps, 1, options))
    known = tables.state
    for index in range(1, num_layers):
        known[f"layers.{index}.input_layernorm.weight"] = _later_norm(
            weights, index, llama.hidden_size
        )
    return weights.fill(build_head(config), known, lambda name: _their_name(name, joined))


def write(head: Head, target: Target, engine: str) -> Published:
    options = head.options
    taps = their_taps(head.config)
    tensors = body(head, lambda name: _their_name(name, options.tap_norm == "joined"))
    if engine not in ("speculators", "llama.cpp"):
        for i in range(1, options.num_layers):
            tensors[f"layers.{i}.hidden_norm.weight"] = tensors[
                f"layers.{i}.input_layernorm.weight"
            ]
        tensors = {name.replace("layers.0.", "midlayer."): x for name, x in tensors.items()}
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        **write_llama(head.config.layer, head.hidden_size, options.num_layers, target),
        **write_windows(head, options.num_layers),
        "draft_vocab_size": len(head.vocab),
        "target_hidden_size": target.hidden_size,
        "num_aux_hidden_states": len(taps),
        "eagle_aux_hidden_state_layer_ids": list(taps),  # for vLLM and llama.cpp
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": list(sglang_ids(taps, target)),
        },
        "norm_before_fc": options.tap_norm == "joined",
        "fc_norm": options.tap_norm == "each",
        "norm_output": options.norm_output,
        "norm_before_residual": options.norm_before_residual,
    }
    return Published(config, tensors | vocabulary_map(head) | {OUTPUT: output_matrices(head)[0]})
