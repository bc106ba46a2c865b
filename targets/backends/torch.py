"""The common Llama shape for a GPU: cuBLAS on joined weights, with kernels between."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.backends.base import Taps, TargetOutput, join_taps
from drafthead.targets.kernels.attention import attend, fold_mask
from drafthead.targets.kernels.cpu.linear import Linear
from drafthead.targets.kernels.reference import CacheWrite, Rope
from drafthead.targets.kernels.select import PLAIN, Kernels
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.kv_cache.paged import PagedLayout
from drafthead.targets.target import Target


def _as_one(weights: list[Tensor]) -> Tensor | None:
    """The joined matrix, if these already lie one after the other in the same storage."""
    first = weights[0]
    offset = first.storage_offset()
    for weight in weights:
        same_storage = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not same_storage or weight.storage_offset() != offset or not weight.is_contiguous():
            return None
        offset += weight.numel()
    return first.detach().as_strided((sum(map(len, weights)), first.shape[1]), first.stride())


@torch.inference_mode(False)
@torch.no_grad()
def joined(linears: list[nn.Linear]) -> Linear:
    """One product for several.

    Their weights become views of the joined one, which is so held once.
    """
    weights: list[Tensor] = [linear.weight for linear in linears]
    weight = _as_one(weights)
    if weight is None:
        weight = torch.cat(weights)
        for old, part in zip(weights, weight.split([len(old) for old in weights]), strict=True):
            old.data = part
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _separate(linears: list[nn.Linear]) -> Linear:
    return lambda x: torch.cat([linear(x) for linear in linears], -1)


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    rope: Rope
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class GpuLlamaForward:
    """It runs on a dense or a paged KV cache, and with `PLAIN` kernels on any device."""

    def __init__(self, target: Target, kernels: Kernels) -> None:
        self.target = target
        self.kernels = kernels
        self.label = "Llama forward" if kernels == PLAIN else "Llama forward, Triton kernels"
        self.lm_head: Linear = target.model.get_output_embeddings()
        self._heads = target.config.num_attention_heads
        self._kv_heads = target.config.num_key_value_heads
        self._width = target.decoder.layers[0].self_attn.head_dim
        self._epsilon = target.config.rms_norm_eps
        self._layers = [self._layer(module) for module in target.layers]

    def _layer(self, module: Any) -> _Layer:
        attention = module.self_attn
        rotary = self.target.decoder.rotary_emb
        # A model that the caller still holds is never changed, and a joined copy would double it.
        join = _separate if self.target.watch else joined
        qk_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * self._heads + [
                attention.k_norm.weight
            ] * self._kv_heads
            qk_norm = torch.stack(weights).detach()
        return _Layer(
            attention_norm=module.input_layernorm.weight,
            qkv=join([attention.q_proj, attention.k_proj, attention.v_proj]),
            rope=Rope(
                rotary.inv_freq.float(),
                rotary.attention_scaling,
                self._kv_heads,
                qk_norm,
                self._epsilon,
            ),
            out=attention.o_proj,
            mlp_norm=module.post_attention_layernorm.weight,
            gate_up=join([module.mlp.gate_proj, module.mlp.up_proj]),
            down=module.mlp.down_proj,
        )

    def __call__(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        kernels = self.kernels
        heads = self._heads
        cached_heads = 2 * self._kv_heads
        x = self.target.embed(tokens)
        positions = layout.positions
        # One buffer for all layers' keys and values, so that a commit is one copy.
        buffer = layout.buffer("all", x.new_empty(0, self._width), len(self._layers) * cached_heads)
        if isinstance(layout, PagedLayout):
            slots = layout.new_slots.contiguous()
        else:
            mask = fold_mask(layout.additive_mask(x.dtype), heads // self._kv_heads)

        hidden_states = {}
        delta = None  # what the layer before adds to x
        for index, layer in enumerate(self._layers):
            x, normed = kernels.add_norm(x, delta, layer.attention_norm, self._epsilon)
            if index in taps:
                hidden_states[index] = x
            qkv = layer.qkv(normed).unflatten(-1, (-1, self._width))
            if isinstance(layout, PagedLayout):
                cache = buffer.narrow(0, index * cached_heads, cached_heads)
                qkv = kernels.rope(qkv, positions, layer.rope, CacheWrite(cache, slots))
                mixed = layout.attend_cached(qkv[:, :, :heads], cache, layout.mask)
            else:
                cache = buffer.narrow(1, index * cached_heads, cached_heads)
                qkv = kernels.rope(qkv, positions, layer.rope, None).transpose(1, 2)
                keys, values = layout.write(cache, qkv[:, heads:]).chunk(2, 1)
                mixed = attend(qkv[:, :heads], keys, values, mask)
            x, normed = kernels.add_norm(
                x, layer.out(mixed.flatten(2)), layer.mlp_norm, self._epsilon
            )
            delta = layer.down(kernels.silu_mul(layer.gate_up(normed)))

        x, final = kernels.add_norm(x, delta, self.target.decoder.norm.weight, self._epsilon)
        hidden_states[len(self._layers)] = final
        hidden_states[len(self._layers) + 1] = x
        logits = self.lm_head(final[:, layout.num_new - num_logits :])
        return TargetOutput(logits, join_taps([hidden_states[tap] for tap in taps], tokens))
