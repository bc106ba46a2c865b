"""Converts configs from and to the speculators library's. Tensors keep their kind's layout."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from drafthead.heads.formats.engines.launch import name_in_configs
from drafthead.heads.formats.layouts import dflash2
from drafthead.heads.formats.layouts.published import BLOCK_KINDS, EMBEDDING, Published, pick
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

_EAGLE3_KEYS = (
    "draft_vocab_size target_hidden_size eagle_aux_hidden_state_layer_ids "
    "norm_before_fc fc_norm norm_output norm_before_residual"
)
_DSPARK_KEYS = "markov_rank markov_head_type sample_from_anchor enable_confidence_head confidence_head_with_markov"
# For each type: the architecture in its kind's own layout, and in the library's.
_ARCHITECTURES = {
    "eagle3": ("LlamaForCausalLMEagle3", "Eagle3Speculator"),
    "dflash": ("DFlashDraftModel", "DFlashSpeculator"),
    "dspark": ("Qwen3DSparkModel", "DSparkSpeculator"),
    "dflash2": ("DFlash2DraftModel", "DFlash2DraftModel"),
}


@dataclass(frozen=True)
class _Keys:
    speculators_model_type: str
    transformer_layer_config: dict[str, Any] = field(default_factory=dict)
    speculators_config: dict[str, Any] = field(default_factory=dict)
    # DFlash's, which name the layer whose input is read.
    aux_hidden_state_layer_ids: tuple[int, ...] = ()
    block_size: int = 8
    sliding_window_non_causal: bool | None = None
    sample_from_anchor: bool = False  # files without the key are older than the choice


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the same head in its kind's own layout."""
    keys = pick(_Keys, config)
    kind = keys.speculators_model_type
    if kind not in _ARCHITECTURES:
        raise DraftheadError(
            f"it is a speculators head of the type {kind}, and drafthead reads {', '.join(_ARCHITECTURES)}."
        )
    flat = config | keys.transformer_layer_config | {"architectures": [_ARCHITECTURES[kind][0]]}
    if isinstance(verifier := keys.speculators_config.get("verifier"), dict):
        flat["base_model_name_or_path"] = verifier.get("name_or_path")
    if kind == "eagle3":
        if "norm_before_residual" not in config:
            warnings.warn(
                "the head does not state norm_before_residual: taking false as speculators does, unlike vLLM.",
                stacklevel=2,
            )
        return flat
    if not keys.aux_hidden_state_layer_ids:
        raise DraftheadError("aux_hidden_state_layer_ids is missing.")
    non_causal = keys.sliding_window_non_causal
    if non_causal is None:
        non_causal = kind == "dflash2"
    return flat | {
        "block_size": keys.block_size,
        "sample_from_anchor": keys.sample_from_anchor,
        # The library trains full layers without a causal mask, whatever this key says.
        "is_causal": False if non_causal else None,
        "target_layer_ids": [tap - 1 for tap in keys.aux_hidden_state_layer_ids],
    }


def _take_block_keys(layer: dict[str, Any], kind: str) -> dict[str, Any]:
    inner = layer.pop("dflash_config")
    own = {
        "draft_vocab_size": layer.pop("draft_vocab_size"),
        "block_size": layer.pop("block_size"),
        "aux_hidden_state_layer_ids": [index + 1 for index in inner["target_layer_ids"]],
        "mask_token_id": inner["mask_token_id"],
        # If false, vLLM makes every layer causal, sliding or not.
        "sliding_window_non_causal": not layer.pop("is_causal"),
    }
    if kind == "dspark":
        del layer["mask_token_id"], layer["target_layer_ids"]
        own |= {key: layer.pop(key) for key in _DSPARK_KEYS.split()}
    if kind == "dflash2":
        own |= {key: inner[key] for key in dflash2.OWN_KEYS}
    return own


def nest(published: Published, kind: str, target: Target, draft_tokens: int) -> Published:
    """Returns the same head in the library's layout."""
    layer = dict(published.config)
    tensors = published.tensors
    del layer["architectures"]
    own: dict[str, Any] = {"architectures": [_ARCHITECTURES[kind][1]]}
    if kind in BLOCK_KINDS:
        own |= _take_block_keys(layer, kind)
    else:
        del layer["eagle_config"]
        # The library neither reports a missing embedding nor takes the target's in its place.
        tensors = {
            EMBEDDING: target.embed(torch.arange(target.vocab_size, device=target.device))
        } | tensors
        own |= {key: layer.pop(key) for key in _EAGLE3_KEYS.split()}
    settings = {
        "algorithm": kind,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
        "verifier": {
            "name_or_path": name_in_configs(target),
            "architectures": [type(target.model).__name__],
        },
    }
    stamp = {
        "speculators_model_type": kind,
        "speculators_version": "0.9.0",
        "dtype": layer["dtype"],
    }
    return Published(
        stamp | own | {"speculators_config": settings, "transformer_layer_config": layer}, tensors
    )
