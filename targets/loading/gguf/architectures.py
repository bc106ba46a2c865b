"""The architectures of GGUF files: each one's model in transformers, its settings and its names."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from drafthead.targets.loading.gguf.header import Header, dequantize
from drafthead.targets.loading.gguf.keys import Keys
from drafthead.utils.errors import DraftheadError

Settings = dict[str, Any]

# Scaled RoPE in Llama 3 and Gemma 4 is stored as a divisor for each frequency.
ROPE_DIVISORS = "rope_freqs.weight"


def _dense(keys: Keys, _: Settings) -> Settings:
    keys.require({"expert_count": 0})
    return {"intermediate_size": keys.size("feed_forward_length")}


def _experts(keys: Keys, _: Settings, top_k: str = "num_experts_per_tok") -> Settings:
    count = keys.size("expert_count")
    return {
        "num_experts": count,
        top_k: keys.size("expert_used_count", most=count),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def _layer_types(flags: list[bool], flagged: str) -> list[str]:
    return [flagged if flag else "full_attention" for flag in flags]


def _whole_attention(keys: Keys, common: Settings) -> Settings:
    keys.require({"attention.sliding_window": 0, "rope.dimension_count": common["head_dim"]})
    has_bias = "blk.0.attn_output.bias" in keys.header.tensors
    return {"attention_bias": has_bias}


def _llama(keys: Keys, _: Settings) -> Settings:
    return {"mlp_bias": "blk.0.ffn_down.bias" in keys.header.tensors}


def _qwen3_moe(keys: Keys, common: Settings) -> Settings:
    return _experts(keys, common) | {"norm_topk_prob": True}


def _partial_rope(keys: Keys, common: Settings) -> Settings:
    head_dim = common["head_dim"]
    if (turned := keys.size("rope.dimension_count", head_dim, head_dim)) % 2:
        raise keys.refusal("rope.dimension_count", "must be even")
    factor = turned / head_dim
    rope = common["rope_parameters"] | {"partial_rotary_factor": factor}
    return {"rope_parameters": rope, "partial_rotary_factor": factor}


def _phi3(keys: Keys, _: Settings) -> Settings:
    """llama.cpp leaves the window out, and the original model does not."""
    return {"sliding_window": max(keys.get("attention.sliding_window", int, 0), 0) or None}


def _delta_net(keys: Keys, _: Settings) -> Settings:
    keys.require({"attention.sliding_window": 0})
    value_heads = keys.size("ssm.time_step_rank")
    if value_heads % (key_heads := keys.size("ssm.group_count")):
        raise keys.refusal("ssm.group_count", f"must divide its {value_heads} value heads")
    recurrent = keys.pattern("attention.recurrent_layers", keys.size("full_attention_interval", 4))
    return {
        "layer_types": _layer_types(recurrent, "linear_attention"),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": max(keys.size("ssm.inner_size") // value_heads, 1),
    }


def _shared_expert(keys: Keys, _: Settings) -> Settings:
    return {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}


def _lfm2(keys: Keys, _: Settings) -> Settings:
    kv_heads = keys.by_layer("attention.head_count_kv")
    return {
        "layer_types": _layer_types([not count for count in kv_heads], "conv"),
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "block_auto_adjust_ff_dim": False,
    }


def _gemma(keys: Keys, common: Settings) -> Settings:
    keys.require({"rope.dimension_count": common["head_dim"]})
    key = "attention.sliding_window_pattern"
    window = keys.count("attention.sliding_window")
    sliding = keys.pattern(key, keys.size(key, 6) if window and not keys.is_list(key) else 1)
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", float, 1e4)}
    is_capped = keys.get("final_logit_softcapping", float, 0.0)
    return {
        "layer_types": _layer_types(sliding, "sliding_attention"),
        "sliding_window": window or common["max_position_embeddings"],
        "rope_parameters": {
            "sliding_attention": local,
            "full_attention": common["rope_parameters"],
        },
        "final_logit_softcapping": (
            keys.positive("final_logit_softcapping", float) if is_capped else None
        ),
    }


def _gemma3(keys: Keys, common: Settings) -> Settings:
    """Files do not state the scale of the scores, and only the 27B has another than usual."""
    is_27b = keys.num_layers == 62
    width = common["hidden_size"] // common["num_attention_heads"]
    return {"query_pre_attn_scalar": width if is_27b else common["head_dim"]}


def _proportional_rope(keys: Keys, rope: Settings) -> Settings:
    """The divisor is 1 for the frequencies that turn, and huge for the rest."""
    tensor = keys.header.tensor(ROPE_DIVISORS)
    divisors = dequantize(tensor.data, tensor.type).flatten()
    turning = int((divisors == 1).sum())
    if rope["rope_type"] != "default" or not (divisors[turning:] > 1e20).all():
        raise DraftheadError("its RoPE is scaled in another way than Gemma 4's.")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def _gemma4(keys: Keys, common: Settings) -> Settings:
    kinds = common["layer_types"]
    if kinds[-1] != "full_attention":
        raise keys.refusal("attention.sliding_window_pattern", "must end in a layer without one")
    head_dim = keys.size("attention.key_length_swa")
    keys.require({"rope.dimension_count_swa": head_dim})
    kv_heads = keys.by_layer("attention.head_count_kv")
    widths = keys.by_layer("feed_forward_length")
    rope = common["rope_parameters"]
    first_full = kinds.index("full_attention")
    settings = {
        "head_dim": head_dim,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[0] or 1,
        "num_global_key_value_heads": kv_heads[-1] or 1,
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.header.tensors,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", len(kinds) - 1),
        "intermediate_size": widths[0] or 1,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": common["vocab_size"],
        "rope_parameters": rope
        | {"full_attention": _proportional_rope(keys, rope["full_attention"])},
    }
    if keys.count("expert_count"):
        settings |= _experts(keys, common, "top_k_experts") | {"enable_moe_block": True}
    return settings


# A file's name for each module or tensor in transformers. Those of a layer go behind "blk.N.".
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate_up", "down")},
}
_QWEN3_5_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_GEMMA_NAMES = _NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{x}": f"post_ffw_norm{x}" for x in ("", "_1", "_2")},
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **{f"experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate_up", "down")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
}
_LFM2_NAMES = _NAMES | {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.out_proj": "attn_output",
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}


class Architecture(NamedTuple):
    model_type: str
    # Each adds to the settings that all models have, or replaces some.
    settings: tuple[Callable[[Keys, Settings], Settings], ...]
    names: Mapping[str, str] = _NAMES
    interleaved_rope: bool = False  # whether the two channels that turn together lie side by side


_ARCHITECTURES = {
    # Mistral's files say "llama" too, and state no window.
    "llama": Architecture("llama", (_whole_attention, _dense, _llama), interleaved_rope=True),
    "smollm3": Architecture("smollm3", (_whole_attention, _dense), interleaved_rope=True),
    "phi3": Architecture("phi3", (_partial_rope, _dense, _phi3)),
    "lfm2": Architecture("lfm2", (_whole_attention, _dense, _lfm2), _LFM2_NAMES),
    "qwen2": Architecture("qwen2", (_whole_attention, _dense)),
    "qwen3": Architecture("qwen3", (_whole_attention, _dense)),
    "qwen3moe": Architecture("qwen3_moe", (_whole_attention, _qwen3_moe)),
    "qwen35": Architecture("qwen3_5_text", (_partial_rope, _delta_net, _dense), _QWEN3_5_NAMES),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", (_partial_rope, _delta_net, _experts, _shared_expert), _QWEN3_5_NAMES
    ),
    "gemma3": Architecture("gemma3_text", (_gemma, _dense, _gemma3), _GEMMA_NAMES),
    "gemma4": Architecture("gemma4_text", (_gemma, _gemma4), _GEMMA_NAMES),
}


def architecture_of(header: Header) -> Architecture:
    name = header.get("general.architecture", str)
    if name not in _ARCHITECTURES:
        known = ", ".join(sorted(_ARCHITECTURES))
        raise DraftheadError(f"its architecture is {name:.40}. Supported: {known}.")
    return _ARCHITECTURES[name]
