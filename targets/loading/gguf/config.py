"""Turns a GGUF file's metadata into the settings of config.json and generation_config.json."""

from typing import Any

from drafthead.targets.loading.gguf.architectures import Settings, architecture_of
from drafthead.targets.loading.gguf.header import Header
from drafthead.targets.loading.gguf.keys import Keys
from drafthead.targets.loading.gguf.tokenizer import end_ids, stated_id
from drafthead.utils.errors import DraftheadError

_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_YARN = {"beta_fast": 32, "beta_slow": 1, "ext_factor": 1, "attn_factor": 1, "log_multiplier": 0}


def model_config(header: Header) -> Settings:
    """Returns what the model's config.json would hold, and refuses what the kernel cannot run."""
    architecture = architecture_of(header)
    keys = Keys(header)
    for index in range(keys.num_layers):  # before anything takes time by their number
        header.tensor(f"blk.{index}.attn_norm.weight")
    hidden_size = keys.size("embedding_length")
    num_heads = keys.size("attention.head_count")
    kv_heads = set(keys.by_layer("attention.head_count_kv", num_heads)) - {0} or {num_heads}
    head_dim = keys.size("attention.key_length", hidden_size // num_heads)
    for count in kv_heads:
        if num_heads % count or head_dim % 2:
            raise DraftheadError(
                f"no model has {num_heads} query heads and {count} KV heads of size {head_dim}."
            )
    keys.require({"attention.causal": True})
    config = {
        "model_type": architecture.model_type,
        "vocab_size": _vocab_size(header),
        "hidden_size": hidden_size,
        "num_hidden_layers": keys.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(kv_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.positive("context_length", int),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "pad_token_id": None,
    } | _token_ids(header)
    for settings in architecture.settings:
        config |= settings(keys, config)
    return config


def _rope(keys: Keys) -> Settings:
    # As in llama.cpp, a factor without a type is linear scaling, and a factor of 0 is none.
    scaling = keys.header.get(f"{keys.prefix}.rope.scaling.type", str, "linear")
    if scaling == "longrope" or "rope_factors_long.weight" in keys.header.tensors:
        raise DraftheadError(
            "it has LongRoPE, whose frequencies change with the text's length, and the CPU kernel "
            "does not run that. Use the original model."
        )
    keys.require({"rope.scaling.attn_factor": 1})
    rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", float, 10000.0)}
    if scaling == "yarn":
        keys.require({f"rope.scaling.yarn_{key}": value for key, value in _YARN.items()})
        context = keys.positive("context_length", int)
        original = keys.positive("rope.scaling.original_context_length", int, context)
        factor = keys.positive("rope.scaling.factor", float)
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
        }
    if scaling != "none":
        keys.require({"rope.scaling.type": "linear"})
        for key in "rope.scale_linear", "rope.scaling.factor":
            if keys.get(key, float, 0.0):
                rope |= {"rope_type": "linear", "factor": keys.positive(key, float)}
    return rope


def generation_config(header: Header) -> dict[str, Any]:
    """Returns what the model's generation_config.json would hold.

    A file that states no way to sample decodes greedily.
    """
    Keys(header, "general.sampling").require({"mirostat": 0, "xtc_probability": 0})

    def stated(key: str) -> float:
        # Rounding undoes float32's, and llama.cpp takes a negative value for "off".
        return max(round(header.get(f"general.sampling.{key}", float), 6), 0.0)

    present = {key.removeprefix("general.sampling.") for key in header.metadata}
    config: dict[str, Any] = {
        ours: stated(theirs) for theirs, ours in _SAMPLING_KEYS.items() if theirs in present
    }
    if "top_k" in config:
        config["top_k"] = max(header.get("general.sampling.top_k", int), 0)
    if config:
        config["do_sample"] = config.get("temperature") != 0
    if "penalty_repeat" in present and header.get("general.sampling.penalty_last_n", int, -1):
        config["repetition_penalty"] = stated("penalty_repeat")
    if suppressed := header.get_list("tokenizer.ggml.suppress_tokens", int):
        config["suppress_tokens"] = [token for token in suppressed if token >= 0]
    return config | _token_ids(header)


def _vocab_size(header: Header) -> int:
    return header.tensor("token_embd.weight").shape[0]


def _token_ids(header: Header) -> dict[str, Any]:
    size = _vocab_size(header)
    ends = sorted(end_ids(header, size))
    return {"bos_token_id": stated_id(header, "bos", size), "eos_token_id": ends or None}
