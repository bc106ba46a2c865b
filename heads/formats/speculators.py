"""The speculators library's config. Its tensors are those of the kinds' own layouts."""

from dataclasses import dataclass, field
from typing import Any

import torch

from drafthead._errors import DraftheadError
from drafthead.heads.formats.launch import name_in_configs
from drafthead.heads.formats.published import EMBEDDING, Published, pick, warn
from drafthead.targets.target import Target

_EAGLE3_KEYS = (
    "draft_vocab_size target_hidden_size eagle_aux_hidden_state_layer_ids "
    "norm_before_fc fc_norm norm_output norm_before_residual"
)


@dataclass(frozen=True)
class _Keys:
    speculators_model_type: str
    transformer_layer_config: dict[str, Any] = field(default_factory=dict)
    speculators_config: dict[str, Any] = field(default_factory=dict)
    aux_hidden_state_layer_ids: tuple[int, ...] = ()  # DFlash's, which name the layer whose input is read


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the same head in its kind's own layout."""
    keys = pick(_Keys, config)
    if (kind := keys.speculators_model_type) not in ("eagle3", "dflash"):
        raise DraftheadError(f"it is a speculators head of the type {kind}, and drafthead reads eagle3 and dflash.")
    flat = config | keys.transformer_layer_config
    if isinstance(verifier := keys.speculators_config.get("verifier"), dict):
        flat["base_model_name_or_path"] = verifier.get("name_or_path")
    if kind == "eagle3":
        if "norm_before_residual" not in config:
            warn("the head does not state norm_before_residual: taking false as speculators does, unlike vLLM.")
        return flat | {"architectures": ["LlamaForCausalLMEagle3"]}
    ids = [i - 1 for i in keys.aux_hidden_state_layer_ids] or None
    inner = {"target_layer_ids": ids, "causal": False if config.get("sliding_window_non_causal") else None}
    return {"block_size": 8} | flat | {"architectures": ["DFlashDraftModel"], "dflash_config": inner}


def nest(published: Published, kind: str, target: Target, draft_tokens: int) -> Published:
    layer, tensors = dict(published.config), published.tensors
    own: dict[str, Any]
    del layer["architectures"]
    if kind == "eagle3":
        del layer["eagle_config"]
        # The library does not report a missing embedding, nor does it take the target's in its place.
        tensors = {EMBEDDING: target.embed(torch.arange(target.vocab_size, device=target.device))} | tensors
        own = {"architectures": ["Eagle3Speculator"]} | {key: layer.pop(key) for key in _EAGLE3_KEYS.split()}
    else:
        inner = layer.pop("dflash_config")
        own = {key: layer.pop(key) for key in ("draft_vocab_size", "block_size")} | {
            "architectures": ["DFlashSpeculator"],
            "aux_hidden_state_layer_ids": [i + 1 for i in inner["target_layer_ids"]],
            "mask_token_id": inner["mask_token_id"],
            "sliding_window_non_causal": True,  # else vLLM makes every layer causal, sliding or not
        }
    settings = {
        "algorithm": kind,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
        "verifier": {"name_or_path": name_in_configs(target), "architectures": [type(target.model).__name__]},
    }
    stamp = {"speculators_model_type": kind, "speculators_version": "0.9.0", "dtype": layer["dtype"]}
    return Published(stamp | own | {"speculators_config": settings, "transformer_layer_config": layer}, tensors)
