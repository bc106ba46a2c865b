"""How the tokens of a torch forward reach earlier ones: through the caches, or within packed texts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.targets.kernels import delta_rule
from drafthead.targets.kernels.attention import attend
from drafthead.targets.kernels.delta_rule import DeltaTokens, Updates
from drafthead.targets.kernels.reference import CacheWrite, PagedAttention, Rope
from drafthead.targets.kernels.select import REFERENCE, Kernels
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.spec import AttentionSpec, DecoderSpec


class Conv(NamedTuple):
    weight: Tensor  # float32 [size, channels], whose last line is for the token itself
    bias: Tensor | None


class Pass(ABC):
    """Mixes tokens [batch, tokens, ...] for the layer that `index` names."""

    is_captured = False  # whether no shape may depend on a value

    @abstractmethod
    def attend(self, index: int, qkv: Tensor, rope: Rope) -> Tensor:
        """Takes heads before RoPE: the queries, then any keys and values of the layer's own."""

    @abstractmethod
    def convolve(self, index: int, x: Tensor, conv: Conv) -> Tensor:
        """Returns a causal convolution of each channel, in float32."""

    @abstractmethod
    def recur(self, index: int, tokens: DeltaTokens) -> Tensor:
        """Returns DeltaNet's outputs, [batch, heads, tokens, value_dim]."""


class _States:
    """Reads each row's recurrent states from its slot, and writes later ones to its other slot."""

    def __init__(self, layout: AttentionLayout) -> None:
        self._cache = layout.cache
        self._is_prefill = layout.is_prefill
        slots = layout.batch.state_slots(layout.mask.device)
        self._committed = slots * (layout.starts[:, 0] > 0)  # slot 0 holds zeros
        self._next = slots ^ 1
        self._rows = torch.arange(len(slots), device=slots.device)
        self._first_node = layout.num_scratch - layout.num_new
        self._mask = layout.mask[..., self._first_node :]
        self._sources: dict[int, Tensor] = {}
        # By layer, each with the buffer of its states.
        self._conv_inputs: list[tuple[Tensor, Tensor]] = []
        self._updates: list[tuple[Tensor, Updates]] = []

    def _last_on_paths(self, size: int) -> Tensor:
        """Indexes each token's `size` inputs, among the size - 1 committed tokens and the new ones."""
        if size not in self._sources:
            depths = nn.functional.pad(self._mask.long(), (size - 1, 0), value=1).cumsum(-1)
            wanted = depths[..., -1:] + torch.arange(1 - size, 1, device=depths.device)
            self._sources[size] = torch.searchsorted(depths, wanted)
        return self._sources[size]

    def _write_tail(self, buffer: Tensor, inputs: Tensor, leaves: Tensor | int) -> None:
        sources = self._last_on_paths(buffer.shape[1] + 1)[self._rows, leaves, 1:]
        buffer[self._next] = inputs[self._rows[:, None], sources]

    def convolve(self, index: int, x: Tensor, conv: Conv) -> Tensor:
        size, channels = conv.weight.shape
        buffer = self._cache.state_buffer((index, "tail"), (size - 1, channels), x)
        inputs = torch.cat([buffer[self._committed], x], 1)
        if self._is_prefill:  # padding has the path of its row's last token
            self._write_tail(buffer, inputs, -1)
        else:
            self._conv_inputs.append((buffer, inputs))
        y = (inputs[self._rows[:, None, None], self._last_on_paths(size)] * conv.weight).sum(2)
        return y if conv.bias is None else y + conv.bias

    def recur(self, index: int, tokens: DeltaTokens) -> Tensor:
        _, heads, _, key_dim = tokens.key.shape
        shape = (heads, key_dim, tokens.value.shape[-1])
        buffer = self._cache.state_buffer((index, "state"), shape, tokens.key)
        state = buffer[self._committed]
        if not self._is_prefill:
            output, updates = delta_rule.on_tree(state, tokens, self._mask)
            self._updates.append((buffer, updates))
            return output
        is_real = self._mask.diagonal(0, 1, 2)[:, None, :, None]
        log_decay, strength = (x * is_real for x in (tokens.log_decay, tokens.strength))
        output = delta_rule.on_text(state, tokens._replace(log_decay=log_decay, strength=strength))
        buffer[self._next] = state
        return output

    def form(self, last_slots: Tensor) -> None:
        """Writes the states after each row's accepted path, which ends in a scratch slot."""
        leaves = last_slots - self._first_node
        for buffer, inputs in self._conv_inputs:
            self._write_tail(buffer, inputs, leaves)
        for buffer, updates in self._updates:
            buffer[self._next] = updates.applied(buffer[self._committed], leaves)


