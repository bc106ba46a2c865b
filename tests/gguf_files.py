"""Tiny GGUF files, written and quantized by the gguf package."""

import copy

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

import tiny

FLOATS = (Type.F32, Type.F16, Type.BF16)
CONVOLUTIONS = ("conv.weight", "conv1d.weight")
ARCHITECTURES = {
    "mistral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
# Settings that files do not state, since llama.cpp takes them for granted.
AS_IN_FILES = {
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True},
    "smollm3": {"no_rope_layer_interval": 4},
    "lfm2": {"conv_bias": False, "block_auto_adjust_ff_dim": False},
}
RENAMED = {
    "dt_bias": "dt_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "experts.down_proj": "experts.down_proj.weight",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
}
MTP_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


def vocabulary(pre, merges=("Ġ Ġ",), words=(), controls=("<start>", "<end>", "<|eot_id|>")):
    """The keys of a byte-level vocabulary: every byte, what the merges make, words and controls."""
    merged = [merge.replace(" ", "") for merge in merges]
    ordinary = [*sorted(ByteLevel.alphabet()), *merged, *words]
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": pre,
        "token_list": [*ordinary, *controls],
        "token_types": [1] * len(ordinary) + [3] * len(controls),
        "token_merges": list(merges),
        "bos_token_id": len(ordinary),
        "eos_token_id": len(ordinary) + 1,
        "add_bos_token": True,
        "chat_template": tiny.CHAT_TEMPLATE,
    }


def sentencepiece():
    """The keys of a SentencePiece vocabulary, whose later pieces have the higher scores."""
    pieces = ["▁", "a", "b", "c", "<", "s", ">", "<s", "▁▁", "▁a", "ab", "bc"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return {
        "tokenizer_model": "llama",
        "token_list": [*tokens, "<|end|>"],
        "token_types": [2, 3, 3] + [6] * 256 + [1] * len(pieces) + [3],
        "token_scores": [float(index) for index in range(len(tokens) + 1)],
    }


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_keys(writer, keys):
    """Each key is one of the writer's add_* methods. A value of None is left out."""
    for key, value in keys.items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)


def rounded(weight, kind):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def mtp_tensors(weights, layer):
    """A random MTP module as Qwen3.5's checkpoints hold it, in the shapes of one of their layers."""
    prefix = f"model.layers.{layer}."
    hidden = len(weights["model.norm.weight"])
    shapes = dict.fromkeys(MTP_NAMES, (hidden,)) | {"mtp.fc.weight": (hidden, 2 * hidden)}
    for name, weight in weights.items():
        if name.startswith(prefix):
            shapes[name.replace(prefix, "mtp.layers.0.")] = weight.shape
    return {name: 0.05 * torch.randn(shape) for name, shape in shapes.items()}


