"""Tiny GGUF files, written and quantized by the gguf package."""

import copy

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

import tiny

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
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


def write_gguf(path, model, kind=Type.Q8_0, kinds=None, keys=None, tensors=None):
    """Returns the model with the weights that the file holds. A tensor of None is left out."""
    config, model = model.config, copy.deepcopy(model)
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_keys(writer, keys or {})
    stored = {}
    for name, weight in model.named_parameters():
        values = weight.clone()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            first, second = values.unflatten(0, (-1, config.head_dim)).chunk(2, 1)
            values = torch.stack([first, second], 2).reshape(values.shape)
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        own = (kinds or {}).get(name, kind) if weight.ndim == 2 else Type.F32
        stored[name] = gguf.quantize(values.numpy(), own), own
        weight.copy_(rounded(weight, own))
        if own not in (Type.F32, Type.Q8_0, Type.Q4_0, Type.Q5_0):
            weight.copy_(rounded(weight, Type.Q8_0))
    for name, values in (tensors or {}).items():
        stored[name] = None if values is None else (values.numpy(), Type.F32)
    for name, entry in stored.items():
        if entry:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    finish(writer)
    return model
