"""Runs a target's `DecoderSpec` in torch: on a GPU, or on a CPU without the C++ kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.backends.base import Taps, TargetOutput, join_taps
from drafthead.targets.backends.tree import TreeBackend, packs
from drafthead.targets.kernels.attention import attend, without_cudnn
from drafthead.targets.kernels.cpu.linear import Linear, can_pack, pack
from drafthead.targets.kernels.reference import CacheWrite, Rope
from drafthead.targets.kernels.select import REFERENCE, Kernels
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.spec import AttentionSpec, LayerSpec
from drafthead.targets.target import Target
from drafthead.utils.device import send

_PACK = 16384  # tokens of finished texts that share a pass


def _as_one(weights: list[Tensor]) -> Tensor | None:
    """Returns the joined matrix, if these already lie one after the other in the same storage."""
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
    """Makes one product of several, whose weights become views of the joined one."""
    weights: list[Tensor] = [linear.weight for linear in linears]
    weight = _as_one(weights)
    if weight is None:
        weight = torch.cat(weights)
        for old, part in zip(weights, weight.split([len(old) for old in weights]), strict=True):
            old.data = part
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return partial(nn.functional.linear, weight=weight, bias=bias)


class _Layer(NamedTuple):
    attention: AttentionSpec
    attention_norm: Tensor
    qkv: Linear
    rope: Rope
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


def _attend_alone(qkv: Tensor, spec: AttentionSpec) -> Tensor:
    """Attends within one text [1, tokens, heads, head_dim]. With no mask, flash attention serves."""
    heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
    query, keys, values = qkv.transpose(1, 2).split_with_sizes(heads, 1)
    length = qkv.shape[1]
    if spec.window and length > spec.window:
        seen = qkv.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - spec.window)
        return attend(query, keys, values, seen)
    output = nn.functional.scaled_dot_product_attention(
        query, keys, values, is_causal=True, enable_gqa=True
    )
    return output.transpose(1, 2)


class TorchBackend(TreeBackend):
    """Runs few, joined matrix products, with `kernels` between them."""

    capturable = True

    def __init__(self, target: Target, kernels: Kernels = REFERENCE) -> None:
        super().__init__(target)
        spec = target.spec
        assert spec and spec.lm_head and spec.final_norm
        self.kernels = kernels
        self.label = "torch forward" if kernels == REFERENCE else "torch forward, Triton kernels"
        self._epsilon = spec.norm_epsilon
        self._layers = [self._layer(layer) for layer in spec.layers]
        self._final_norm = target.vector(spec.final_norm)
        self._lm_head = self._linear(spec.lm_head)

    def _linear(self, *names: str) -> Linear:
        """Makes one product of some matrices that share their input."""
        modules = [self.target.model.get_submodule(name) for name in names]
        weights = [module.weight for module in modules]
        biases = [getattr(module, "bias", None) for module in modules]
        if can_pack(weights[0]):
            bias = None if biases[0] is None else torch.cat([module.bias for module in modules])
            return pack(torch.cat(weights), bias)
        if len(names) == 1:
            return partial(nn.functional.linear, weight=weights[0], bias=biases[0])
        # A model that the caller still holds is never changed, and a joined copy would double it.
        if self.target.watch:
            return lambda x: torch.cat([module(x) for module in modules], -1)
        return joined(modules)

    def _layer(self, layer: LayerSpec) -> _Layer:
        vector = self.target.vector
        attention = layer.attention
        assert layer.mixer_norm and attention and layer.mlp
        qk_norm = None
        if attention.q_norm and attention.k_norm:
            names = [attention.q_norm] * attention.num_heads
            names += [attention.k_norm] * attention.num_kv_heads
            qk_norm = torch.stack([vector(name) for name in names])
        frequencies = torch.tensor(
            attention.rope.frequencies, dtype=torch.float32, device=self.target.device
        )
        return _Layer(
            attention=attention,
            attention_norm=vector(layer.mixer_norm),
            qkv=self._linear(*attention.inputs),
            rope=Rope(
                frequencies, attention.rope.scale, attention.num_kv_heads, qk_norm, self._epsilon
            ),
            out=self._linear(attention.out),
            mlp_norm=vector(layer.mlp_norm),
            gate_up=self._linear(*layer.mlp.gate_up),
            down=self._linear(layer.mlp.down),
        )

    def _decode(
        self, tokens: Tensor, attend: Callable[[int, Tensor], Tensor], taps: Taps
    ) -> dict[int, Tensor]:
        """Runs the layers as far as the last tap, and returns the hidden states by tap.

        `attend` takes a layer's index and its qkv [batch, tokens, heads, head_dim], before RoPE.
        """
        add_norm = self.kernels.add_norm
        x = self.target.embed(tokens)
        delta = None  # what the layer before adds to x
        states = {}
        for index, layer in enumerate(self._layers):
            x, normed = add_norm(x, delta, layer.attention_norm, self._epsilon)
            if index in taps:
                states[index] = x
            if index == max(taps):
                return states
            qkv = layer.qkv(normed).unflatten(-1, (-1, layer.attention.head_dim))
            attn_output = layer.out(attend(index, qkv).flatten(2))
            x, normed = add_norm(x, attn_output, layer.mlp_norm, self._epsilon)
            delta = layer.down(self.kernels.silu_mul(layer.gate_up(normed)))
        x, normed = add_norm(x, delta, self._final_norm, self._epsilon)
        return states | {len(self._layers): normed, len(self._layers) + 1: x}

    def forward(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        spec = self._layers[0].attention
        # One buffer for all layers' keys and values, so that a commit is one copy.
        slot = tokens.new_empty(0, spec.head_dim, dtype=self.target.dtype)
        num_layers = len(self._layers)
        buffers = layout.cache.buffer("all", slot, num_layers * 2 * spec.num_kv_heads)
        by_window = {
            window: self.kernels.paged_attention(layout, layout.mask, layout.first_seen(window))
            for window in {layer.attention.window for layer in self._layers}
        }

        def attend(index: int, qkv: Tensor) -> Tensor:
            layer = self._layers[index]
            buffer = buffers.narrow(1, index * 2 * spec.num_kv_heads, 2 * spec.num_kv_heads)
            write = CacheWrite(buffer, *layout.new_slots)
            query = self.kernels.rope(qkv, layout.positions, layer.rope, write)
            return by_window[layer.attention.window](query[:, :, : spec.num_heads], buffer)

        states = self._decode(tokens, attend, (*taps, num_layers))
        logits = self._lm_head(states[num_layers][:, layout.num_new - num_logits :])
        return TargetOutput(logits, join_taps([states[tap] for tap in taps], tokens))

    def _packed_states(self, texts: list[list[int]], taps: Taps) -> list[Tensor]:
        device = self.target.device
        lengths = [len(text) for text in texts]
        tokens = send(torch.tensor([[token for text in texts for token in text]]), device)
        positions = send(torch.cat([torch.arange(length) for length in lengths])[None], device)

        def attend(index: int, qkv: Tensor) -> Tensor:
            layer = self._layers[index]
            parts = self.kernels.rope(qkv, positions, layer.rope, None).split(lengths, 1)
            return torch.cat([_attend_alone(part, layer.attention) for part in parts], 1)

        with without_cudnn(device):
            states = self._decode(tokens, attend, taps)
        return list(join_taps([states[tap] for tap in taps], tokens)[0].split(lengths))

    @torch.inference_mode()
    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        """Packs the texts into passes that need neither a KV cache nor the lm_head."""
        return [one for pack in packs(texts, _PACK) for one in self._packed_states(pack, taps)]