def model_keys(model, architecture):
    """The keys that llama.cpp's converter writes, as the writer's add_* methods."""
    config = model.config.to_dict()
    kinds = config.get("layer_types") or []
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "block_count": config["num_hidden_layers"],
        "head_count": config["num_attention_heads"],
        "head_count_kv": config["num_key_value_heads"],
        "key_length": head_dim,
        "layer_norm_rms_eps": config.get("rms_norm_eps") or config["norm_eps"],
        "rope_freq_base": rope["rope_theta"],
        "sliding_window": config.get("sliding_window"),
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok") or config.get("top_k_experts"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "shortconv_l_cache": config.get("conv_L_cache"),
    }
    if architecture in ("phi3", "qwen35", "qwen35moe"):
        keys["rope_dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if architecture == "lfm2":
        keys["head_count_kv"] = [keys["head_count_kv"] * (kind != "conv") for kind in kinds]
    if architecture.startswith("qwen35"):
        keys |= {
            "full_attention_interval": kinds.index("full_attention") + 1,
            "ssm_conv_kernel": config["linear_conv_kernel_dim"],
            "ssm_state_size": config["linear_key_head_dim"],
            "ssm_group_count": config["linear_num_key_heads"],
            "ssm_time_step_rank": config["linear_num_value_heads"],
            "ssm_inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }
    if architecture.startswith("gemma"):
        keys["sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture == "gemma4":
        layers = model.model.layers
        groups = [layer.self_attn.num_key_value_groups for layer in layers]
        keys |= {
            "key_length": layers[-1].self_attn.head_dim,
            "key_length_swa": head_dim,
            "head_count_kv": [keys["head_count"] // size for size in groups],
            "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
            "shared_kv_layers": config["num_kv_shared_layers"],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        }
    return keys


def tiled(values, name, config):
    """Puts the first value head of every key head first, then the second ones, and so on."""
    module = name.partition("linear_attn.")[2].removesuffix(".weight")
    if module in ("", "norm"):
        return values
    dim = int(module == "out_proj")
    count = config.linear_num_value_heads
    size = 1 if values.shape[dim] == count else config.linear_value_head_dim
    before, heads = values.tensor_split([-count * size], dim)
    heads = heads.split(size, dim)
    group = count // config.linear_num_key_heads
    return torch.cat([before, *(head for i in range(group) for head in heads[i::group])], dim)


def converted(name, values, config, architecture):
    """Yields the tensors that llama.cpp's converter makes of one, still under transformers' names."""
    if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
        head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        first, second = values.unflatten(0, (-1, head_dim)).chunk(2, 1)
        values = torch.stack([first, second], 2).reshape(values.shape)
    is_offset = architecture in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name
    if is_offset and "norm" in name:
        values = values + 1
    if name.endswith("A_log"):
        values = -values.exp()
    values = tiled(values.squeeze(1) if values.ndim == 3 else values, name, config)
    if name.endswith("mlp.experts.gate_up_proj"):
        for part, half in zip(("gate", "up"), values.chunk(2, 1), strict=True):
            yield name.replace("gate_up", part) + ".weight", half
    else:
        end = next((end for end in RENAMED if name.endswith(end)), "")
        yield name.removesuffix(end) + RENAMED.get(end, ""), values


def write_gguf(path, model, kind=Type.Q8_0, kinds=None, keys=None, tensors=None, mtp=None, **split):
    """Returns the model with the weights that the file holds. A tensor of None is left out."""
    config, model = model.config, copy.deepcopy(model)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **split)
    layers = config.num_hidden_layers
    nextn = {"block_count": layers + 1, "nextn_predict_layers": 1} if mtp else {}
    add_keys(writer, model_keys(model, architecture) | nextn | (keys or {}))
    by_name = {name: known for known, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(by_name[architecture], layers + 1)
    weights = model.state_dict() | (mtp or {})
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    stored = {}
    for ours, weight in weights.items():
        ours = ours.replace("mtp.layers.0", f"model.layers.{layers}")
        for name, values in converted(ours, weight, config, architecture):
            theirs = names.get_name(name, (".weight", ".bias", ".scale"))
            theirs = f"blk.{layers}.{MTP_NAMES[name]}" if name in MTP_NAMES else theirs
            is_matrix = values.ndim > 1 and not theirs.endswith(CONVOLUTIONS)
            own = (kinds or {}).get(theirs, kind)
            own = own if is_matrix and "ffn_gate_inp" not in theirs else Type.F32
            stored[theirs] = gguf.quantize(values.contiguous().numpy().copy(), own), own
        weight.copy_(rounded(weight, own))
        if kind not in FLOATS and own not in (Type.F32, Type.Q8_0, Type.Q4_0, Type.Q5_0):
            weight.copy_(rounded(weight, Type.Q8_0))
    if architecture == "gemma4":
        turns = model.model.rotary_emb.full_attention_inv_freq > 0
        tensors = {"rope_freqs.weight": torch.where(turns, 1, 1e30)} | (tensors or {})
    for name, values in (tensors or {}).items():
        stored[name] = None if values is None else (values.numpy(), Type.F32)
    for name, entry in stored.items():
        if entry:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    finish(writer)
    return model
