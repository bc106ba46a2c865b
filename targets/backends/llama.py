"""A forward of few operator calls for the common Llama shape, on a CPU where the native kernel cannot be built."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.attention import attend, fold_mask
from drafthead.targets.backends.hf import TargetOutput, in_one_piece, join_taps, layer_windows
from drafthead.targets.cache.dense import AttentionLayout
from drafthead.targets.kernels.linear import Linear, pack
from drafthead.targets.rotary import length_threshold
from drafthead.targets.target import Target

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, head_dim]
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


def fits(target: Target) -> bool:
    """Whether the target has the shape that this forward, the native and the fused one are written for."""
    config = target.config
    if target.model.config.model_type not in FAMILIES or not in_one_piece(target):
        return False
    linears = [m for name, m in target.model.named_modules() if name.endswith(("_proj", "lm_head"))]
    plain = all(type(module) is nn.Linear for module in linears)
    unwindowed = not any(layer_windows(config).values())
    return plain and unwindowed and config.hidden_act == "silu" and length_threshold(config) is None


def _joined(*linears: Any, order: Tensor | slice = slice(None)) -> Linear:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])[order]
    return pack(torch.cat([linear.weight for linear in linears])[order], bias)


class LeanForward:
    label = "lean forward, packed weights"

    def __init__(self, target: Target) -> None:
        config, first = target.config, target.decoder.layers[0].self_attn
        self.target = target
        self.heads, self.kv_heads, self.width = config.num_attention_heads, config.num_key_value_heads, first.head_dim
        self.epsilon = torch.tensor(config.rms_norm_eps)
        self.layers = [self._pack(layer) for layer in target.layers]
        self.output = _joined(target.model.get_output_embeddings())

    def _pack(self, layer: Any) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        # RoPE pairs channel i with i + width / 2. With each pair side by side, it is one complex product.
        pairs = torch.arange(self.width).view(2, -1).T.flatten()
        order = torch.arange((self.heads + 2 * self.kv_heads) * self.width).view(-1, self.width)
        order[: -self.kv_heads] = order[: -self.kv_heads, pairs]
        qk_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.kv_heads
            qk_norm = torch.stack(weights)[:, pairs]
        return _Layer(
            layer.input_layernorm.weight,
            _joined(attention.q_proj, attention.k_proj, attention.v_proj, order=order.flatten()),
            qk_norm,
            _joined(attention.o_proj),
            layer.post_attention_layernorm.weight,
            _joined(mlp.gate_proj, mlp.up_proj),
            _joined(mlp.down_proj),
        )

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return (x * torch.addcmul(self.epsilon, length, length, value=1 / x.shape[-1]).rsqrt_()).mul_(weight)

    def __call__(
        self, tokens: Tensor, step: AttentionLayout, taps: Sequence[int], keep: int, prompt_length: int = 0
    ) -> TargetOutput:
        (rows, new), heads, kv_heads, decoder = tokens.shape, self.heads, self.kv_heads, self.target.decoder
        x = self.target.embed(tokens)
        cos, sin = (table[:, :, None, : self.width // 2] for table in decoder.rotary_emb(x, step.positions))
        rotation = torch.complex(cos, sin)
        mask = fold_mask(step.mask(x.dtype), heads // kv_heads)
        # One buffer for all layers' keys and values, so that a commit is one copy.
        buffer = step.cache.buffer(
            "all", x[..., :1].expand(-1, -1, self.width), len(self.layers) * 2 * kv_heads, step.end
        )
        states = []
        for layer, cached in zip(self.layers, buffer.split(2 * kv_heads, 1), strict=True):
            states.append(x)
            qkv = layer.qkv(self._norm(x, layer.attention_norm)).view(rows, new, -1, self.width)
            qk = qkv[:, :, :-kv_heads]
            if layer.qk_norm is not None:
                qk.copy_(self._norm(qk, layer.qk_norm))
            qk.view(torch.complex64).mul_(rotation)
            query, key_value = qkv.transpose(1, 2).split_with_sizes((heads, 2 * kv_heads), 1)
            keys, values = step.write(cached, key_value).chunk(2, 1)
            x = layer.out(attend(query, keys, values, mask).reshape(rows, new, -1)).add_(x)
            gate, up = layer.gate_up(self._norm(x, layer.mlp_norm)).chunk(2, -1)
            x = layer.down(nn.functional.silu(gate).mul_(up)).add_(x)
        states.append(self._norm(x, decoder.norm.weight))
        return TargetOutput(self.output(states[-1][:, -keep:]), join_taps([states[tap] for tap in taps], tokens))
