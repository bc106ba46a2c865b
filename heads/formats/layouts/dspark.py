"""Reads DSpark as DeepSpec, SpecForge and the engines store it, and writes DeepSpec's layout."""

from dataclasses import dataclass, replace
from typing import Any

from drafthead.heads.base import Head
from drafthead.heads.dspark import DSpark
from drafthead.heads.formats.layouts import dflash
from drafthead.heads.formats.layouts.published import Published, flat_config, pick, require
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target
from drafthead.utils.schema import bounded

_NAMES = {
    "markov_w1.weight": "markov_head.markov_w1.weight",
    "markov_w2.weight": "markov_head.markov_w2.weight",
    "confidence.weight": "confidence_head.proj.weight",
    "confidence.bias": "confidence_head.proj.bias",
}


@dataclass(frozen=True)
class _Keys:
    markov_rank: int | None = bounded(None, low=0)
    sample_from_anchor: bool = True
    dspark_bonus_anchor: bool = False  # vLLM's word for the opposite


def _their_name(name: str) -> str:
    return _NAMES.get(name, name)


def is_dspark(config: dict[str, Any]) -> bool:
    """Says whether a DFlash config is really DSpark's.

    A DFlash head whose root's slot drafts too is DSpark at rank 0.
    """
    values = flat_config(config)
    return bool(
        values.get("markov_rank")
        or values.get("sample_from_anchor")
        or values.get("projector_type") == "dspark"
    )


def read(published: Published, target: Target) -> Head:
    values = flat_config(published.config)
    require(values, output_multiplier=1)
    keys = pick(_Keys, values)
    weights = Weights(published.tensors, published.spell)
    # GGUF states no rank, and the confidence is optional whatever a config says of it.
    table = weights.get(_their_name("markov_w1.weight"))
    rank = keys.markov_rank
    if rank is None:
        rank = 0 if table is None else table.shape[-1:].numel()
    confidence = "none"
    if (projection := weights.get(_their_name("confidence.weight"))) is not None:
        confidence = "state" if projection.numel() == target.hidden_size else "markov"
    options = {
        "markov_rank": rank,
        "sample_from_anchor": keys.sample_from_anchor and not keys.dspark_bonus_anchor,
        "confidence": confidence,
    }
    return dflash.read_body(published, target, "dspark", options, _their_name)


def write(head: Head, target: Target, engine: str) -> Published:
    assert isinstance(head, DSpark)
    published = dflash.write(head, target, engine, _their_name)
    config = published.config | {
        "architectures": ["Qwen3DSparkModel"],
        "mask_token_id": head.options.mask_token_id,
        "target_layer_ids": published.config["dflash_config"]["target_layer_ids"],
        "markov_rank": head.options.markov_rank,
        "markov_head_type": "vanilla",
        "sample_from_anchor": head.options.sample_from_anchor,
        "enable_confidence_head": head.options.confidence != "none",
        "confidence_head_with_markov": head.confidence_reads_markov,
    }
    return replace(published, config=config)
