"""Refuses, by name, the published variants of heads that drafthead does not build."""

import re
from typing import Any

from drafthead.heads.formats.layouts.published import flat_config
from drafthead.utils.errors import DraftheadError

# Architectures whose forward pass has been compared with ours.
_KNOWN = re.compile(
    r"(Eagle3?)?(Llama|Mistral|Mixtral|Qwen2|Qwen3)ForCausalLM(Eagle3?)?|Qwen3(Eagle3|DSpark)Model"
    r"|(Eagle3|DFlash2?|DSpark)(Speculator|DraftModel)|MedusaModel"
)
_DRAFTER = re.compile(r"Draft|DFlash|DSpark|DSpine|XPress|Assistant|Speculator")


def _architectures(config: dict[str, Any]) -> list[str]:
    stated = config.get("architectures")
    return [str(name) for name in stated] if isinstance(stated, list) else []


def _variant(config: dict[str, Any]) -> str | None:
    architecture = " ".join(_architectures(config))
    values = flat_config(config)
    if "Gemma4" in architecture and "Assistant" in architecture:
        return f"{architecture}, Gemma 4's own drafter, which attends to the target's KV cache"
    if "Gemma4" in architecture:
        return f"{architecture}, a head on Gemma 4's own layers"
    if str(values.get("model_type")).startswith("deepseek_v4"):
        return "a head on DeepSeek-V4's own layers"
    if values.get("kv_lora_rank"):
        return "a head with latent attention (MLA)"
    if values.get("parallel_drafting") or "PEagle" in architecture:
        return "P-EAGLE"
    if values.get("projector_type") not in (None, "dspark"):
        return f"DFlash with a {values['projector_type']} projector"
    if values.get("markov_head_type") not in (None, "vanilla"):
        return f"DSpark with a {values['markov_head_type']} Markov head"
    if values.get("attention_sink_bias") or values.get("add_swa_attention_sink_bias"):
        return "a head with attention sinks"
    if "DFlash" in architecture and values.get("no_rope_layers"):
        return "DFlash with layers that have no RoPE"
    if "Qwen3Eagle3Model" in architecture and values.get("num_hidden_layers") not in (None, 1):
        return "DeepSpec's EAGLE-3 with several layers, each of which reads the embedding"
    return None


def refuse_variant(config: dict[str, Any]) -> None:
    if variant := _variant(config):
        raise DraftheadError(f"it is {variant}: a variant that drafthead does not build.")


def unknown_architecture(config: dict[str, Any]) -> str | None:
    """Returns the likeliest reason why a head's tensors do not fit, if its config gives one."""
    for name in _architectures(config):
        if not _KNOWN.fullmatch(name):
            return f"Its architecture is {name}, a variant that drafthead does not know."
    return None


def names_a_drafter(config: dict[str, Any]) -> bool:
    return any(_DRAFTER.search(name) for name in _architectures(config))
