"""Reads and writes DFlash as its authors, vLLM, SGLang and SpecForge store it.

DSpark and DFlash 2 add to this layout.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.embedding import embedding_multiplier, stored_embedding
from drafthead.heads.formats.engines.traits import embedding_scale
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
    flat_config,
    is_copy,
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
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class _Keys:
    mask_token_id: int = bounded(low=0)
    target_layer_ids: tuple[int, ...] = ()  # the layers whose outputs are read
    block_size: int = bounded(16, low=2)
    draft_vocab_size: int | None = bounded(None)
    num_target_layers: int | None = bounded(None)
    is_causal: bool | None = None
    causal: bool | None = None
    use_swa: bool = False
    use_gemma_norm: bool = False  # each norm then stores its weight less one
    swa_window_size: int | None = bounded(None, low=2)
    input_embedding_scale: float = bounded(1.0, low=1e-6)
    output_multiplier: float = bounded(1.0, low=1e-6)
    final_logit_softcapping: float = bounded(0.0, low=0)


def _default_layer_ids(target_layers: int, head_layers: int) -> tuple[int, ...]:
    """Returns the authors' default: one for each head layer, from layer 1 to the third last."""
    if head_layers == 1:
        return (target_layers // 2,)
    return tuple(
        round(1 + index * (target_layers - 4) / (head_layers - 1)) for index in range(head_layers)
    )


def _mask_options(values: dict[str, Any], keys: _Keys, num_layers: int) -> dict[str, Any]:
    """Returns the options for windows and causal blocks, as vLLM reads the config.

    Layers listed as sliding are causal unless the config says otherwise.
    """
    listed = "sliding_attention" in (values.get("layer_types") or ())
    if keys.swa_window_size:
        values = values | {"sliding_window": keys.swa_window_size}
    if keys.use_swa and not listed:
        values = values | {"layer_types": ["sliding_attention"] * num_layers}
    options = read_windows(values, num_layers)
    causal = keys.causal if keys.is_causal is None else keys.is_causal
    if causal is not None:
        return options | {"causal_layers": "all" if causal else "none"}
    return options | {"causal_layers": "sliding" if listed and options else "none"}


def _own_embedding(in_file: Tensor | None, target: Target) -> Tensor | None:
    """Returns the embedding that the head must keep, or None if the target's will do.

    These heads read an embedding's stored rows, whatever the target's module does to them.
    """
    every = torch.arange(target.vocab_size)
    if in_file is not None and not is_copy(
        in_file, lambda ids: stored_embedding(target, ids), every
    ):
        return in_file
    return stored_embedding(target, every) if embedding_multiplier(target) is None else None


def read_body(
    published: Published,
    target: Target,
    kind: str,
    own_options: dict[str, Any],
    rename: Callable[[str], str] = str,
) -> Head:
    """Builds a head of any kind that has DFlash's layers."""
    values = flat_config(published.config)
    require(
        values, use_aux_hidden_state=True, attention_value_scale=1, logit_scale=1, hidden_act="silu"
    )
    llama = read_llama(published.config)
    keys = pick(_Keys, values)
    check_sizes(
        target,
        hidden_size=llama.hidden_size,
        vocab_size=llama.vocab_size,
        num_layers=keys.num_target_layers,
    )
    layer_ids = keys.target_layer_ids or _default_layer_ids(
        target.num_layers, llama.num_hidden_layers
    )
    taps = our_taps(tuple(index + 1 for index in layer_ids), target)
    options = {
        "num_layers": llama.num_hidden_layers,
        "block_size": keys.block_size,
        "mask_token_id": keys.mask_token_id,
        "embedding_scale": keys.input_embedding_scale,
        "logit_scale": keys.output_multiplier,
        "logit_softcap": keys.final_logit_softcapping or None,
        **_mask_options(values, keys, llama.num_hidden_layers),
        **own_options,
    }
    tensors = dict(published.tensors)
    for name, x in tensors.items():
        if keys.use_gemma_norm and name.endswith("norm.weight") and x.is_floating_point():
            tensors[name] = x.float() + 1
    weights = Weights(tensors, published.spell)
    layer = replace(llama.shape_of(weights), qk_norm=False)  # the kind has these norms anyway
    if layer.rope_parameters.pop("partial_rotary_factor", None):
        warnings.warn(
            "the head's partial_rotary_factor is ignored: the trainers of this kind copy it from "
            "the target's config, but rotate all channels.",
            stacklevel=2,
        )
    embedding = weights.get(EMBEDDING)
    tables = Tables.take(weights, target, llama.hidden_size, keys.draft_vocab_size)
    tables = replace(tables, embedding=_own_embedding(embedding, target))
    head = build_head(
        tables.describe(HeadConfig(kind, TargetRecord.of(target), layer, taps, 1, options))
    )
    known = tables.state | {"tap_scale": torch.ones(len(taps) * target.hidden_size)}
    for name in head.draft_vocab_tables():
        known[name] = weights.take(rename(name), head.get_parameter(name).shape)[tables.order]
    return weights.fill(head, known, rename)


def read(published: Published, target: Target) -> Head:
    return read_body(published, target, "dflash", {"previous_token_rank": 0})


def _causal_keys(head: Head) -> dict[str, Any]:
    """Returns `is_causal` if all layers agree. Without it, the sliding layers are causal."""
    causal = {head.options.is_causal(layer) for layer in range(head.options.num_layers)}
    return {"is_causal": causal.pop()} if len(causal) == 1 else {}


def write(head: Head, target: Target, engine: str, rename: Callable[[str], str] = str) -> Published:
    options = head.options
    tensors = body(head, rename) | vocabulary_map(head)
    tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scale")
    # Beside an embedding and no output matrix, llama.cpp would take the one for the other.
    if "d2t" in tensors or head.config.own_outputs or head.config.own_embedding:
        tensors[OUTPUT] = output_matrices(head)[0]
    inner = {
        "mask_token_id": options.mask_token_id,
        "target_layer_ids": [tap - 1 for tap in their_taps(head.config)],
    }
    if (scale := embedding_scale(head.config, target)) != 1:
        inner["input_embedding_scale"] = scale
    if options.logit_scale != 1:
        inner["output_multiplier"] = options.logit_scale
    if options.logit_softcap:
        inner["final_logit_softcapping"] = options.logit_softcap
    config = {
        "architectures": ["DFlashDraftModel"],
        **write_llama(
            replace(head.config.layer, qk_norm=True), head.hidden_size, options.num_layers, target
        ),
        "layer_types": ["full_attention"] * options.num_layers,
        **write_windows(head, options.num_layers),
        **_causal_keys(head),
        "draft_vocab_size": len(head.vocab),
        "block_size": options.block_size,
        "num_target_layers": target.num_layers,
        "dflash_config": inner,
    }
    return Published(config, tensors)
