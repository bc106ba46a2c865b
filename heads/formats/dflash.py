"""DFlash as its authors, vLLM, SGLang and SpecForge store it."""

from dataclasses import dataclass, field, replace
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
from drafthead.heads.kinds import build_head
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target


@dataclass(frozen=True)
class _Outer:
    dflash_config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Keys:
    target_layer_ids: tuple[int, ...]  # the layers whose outputs are read
    mask_token_id: int = bounded(low=0)
    block_size: int = bounded(16, low=2)
    draft_vocab_size: int | None = bounded(None)
    num_target_layers: int | None = bounded(None)


def read(published: Published, target: Target) -> Head:
    values = published.config | pick(_Outer, published.config).dflash_config
    require(values, is_causal=False, causal=False, sample_from_anchor=False, use_swa=False, use_aux_hidden_state=True)
    require(values, input_embedding_scale=1, attention_value_scale=1)
    llama, keys = read_llama(published.config), pick(_Keys, values)
    if "sliding_attention" in llama.layer_types and False not in (values.get("causal"), values.get("is_causal")):
        raise DraftheadError("its sliding layers see a block in one direction only, which drafthead cannot run.")
    check_sizes(target, hidden_size=llama.hidden_size, vocab_size=llama.vocab_size, num_layers=keys.num_target_layers)
    taps = inner_taps(tuple(i + 1 for i in keys.target_layer_ids), target)
    weights = Weights(published.tensors, published.spell)
    tables = Tables.take(weights, target, llama.hidden_size, keys.draft_vocab_size)
    options = {
        "num_layers": llama.num_hidden_layers,
        "block_size": keys.block_size,
        "mask_token_id": keys.mask_token_id,
        "previous_token_rank": 0,
    }
    config = tables.describe(HeadConfig("dflash", TargetRecord.of(target), llama.shape(), taps, 1, options))
    return weights.fill(build_head(config), tables.state | {"tap_scale": torch.ones(len(taps) * target.hidden_size)})


def write(head: Head, target: Target, engine: str) -> Published:
    tensors, options = body(head) | vocabulary_map(head), head.options
    tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scale")
    # Beside an embedding and no output matrix, llama.cpp would take the one for the other.
    if "d2t" in tensors or head.config.own_outputs or head.config.own_embedding:
        tensors[OUTPUT] = output_matrices(head)[0]
    config = {
        "architectures": ["DFlashDraftModel"],
        **write_llama(replace(head.config.layer, qk_norm=True), head.hidden_size, options.num_layers, target),
        "layer_types": ["full_attention"] * options.num_layers,
        "draft_vocab_size": len(head.vocab),
        "block_size": options.block_size,
        "num_target_layers": target.num_layers,
        "dflash_config": {
            "mask_token_id": options.mask_token_id,
            "target_layer_ids": [i - 1 for i in head.config.taps],
        },
    }
    return Published(config, tensors)
