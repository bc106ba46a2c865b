"""Turns a GGUF file's metadata into the settings of config.json and generation_config.json."""

import math
from typing import Any, TypeVar

import gguf

from drafthead.targets.kernels.cpu.quantize import Format
from drafthead.targets.loading.gguf.header import Header
from drafthead.targets.loading.gguf.tokenizer import end_ids, stated_id
from drafthead.utils.errors import DraftheadError

Number = TypeVar("Number", int, float)

_FILE_TYPES: dict[int, Format] = {
    gguf.LlamaFileType.MOSTLY_Q8_0: "int8",
    gguf.LlamaFileType.MOSTLY_Q4_0: "int4",
}
# Mistral's files say "llama". Each name is also the model type in transformers.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def weight_format(header: Header) -> Format:
    """Returns the kernel's format for the file's type, and refuses other types and split files."""
    if header.get("split.count", int, 1) > 1:
        raise DraftheadError("it is one part of a split file. Join them with llama-gguf-split.")
    file_type = header.get("general.file_type", int)
    if file_type in _FILE_TYPES:
        return _FILE_TYPES[file_type]
    labels = {known.value: known.name.partition("_")[2] for known in gguf.LlamaFileType}
    label = labels.get(file_type, f"type {file_type}")
    raise DraftheadError(
        f"it is in {label}, and only Q8_0 and Q4_0 files are supported.\n"
        "Use one of those, or the original model with or without --quantize."
    )


def model_config(header: Header) -> dict[str, Any]:
    """Returns what the model's config.json would hold, and refuses what the kernel cannot run."""
    architecture = header.get("general.architecture", str)
    if architecture not in _ARCHITECTURES:
        raise DraftheadError(
            f"its architecture is {architecture:.40}. Supported: {', '.join(_ARCHITECTURES)}."
        )

    def positive(key: str, kind: type[Number], default: Number | None = None) -> Number:
        value = header.get(f"{architecture}.{key}", kind, default)
        if not 0 < value < math.inf:
            raise DraftheadError(f"its {architecture}.{key} is {value}, and must be positive.")
        return value

    hidden_size = positive("embedding_length", int)
    num_heads = positive("attention.head_count", int)
    num_kv_heads = positive("attention.head_count_kv", int, num_heads)
    head_dim = positive("attention.key_length", int, hidden_size // num_heads)
    if num_heads % num_kv_heads or head_dim % 2:
        raise DraftheadError(
            f"no model has {num_heads} query heads and {num_kv_heads} KV heads of size {head_dim}."
        )
    # Each of these changes the forward, and the kernel computes only the value here.
    assumed: dict[str, object] = {
        "expert_count": 0,
        "attention.causal": True,
        "attention.sliding_window": 0,
        "rope.dimension_count": head_dim,
        "rope.scaling.attn_factor": 1,
    }
    _require(header, architecture, assumed)

    rope = {"rope_type": "default", "rope_theta": positive("rope.freq_base", float, 10000.0)}
    # As in llama.cpp, a factor without a type is linear scaling, and a factor of 0 is none.
    scaling = header.get(f"{architecture}.rope.scaling.type", str, "linear")
    if scaling != "none":
        _require(header, architecture, {"rope.scaling.type": "linear"})
        for key in "rope.scale_linear", "rope.scaling.factor":
            if header.get(f"{architecture}.{key}", float, 0.0):
                rope |= {"rope_type": "linear", "factor": positive(key, float)}

    return {
        "model_type": architecture,
        "vocab_size": _vocab_size(header),
        "hidden_size": hidden_size,
        "intermediate_size": positive("feed_forward_length", int),
        "num_hidden_layers": positive("block_count", int),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": positive("context_length", int),
        "rms_norm_eps": positive("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "attention_bias": architecture != "qwen2" and "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": architecture == "llama" and "blk.0.ffn_down.bias" in header.tensors,
        "tie_word_embeddings": "output.weight" not in header.tensors,
    } | _token_ids(header)


def generation_config(header: Header) -> dict[str, Any]:
    """Returns what the model's generation_config.json would hold.

    A file that states no way to sample decodes greedily.
    """
    _require(header, "general.sampling", {"mirostat": 0, "xtc_probability": 0})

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


def _require(header: Header, prefix: str, assumed: dict[str, object]) -> None:
    """Refuses a key that is stated with another value than the assumed one."""
    for key, value in assumed.items():
        stated = header.metadata.get(f"{prefix}.{key}", value)
        if stated != value:
            raise DraftheadError(
                f"its {prefix}.{key} is {stated!s:.40}, and only {value} is supported."
            )


def _vocab_size(header: Header) -> int:
    if "token_embd.weight" not in header.tensors:
        raise DraftheadError("it lacks the tensor token_embd.weight.")
    return header.tensors["token_embd.weight"].shape[0]


def _token_ids(header: Header) -> dict[str, Any]:
    size = _vocab_size(header)
    ends = sorted(end_ids(header, size))
    return {"bos_token_id": stated_id(header, "bos", size), "eos_token_id": ends or None}
