"""Reads and writes Medusa as its own repository and vLLM store it."""

import re
from dataclasses import dataclass
from itertools import count, takewhile

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, LayerShape, TargetRecord
from drafthead.heads.formats.engines.launch import name_in_configs
from drafthead.heads.formats.layouts.published import (
    OUTPUT,
    Published,
    Tables,
    body,
    check_sizes,
    output_matrices,
    pick,
)
from drafthead.heads.kinds import build_head
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class _Keys:
    medusa_num_heads: int | None = bounded(None)
    medusa_num_layers: int | None = bounded(None)
    num_heads: int | None = bounded(None)
    num_hidden_layers: int = bounded(1)
    hidden_size: int | None = bounded(None)
    original_lm_head: bool = False


def _their_name(name: str, original: bool) -> str:
    return (
        name.removeprefix("blocks.") if original else re.sub(r"(\d+)\.linear", r"layers.\1", name)
    )


def _output_name(index: int, layers: int, original: bool) -> str:
    return f"{index}.{layers}.weight" if original else f"lm_heads.{index}.weight"


def read(published: Published, target: Target) -> Head:
    keys = pick(_Keys, published.config)
    weights = Weights(published.tensors)
    check_sizes(target, hidden_size=keys.hidden_size)
    original = not any(name.startswith("blocks.") for name in published.tensors)
    layers = keys.medusa_num_layers or (1 if original else keys.num_hidden_layers)
    # The authors' own files hold more heads than their configs say.
    present = takewhile(
        lambda h: _their_name(f"blocks.{h}.0.linear.weight", original) in weights, count()
    )
    heads = max(len(list(present)), keys.medusa_num_heads or keys.num_heads or 1)
    names = [_output_name(h, layers, original) for h in range(heads)]
    if keys.original_lm_head:
        names = [OUTPUT] if OUTPUT in weights else names[:1]
    elif original and not any(name in weights for name in names):
        names = []  # the authors' later trainer shares the target's lm_head
    ids = torch.arange(target.vocab_size)
    if (token_map := weights.get("token_map")) is not None:
        ids = weights.take("token_map", [token_map.numel()], floating=False).long()
    outputs = []
    for name in names:
        whole = (found := weights.get(name)) is not None and found.shape[:1] == (target.vocab_size,)
        rows = weights.take(name, [target.vocab_size if whole else len(ids), target.hidden_size])
        outputs.append(rows[ids.clamp(0, len(rows) - 1)] if len(rows) > len(ids) else rows)
    tables = Tables.of(target, ids, outputs)
    options = {"num_heads": heads, "num_layers": layers}
    config = HeadConfig(
        "medusa", TargetRecord.of(target), LayerShape.like(target), (target.num_layers,), 1, options
    )
    head = build_head(tables.describe(config))
    zero_biases = {name: x for name, x in head.state_dict().items() if name.endswith(".bias")}
    unbiased = (
        not original
        and not published.config.get("medusa_fc_bias")
        and "blocks.0.layers.0.bias" not in weights
    )
    return weights.fill(
        head,
        tables.state | (zero_biases if unbiased else {}),
        lambda name: _their_name(name, original),
    )


def write(head: Head, target: Target, engine: str) -> Published:
    original = engine == "medusa"
    heads = head.options.num_heads
    layers = head.options.num_layers
    tensors = body(head, lambda name: _their_name(name, original))
    outputs = output_matrices(head)
    if original and len(outputs) == 1:
        outputs *= heads
    tensors |= {_output_name(h, layers, original): rows for h, rows in enumerate(outputs)}
    # vLLM takes any key with "num" and "heads" or "layers" for one of these two counts, so there
    # must be no other.
    config = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "base_model_name_or_path": name_in_configs(target),
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "medusa_num_heads" if original else "num_heads": heads,
        "medusa_num_layers" if original else "num_hidden_layers": layers,
        "medusa_fc_bias": True,
        "original_lm_head": not original and len(outputs) == 1,
    }
    if len(head.vocab) < target.vocab_size:
        tensors["token_map"] = head.vocab
        config["truncated_vocab_size"] = len(head.vocab)
    return Published(config, tensors)
