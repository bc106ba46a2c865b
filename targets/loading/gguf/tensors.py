"""Reads a GGUF file's tensors under the names that a transformers checkpoint gives them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE
from drafthead.targets.loading.gguf.header import Header, check_complete, dequantize
from drafthead.targets.loading.gguf.matrix import GgufMatrix
from drafthead.utils.errors import DraftheadError

# Llama 3's scaling of RoPE is stored as a divisor for each frequency.
ROPE_DIVISORS = "rope_freqs.weight"


def read_weights(header: Header, config: dict[str, Any]) -> dict[str, GgufMatrix | Tensor]:
    """Returns mapped matrices and float32 vectors by name, and refuses any that do not fit.

    Tied embeddings are one matrix under both names. `ROPE_DIVISORS` is there if the file has it.
    """
    unused = dict(header.tensors)
    weights: dict[str, GgufMatrix | Tensor] = {}
    for ours, theirs, shape in _expected(config, ROPE_DIVISORS in unused):
        if theirs not in unused:
            raise DraftheadError(f"it lacks the tensor {theirs}.")
        tensor = unused.pop(theirs)
        if tensor.shape != shape:
            raise DraftheadError(
                f"{theirs} has the shape {list(tensor.shape)}, and not {list(shape)}."
            )
        if dequantize(tensor.data[:1], tensor.type).dtype != "float32":
            raise DraftheadError(f"{theirs} holds whole numbers, and not weights.")
        interleaved = config["model_type"] == "llama" and ("q_proj" in ours or "k_proj" in ours)
        order = _rotary_order(shape[0], config["head_dim"]) if interleaved else None
        if len(shape) == 1:
            vector = torch.from_numpy(dequantize(tensor.data, tensor.type))[0]
            weights[ours] = vector if order is None else vector[order]
        elif shape[1] % BLOCK_SIZE:
            raise DraftheadError(f"the rows of {theirs} are no multiple of {BLOCK_SIZE} long.")
        else:
            weights[ours] = GgufMatrix(tensor, order)
    if unused:
        raise DraftheadError(
            f"it has the tensor {min(unused):.80}, which a {config['model_type']} model does not use."
        )
    check_complete(header)
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    return weights


def _expected(
    config: dict[str, Any], has_divisors: bool
) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yields each tensor's name in transformers, its name in the file, and its shape."""
    hidden, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    qkv_bias = config["attention_bias"] or config["model_type"] == "qwen2"
    # The last item says whether the module has a bias.
    layer: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("input_layernorm", "attn_norm", (hidden,), False),
        ("self_attn.q_proj", "attn_q", (queries, hidden), qkv_bias),
        ("self_attn.k_proj", "attn_k", (keys, hidden), qkv_bias),
        ("self_attn.v_proj", "attn_v", (keys, hidden), qkv_bias),
        ("self_attn.o_proj", "attn_output", (hidden, queries), config["attention_bias"]),
        ("post_attention_layernorm", "ffn_norm", (hidden,), False),
        ("mlp.gate_proj", "ffn_gate", (inner, hidden), config["mlp_bias"]),
        ("mlp.up_proj", "ffn_up", (inner, hidden), config["mlp_bias"]),
        ("mlp.down_proj", "ffn_down", (hidden, inner), config["mlp_bias"]),
    ]
    if config["model_type"] == "qwen3":
        layer += [(f"self_attn.{x}_norm", f"attn_{x}_norm", (head_dim,), False) for x in "qk"]

    yield "model.embed_tokens.weight", "token_embd.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        for module, stem, shape, has_bias in layer:
            ours, theirs = f"model.layers.{index}.{module}", f"blk.{index}.{stem}"
            yield f"{ours}.weight", f"{theirs}.weight", shape
            if has_bias:
                yield f"{ours}.bias", f"{theirs}.bias", shape[:1]
    yield "model.norm.weight", "output_norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", "output.weight", (config["vocab_size"], hidden)
    if has_divisors:
        yield ROPE_DIVISORS, ROPE_DIVISORS, (head_dim // 2,)


def _rotary_order(outputs: int, head_dim: int) -> Tensor:
    """Returns the rows in the order of our RoPE, which pairs channel i with i + head_dim / 2.

    llama.cpp stores the two side by side.
    """
    return torch.arange(outputs).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
