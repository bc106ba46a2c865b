"""The common Llama shape in few torch operators, for a CPU without the C++ kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.backends.base import Taps, TargetOutput, join_taps
from drafthead.targets.backends.hf import in_one_piece, layer_windows
from drafthead.targets.kernels.attention import attend, fold_mask
from drafthead.targets.kernels.cpu.linear import Linear, pack
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.rotary import length_threshold
from drafthead.targets.target import Target

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
Rotation = tuple[Tensor, ...]


def fits(target: Target) -> bool:
    """Whether the target has the shape that our own forwards are written for."""
    config = target.config
    if target.model.config.model_type not in FAMILIES or not in_one_piece(target):
        return False
    linears = [m for name, m in target.model.named_modules() if name.endswith(("_proj", "lm_head"))]
    plain = all(type(module) is nn.Linear for module in linears)
    unwindowed = not any(layer_windows(config).values())
    return plain and unwindowed and config.hidden_act == "silu" and length_threshold(config) is None


class LlamaForward:
    def __init__(self, target: Target, operators: "PackedOperators") -> None:
        self.target = target
        self.operators = operators

    @property
    def label(self) -> str:
        return f"Llama forward{self.operators.label}"

    def __call__(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        target = self.target
        heads = target.config.num_attention_heads
        kv_heads = target.config.num_key_value_heads
        batch, new = tokens.shape

        x = target.embed(tokens)
        cos, sin = target.decoder.rotary_emb(x, layout.positions)
        rotation = self.operators.rotation(cos.flatten(0, 1)[:, None], sin.flatten(0, 1)[:, None])
        mask = fold_mask(layout.additive_mask(x.dtype), heads // kv_heads)
        # One buffer for all layers' keys and values, so that a commit is one copy.
        buffer = layout.buffer("all", cos, target.num_layers * 2 * kv_heads)

        x = x.flatten(0, 1)
        hidden_states = {}
        for index in range(target.num_layers):
            if index in taps:
                hidden_states[index] = x.view(batch, new, -1)
            qkv = self.operators.before_attention(index, x, rotation)
            qkv = qkv.unflatten(0, (batch, new)).transpose(1, 2)
            query, keys_values = qkv.split_with_sizes((heads, 2 * kv_heads), 1)
            cached = buffer.narrow(1, 2 * kv_heads * index, 2 * kv_heads)
            keys, values = layout.write(cached, keys_values).chunk(2, 1)
            mixed = attend(query, keys, values, mask).reshape(batch * new, -1)
            x = self.operators.after_attention(index, x, mixed)

        hidden_states[target.num_layers + 1] = x.view(batch, new, -1)
        final = target.decoder.norm(x).view(batch, new, -1)
        hidden_states[target.num_layers] = final
        logits = self.operators.lm_head(final[:, new - num_logits :])
        return TargetOutput(logits, join_taps([hidden_states[tap] for tap in taps], tokens))


class _PackedLayer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, head_dim]
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


def _joined(*linears: nn.Linear, order: Tensor | slice = slice(None)) -> Linear:
    weight = torch.cat([linear.weight for linear in linears])[order]
    if linears[0].bias is None:
        return pack(weight)
    return pack(weight, torch.cat([linear.bias for linear in linears])[order])


class PackedOperators:
    """All of a forward but attention, on states [tokens, hidden], with packed weights."""

    label = ", packed weights"

    def __init__(self, target: Target) -> None:
        self._heads = target.config.num_attention_heads
        self._kv_heads = target.config.num_key_value_heads
        self._width = target.decoder.layers[0].self_attn.head_dim
        self._epsilon = torch.tensor(target.config.rms_norm_eps)
        self._layers = [self._pack(layer) for layer in target.decoder.layers]
        self._lm_head = _joined(target.model.get_output_embeddings())

    def _pack(self, layer: Any) -> _PackedLayer:
        attention = layer.self_attn
        # RoPE pairs channel i with i + width / 2. With each pair side by side, it is one complex
        # product.
        pairs = torch.arange(self._width).view(2, -1).T.flatten()
        order = torch.arange((self._heads + 2 * self._kv_heads) * self._width).view(-1, self._width)
        order[: -self._kv_heads] = order[: -self._kv_heads, pairs]
        qk_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * self._heads + [
                attention.k_norm.weight
            ] * self._kv_heads
            qk_norm = torch.stack(weights)[:, pairs]
        return _PackedLayer(
            attention_norm=layer.input_layernorm.weight,
            qkv=_joined(
                attention.q_proj, attention.k_proj, attention.v_proj, order=order.flatten()
            ),
            qk_norm=qk_norm,
            out=_joined(attention.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=_joined(layer.mlp.gate_proj, layer.mlp.up_proj),
            down=_joined(layer.mlp.down_proj),
        )

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        mean_square = torch.addcmul(self._epsilon, length, length, value=1 / x.shape[-1])
        return (x * mean_square.rsqrt_()).mul_(weight)

    def rotation(self, cos: Tensor, sin: Tensor) -> Rotation:
        half = self._width // 2
        return (torch.complex(cos[..., :half], sin[..., :half]),)

    def before_attention(self, index: int, x: Tensor, rotation: Rotation) -> Tensor:
        layer = self._layers[index]
        qkv = layer.qkv(self._norm(x, layer.attention_norm)).view(x.shape[0], -1, self._width)
        queries_keys = qkv[:, : -self._kv_heads]
        if layer.qk_norm is not None:
            queries_keys.copy_(self._norm(queries_keys, layer.qk_norm))
        queries_keys.view(torch.complex64).mul_(rotation[0])
        return qkv

    def after_attention(self, index: int, x: Tensor, mixed: Tensor) -> Tensor:
        layer = self._layers[index]
        x = layer.out(mixed).add_(x)
        gate, up = layer.gate_up(self._norm(x, layer.mlp_norm)).chunk(2, -1)
        return layer.down(nn.functional.silu(gate).mul_(up)).add_(x)

    def lm_head(self, x: Tensor) -> Tensor:
        return self._lm_head(x)
