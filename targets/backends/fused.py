"""The common Llama shape on a GPU: the model's own parts, compiled in two pieces that serve every layer and length."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from drafthead._errors import first_line
from drafthead.targets.attention import attend, fold_mask
from drafthead.targets.backends.hf import TargetOutput, join_taps
from drafthead.targets.cache.dense import AttentionLayout
from drafthead.targets.target import Target


def _before_attention(layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[tokens, hidden] -> [tokens, heads + 2 * kv_heads, width], with queries and keys rotated."""
    attention, x = layer.self_attn, layer.input_layernorm(x)
    query, keys, values = (
        linear(x).unflatten(1, (-1, attention.head_dim))
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, keys = attention.q_norm(query), attention.k_norm(keys)
    both = torch.cat([query, keys], 1)
    first, second = both.chunk(2, -1)
    return torch.cat([both * cos + torch.cat([-second, first], -1) * sin, values], 1)


def _after_attention(layer: Any, x: Tensor, mixed: Tensor) -> Tensor:
    x = x + layer.self_attn.o_proj(mixed)
    result: Tensor = x + layer.mlp(layer.post_attention_layernorm(x))
    return result


class FusedForward:
    """Attention stays outside the compiled pieces, so they see neither the cache nor its length."""

    def __init__(self, target: Target, backend: Any = "inductor") -> None:
        self.target = target
        pieces: list[Callable[..., Tensor]] = [_before_attention, _after_attention]
        self._compiled = {piece: torch.compile(piece, fullgraph=True, backend=backend) for piece in pieces}

    @property
    def label(self) -> str:
        return "lean forward" + ", compiled" * bool(self._compiled)

    def _run(self, piece: Callable[..., Tensor], layer: Any, *inputs: Tensor) -> Tensor:
        if self._compiled and not torch.compiler.is_compiling():
            try:
                # Detached, since guards would otherwise follow each view back to its base.
                inputs = tuple(x.detach() for x in inputs)
                for x in inputs:
                    torch._dynamo.maybe_mark_dynamic(x, 0)
                return self._compiled[piece](layer, *inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, the C compiler and Dynamo each have their own kinds
                self._compiled = {}
                warnings.warn(f"the layers run uncompiled, and so slower: {first_line(error)}", stacklevel=2)
        return piece(layer, *inputs)

    def __call__(
        self, tokens: Tensor, step: AttentionLayout, taps: Sequence[int], keep: int, prompt_length: int = 0
    ) -> TargetOutput:
        target, (rows, new) = self.target, tokens.shape
        heads, kv_heads = target.config.num_attention_heads, target.config.num_key_value_heads
        x = target.embed(tokens)
        cos, sin = (table.flatten(0, 1)[:, None] for table in target.decoder.rotary_emb(x, step.positions))
        mask = fold_mask(step.mask(x.dtype), heads // kv_heads)
        # One buffer for all layers' keys and values, so that a commit is one copy.
        buffer = step.cache.buffer("all", cos, target.num_layers * 2 * kv_heads, step.end)
        x, states = x.flatten(0, 1), {}
        for index, layer in enumerate(target.layers):
            if index in taps:
                states[index] = x.view(rows, new, -1)
            qkv = self._run(_before_attention, layer, x, cos, sin).unflatten(0, (rows, new)).transpose(1, 2)
            cached = buffer[:, 2 * kv_heads * index : 2 * kv_heads * (index + 1)]
            keys, values = step.write(cached, qkv[:, heads:]).chunk(2, 1)
            mixed = attend(qkv[:, :heads], keys, values, mask).reshape(rows * new, -1)
            x = self._run(_after_attention, layer, x, mixed)
        final = states[target.num_layers] = target.decoder.norm(x).view(rows, new, -1)
        logits = target.model.get_output_embeddings()(final[:, new - keep :])
        return TargetOutput(logits, join_taps([states[tap] for tap in taps], tokens))
