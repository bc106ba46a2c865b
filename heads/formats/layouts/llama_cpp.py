"""Reads and writes EAGLE-3, DFlash, DSpark and DFlash 2 as llama.cpp's GGUF files."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.formats.layouts import dflash2
from drafthead.heads.formats.layouts.published import Published, flat_config, require
from drafthead.targets.kernels.cpu.matrix import survives_float16
from drafthead.targets.models.rotary import frequencies
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

_NAMES = {
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens": "token_embd",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
# The endings of names that are no module's weight or bias.
_ENDINGS = {
    "attention_conv.base_kernel": "attn_conv_base",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
}
# Each follows the architecture's name in the file.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "vocab_size": "vocab_size",
    "eagle_aux_hidden_state_layer_ids": "target_layers",
    "target_hidden_size": "target_hidden_size",
    "norm_before_fc": "norm_before_fc",
    "norm_before_residual": "norm_before_residual",
    "block_size": "block_size",
    "sliding_window": "attention.sliding_window",
    "is_causal": "attention.causal",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "sample_from_anchor": "sample_from_anchor",
    "enable_confidence_head": "has_confidence_head",
    **{key: key for key in dflash2.OWN_KEYS},
}
_PATTERN = "attention.sliding_window_pattern"
_DIVISORS = "rope_freqs.weight"
_MASK = "tokenizer.ggml.mask_token_id"


def library() -> Any:
    """Returns the gguf package, which is an optional dependency."""
    try:
        import gguf
    except ImportError as error:
        raise DraftheadError(
            "GGUF files need the gguf package. Install it: pip install gguf"
        ) from error
    return gguf


def _their_name(name: str) -> str:
    for ours, theirs in _ENDINGS.items():
        if name.endswith(ours):
            return name.removesuffix(ours).replace("layers.", "blk.") + theirs
    stem, dot, last = name.rpartition(".")
    if inside := re.fullmatch(r"layers\.(\d+)\.(.+)", stem):
        return f"blk.{inside[1]}.{_IN_LAYERS.get(inside[2], inside[2])}.{last}"
    return _NAMES.get(stem, stem) + dot + last


def _regroup(tensors: dict[str, Tensor], groups: tuple[int, int]) -> None:
    """Reorders q and k rows: llama.cpp's EAGLE-3 rotates neighbours, ours half a head apart."""
    for name in "blk.0.attn_q.weight", "blk.0.attn_k.weight":
        if name in tensors and len(tensors[name]) % (groups[0] * groups[1]) == 0:
            tensors[name] = tensors[name].unflatten(0, (-1, *groups)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer: Any, target: Target) -> None:
    """Writes the vocabulary, from which llama.cpp takes its size and prints drafts.

    Prompts go through the target's own tokenizer.
    """
    tokenizer = target.tokenizer
    types = library().TokenType
    known = {index: token for token, index in tokenizer.get_vocab().items()} if tokenizer else {}
    special = set(tokenizer.all_special_ids) if tokenizer else set()
    backend = (
        json.loads(tokenizer.backend_tokenizer.to_str())
        if hasattr(tokenizer, "backend_tokenizer")
        else {}
    )
    merges = (
        backend["model"].get("merges")
        if "ByteLevel" in json.dumps(backend.get("decoder"))
        else None
    )
    writer.add_tokenizer_model("gpt2" if merges else "llama")
    writer.add_tokenizer_pre("default")
    ids = range(target.vocab_size)
    writer.add_token_list([known.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types(
        [
            types.CONTROL if i in special else types.NORMAL if i in known else types.UNUSED
            for i in ids
        ]
    )
    if merges:
        writer.add_token_merges(
            [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
        )
    for role in "bos", "eos":
        if (index := getattr(tokenizer, f"{role}_token_id", None)) is not None:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", index)


def _add_tensor(writer: Any, name: str, x: Tensor, dtype: torch.dtype | None) -> None:
    if x.ndim != 2:
        writer.add_tensor(name, (x.float() if x.is_floating_point() else x).numpy())
    elif dtype == torch.bfloat16:
        writer.add_tensor(
            name,
            x.to(dtype).view(torch.uint8).numpy(),
            raw_dtype=library().GGMLQuantizationType.BF16,
        )
    else:
        writer.add_tensor(
            name,
            x.to(
                dtype or (torch.float16 if survives_float16(x.float()) else torch.float32)
            ).numpy(),
        )


def write_gguf(
    published: Published, kind: str, target: Target, path: Path, dtype: torch.dtype | None
) -> None:
    architecture = "eagle3" if kind == "eagle3" else "dflash"
    config = flat_config(published.config)
    writer = library().GGUFWriter(path, architecture)
    tensors = {_their_name(name): x.cpu() for name, x in published.tensors.items() if name != "t2d"}
    head_dim = config["head_dim"]
    rope = config["rope_parameters"]
    context = config["max_position_embeddings"]
    keys = {theirs: config[ours] for ours, theirs in _KEYS.items() if ours in config}
    keys |= {
        "attention.value_length": head_dim,
        "rope.dimension_count": head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    # Every scaling comes down to a divisor for each frequency, and one factor.
    if rope["rope_type"] != "default":
        scaled, keys["rope.scaling.attn_factor"] = frequencies(head_dim, context, rope)
        plain, _ = frequencies(
            head_dim, context, {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        )
        tensors[_DIVISORS] = plain / scaled
    if "d2t" in tensors:  # ids here, and not offsets
        tensors["d2t"] = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
    if (confidence := tensors.get("conf_proj.weight")) is not None:
        # llama.cpp's confidence always reads the Markov row, behind the state.
        missing = config["hidden_size"] + config["markov_rank"] - confidence.shape[1]
        tensors["conf_proj.weight"] = torch.nn.functional.pad(confidence, (0, missing))
    if kind == "eagle3":
        _regroup(tensors, (2, head_dim // 2))
    else:
        keys["target_layers"] = [i + 1 for i in config["target_layer_ids"]]
        writer.add_uint32(_MASK, config["mask_token_id"])
        if "sliding_window" in config:
            keys[_PATTERN] = [layer == "sliding_attention" for layer in config["layer_types"]]
        if "mrope_section" in (getattr(target.config, "rope_parameters", None) or {}):
            # Such a target hands over four positions a token.
            keys["rope.dimension_sections"] = [head_dim // 2, 0, 0, 0]
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    _add_tokenizer(writer, target)
    for name, x in tensors.items():
        _add_tensor(writer, name, x.contiguous(), dtype)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read_rope(get: Callable[[str], Any], divisors: Tensor | None) -> dict[str, Any] | None:
    if divisors is not None:  # LongRoPE is the one type that lists them
        listed = {
            "short_factor": divisors.tolist(),
            "long_factor": divisors.tolist(),
            "factor": 1.0,
        }
        reach = {"original_max_position_embeddings": get("context_length")}
        return (
            {"rope_type": "longrope", "attention_factor": get("rope.scaling.attn_factor") or 1.0}
            | listed
            | reach
        )
    if (kind := get("rope.scaling.type")) in (None, "none"):
        return None
    reach = (
        {"original_max_position_embeddings": get("rope.scaling.original_context_length")}
        if kind == "yarn"
        else {}
    )
    return {"rope_type": kind, "factor": get("rope.scaling.factor")} | reach


def _block_keys(own: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    architecture = "DFlashDraftModel"
    if "selector_hidden.weight" in tensors:
        architecture = "DFlash2DraftModel"
    elif "markov_w1.weight" in tensors:
        architecture = "Qwen3DSparkModel"
    keys = {
        "architectures": [architecture],
        "mask_token_id": own.get(_MASK),
        "target_layer_ids": [tap - 1 for tap in own.get("target_layers", [])],
        "hidden_act": own.get("hidden_activation"),
        "is_causal": bool(own.get("attention.causal")),  # one for all layers, sliding or not
    }
    if not keys["target_layer_ids"]:
        raise DraftheadError("dflash.target_layers is missing.")
    if own.get("attention.sliding_window"):
        if not isinstance(own.get(_PATTERN), list):
            raise DraftheadError(f"it has a sliding window, and no list in dflash.{_PATTERN}.")
        keys["layer_types"] = [
            "sliding_attention" if slides else "full_attention" for slides in own[_PATTERN]
        ]
    return keys


def read_gguf(path: Path) -> Published:
    """Returns a GGUF head's config and float32 tensors, in its kind's own layout."""
    library()
    from drafthead.targets.loading.gguf.header import dequantize, read_header

    try:
        header = read_header(path)
    except DraftheadError as error:
        raise DraftheadError(f"{path.name} is damaged: {error}") from error
    if (kind := header.metadata.get("general.architecture")) not in ("eagle3", "dflash"):
        raise DraftheadError(
            f"it holds a {kind} model, and drafthead reads GGUF heads of eagle3 and dflash."
        )
    tensors = {
        name: torch.from_numpy(dequantize(x.data, x.type)).view(x.shape)
        for name, x in header.tensors.items()
    }
    own = {key.removeprefix(f"{kind}."): value for key, value in header.metadata.items()}
    require(own, **{"attention.value_scale": 1, "hyper_connection.count": 0})
    config = {ours: own.get(theirs) for ours, theirs in _KEYS.items()}
    config["head_dim"] = config["head_dim"] or own.get("rope.dimension_count")
    require(own, **{"rope.dimension_count": config["head_dim"]})
    config["rope_scaling"] = _read_rope(own.get, tensors.pop(_DIVISORS, None))
    if "d2t" in tensors:
        config["draft_vocab_size"] = len(tensors["d2t"])
        tensors["d2t"] = tensors["d2t"] - torch.arange(len(tensors["d2t"]))
    if kind == "eagle3":
        _regroup(tensors, (max((config["head_dim"] or 0) // 2, 1), 2))
        return Published(
            config | {"architectures": ["LlamaForCausalLMEagle3"]}, tensors, _their_name
        )
    return Published(config | _block_keys(own, tensors), tensors, _their_name)