class CachedPass(Pass):
    """Continues cached texts. It changes nothing that is committed, so it can be repeated."""

    def __init__(self, spec: DecoderSpec, kernels: Kernels, layout: AttentionLayout) -> None:
        self.is_captured = not layout.batch.sequences
        self._spec = spec
        self._kernels = kernels
        self._layout = layout
        self._attentions: dict[int | None, PagedAttention] = {}  # by window
        if spec.is_recurrent:
            self._states = _States(layout)
            layout.batch.form_states = None if layout.is_prefill else self._states.form

    def attend(self, index: int, qkv: Tensor, rope: Rope) -> Tensor:
        spec = self._spec.layers[index].attention
        assert spec
        layout = self._layout.through(spec.window)
        if spec.window not in self._attentions:
            first = layout.first_seen(spec.window)
            mask = self._layout.mask_for(bool(spec.window))
            self._attentions[spec.window] = self._kernels.paged_attention(layout, mask, first)
        planes = self._spec.kv_planes[index]
        buffer = layout.cache.buffer(spec.group, qkv, self._spec.kv_groups[spec.group])
        buffer = buffer.narrow(1, planes.start, len(planes))
        write = CacheWrite(buffer, *layout.new_slots) if spec.kv_from is None else None
        images = self._layout.images
        if images and images.mrope:  # which the Triton kernel does not know
            positions = images.mrope.by_frequency().to(qkv.device)
            positions = nn.functional.pad(
                positions, (0, len(rope.frequencies) - positions.shape[2])
            )
            query = REFERENCE.rope(qkv, positions, rope, write)
        else:
            query = self._kernels.rope(qkv, self._layout.rope_positions, rope, write)
        return self._attentions[spec.window](query[:, :, : spec.num_heads], buffer)

    def convolve(self, index: int, x: Tensor, conv: Conv) -> Tensor:
        return self._states.convolve(index, x, conv)

    def recur(self, index: int, tokens: DeltaTokens) -> Tensor:
        return self._states.recur(index, tokens)


def _attend_alone(spec: AttentionSpec, query: Tensor, kv: Tensor) -> Tensor:
    """Attends within one text [1, tokens, heads, head_dim]. With no mask, flash attention serves."""
    length = query.shape[1]
    query = query.transpose(1, 2)
    keys, values = kv.transpose(1, 2).chunk(2, 1)
    if spec.window and length > spec.window:
        seen = kv.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - spec.window)
        return attend(query, keys, values, seen)
    output = nn.functional.scaled_dot_product_attention(
        query, keys, values, is_causal=True, enable_gqa=True
    )
    return output.transpose(1, 2)


class PackedPass(Pass):
    """Reads whole texts that lie one after the other in a single row, and caches nothing."""

    def __init__(
        self, spec: DecoderSpec, kernels: Kernels, lengths: list[int], positions: Tensor
    ) -> None:
        self._attentions = spec.attentions
        self._kernels = kernels
        self._lengths = lengths
        self._positions = positions
        self._lenders = {one.kv_from for one in self._attentions.values()}
        self._lent: dict[int, Tensor] = {}

    def _by_text(self, work: Callable[..., Tensor], *inputs: Tensor, dim: int = 1) -> Tensor:
        texts = zip(*(x.split(self._lengths, dim) for x in inputs), strict=True)
        return torch.cat([work(*text) for text in texts], dim)

    def attend(self, index: int, qkv: Tensor, rope: Rope) -> Tensor:
        spec = self._attentions[index]
        qkv = self._kernels.rope(qkv, self._positions, rope, None)
        kv = qkv[:, :, spec.num_heads :] if spec.kv_from is None else self._lent[spec.kv_from]
        if index in self._lenders:
            self._lent[index] = kv
        query = qkv[:, :, : spec.num_heads]
        return self._by_text(lambda *text: _attend_alone(spec, *text), query, kv)

    def convolve(self, index: int, x: Tensor, conv: Conv) -> Tensor:
        size, channels = conv.weight.shape
        weight = conv.weight.T[:, None]

        def alone(text: Tensor) -> Tensor:
            padded = nn.functional.pad(text.float().mT, (size - 1, 0))
            return nn.functional.conv1d(padded, weight, conv.bias, groups=channels).mT

        return self._by_text(alone, x)

    def recur(self, index: int, tokens: DeltaTokens) -> Tensor:
        shape = (*tokens.key.shape[:2], tokens.key.shape[-1], tokens.value.shape[-1])

        def alone(*text: Tensor) -> Tensor:
            return delta_rule.on_text(tokens.key.new_zeros(shape), DeltaTokens(*text))

        return self._by_text(alone, *tokens, dim=2)
