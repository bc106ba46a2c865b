"""Reads and writes EAGLE-1 as vLLM, SGLang and the EAGLE repository store it."""

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.embedding import embedding_multiplier, stored_embedding
from drafthead.heads.formats.layouts.llama_config import read_llama, read_windows, write_llama
from drafthead.heads.formats.layouts.published import (
    Published,
    Tables,
    body,
    check_sizes,
    require,
    take_embedding,
)
from drafthead.heads.kinds import build_head
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target

TOKEN_MAP = "token_map"  # SGLang's draft vocabulary, which it reads from a file of its own


def read(published: Published, target: Target) -> Head:
    llama = read_llama(published.config)
    weights = Weights(published.tensors)
    require(published.config, num_hidden_layers=1)
    check_sizes(target, hidden_size=llama.hidden_size, vocab_size=llama.vocab_size)
    ids = torch.arange(target.vocab_size)
    if (token_map := weights.get(TOKEN_MAP)) is not None:
        ids = weights.take(TOKEN_MAP, [token_map.numel()], floating=False)
    embedding = take_embedding(weights, target, target.hidden_size)
    if embedding is None and embedding_multiplier(target) != 1:
        embedding = stored_embedding(target, torch.arange(target.vocab_size))
    tables = Tables.of(target, ids, [], embedding)
    bias = (
        weights.take("fc.bias", [target.hidden_size])
        if published.config.get("bias") or "fc.bias" in weights
        else None
    )
    known = {} if bias is None or not bias.any() else {"fc.bias": bias}
    options = {"fc_bias": bool(known), **read_windows(published.config, 1)}
    config = HeadConfig(
        "eagle", TargetRecord.of(target), llama.shape_of(weights), (target.num_layers,), 1, options
    )
    return weights.fill(build_head(tables.describe(config)), tables.state | known)


def write(head: Head, target: Target, engine: str) -> Published:
    # SGLang's `fc` always has a bias, and vLLM drops one: zeros serve both.
    tensors = {"fc.bias": torch.zeros(target.hidden_size)} | body(head)
    if len(head.vocab) < target.vocab_size:
        tensors[TOKEN_MAP] = head.vocab
    # The key `bias` stays out: the EAGLE repository assumes it, and both engines would add biases
    # to the attention.
    config = {
        "architectures": ["LlamaForCausalLMEagle" if engine == "sglang" else "LlamaForCausalLM"],
        **write_llama(head.config.layer, head.hidden_size, 1, target),
    }
    return Published(config | ({"qkv_bias": True} if head.config.layer.qkv_bias else {}), tensors)
