"""Packs the weights of a `DecoderSpec` into the structs that the C++ kernel reads.

The kernel trusts the addresses that it is given, so every shape and type is checked here.
"""

import math
from collections.abc import Sequence
from ctypes import pointer
from typing import Protocol, get_args

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu import bindings
from drafthead.targets.kernels.cpu.matrix import Matrix, check_tensor
from drafthead.targets.models.spec import (
    Activation,
    AttentionSpec,
    BlockConvSpec,
    ConvSpec,
    DecoderSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
)

_ATTENTION, _DELTA_NET, _SHORT_CONV = range(3)
_MAX_CONV_SIZE = 8


class Weights(Protocol):
    """Gives the weights that a spec names."""

    def packed(self, name: str, rows: range | None = None) -> Matrix:
        """Returns a matrix, or some of its rows. Stacked experts count as one tall matrix."""

    def vector(self, name: str) -> Tensor: ...


def is_regular(spec: DecoderSpec) -> bool:
    """Returns whether the kernel takes layers of these sizes."""
    nets = [layer.delta_net for layer in spec.layers if layer.delta_net]
    convs = [one.conv for layer in spec.layers if (one := layer.delta_net or layer.short_conv)]
    return (
        all(
            one.head_dim % 4 == 0
            and one.num_heads % one.num_kv_heads == 0
            and 2 * len(one.rope.frequencies) <= one.head_dim
            for one in spec.attentions.values()
        )
        and all(net.key_dim % 2 == 0 == net.num_value_heads % net.num_key_heads for net in nets)
        and all(conv.size <= _MAX_CONV_SIZE for conv in convs)
    )


def _padded(count: int) -> int:
    """Rounds up to whole blocks of floats, which keeps what follows on a cache line."""
    return math.ceil(count / 32) * 32


class PackedSpec:
    """Holds `struct`, and the weights that it only points at."""

    def __init__(self, spec: DecoderSpec, weights: Weights) -> None:
        if not is_regular(spec):
            raise RuntimeError("the CPU kernel does not take layers of these sizes")
        self._spec = spec
        self._weights = weights
        self._hidden = spec.hidden_size
        self._matrices: list[Matrix] = []
        self._vectors: list[Tensor] = []
        self._ropes = list(dict.fromkeys(one.rope for one in spec.attentions.values()))
        # In floats: what the recurrent layers keep for a text, and for each node of a draft.
        self.state_size = 0
        self.record_size = 0

        layers = [self._layer(index, layer) for index, layer in enumerate(spec.layers)]
        ropes = [
            bindings.Rope(
                self._hold(torch.tensor(one.frequencies)), len(one.frequencies), one.scale
            )
            for one in self._ropes
        ]
        self.struct = bindings.Stack(
            layers=(bindings.Layer * len(layers))(*layers),
            ropes=(bindings.Rope * len(ropes))(*ropes),
            final_norm=self._norm(spec.final_norm),
            num_layers=len(layers),
            num_ropes=len(ropes),
            hidden=self._hidden,
            record_size=self.record_size,
            epsilon=spec.norm_epsilon,
        )
        if inputs := spec.layer_inputs:
            projection = self._matrix(inputs.projection, len(layers) * inputs.width, self._hidden)
            self.struct.layer_projection = pointer(projection)
            self.struct.layer_norm = self._norm(inputs.norm, inputs.width)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._matrices)

    def _hold(self, vector: Tensor) -> int:
        self._vectors.append(vector.detach().to(torch.float32, copy=True).contiguous())
        return self._vectors[-1].data_ptr()

    def _read(self, name: str, *shape: int) -> Tensor:
        vector = self._weights.vector(name).float().contiguous()
        check_tensor(vector, shape)
        return vector

    def _vector(self, name: str | None, *shape: int) -> int | None:
        return None if name is None else self._hold(self._read(name, *shape))

    def _norm(self, name: str | None, size: int | None = None) -> int | None:
        if name is None:
            return None
        return self._hold(self._read(name, size or self._hidden) + self._spec.norm_offset)

    def _side_by_side(
        self, matrices: Sequence[Matrix], outputs: int, inputs: int
    ) -> tuple[bindings.Matrix, ...]:
        shapes = [(one.outputs, one.inputs) for one in matrices]
        if sum(rows for rows, _ in shapes) != outputs or {size for _, size in shapes} != {inputs}:
            raise RuntimeError(f"matrices of the shapes {shapes} do not fit the layer's spec")
        if len({one.quantized for one in matrices}) > 1:
            raise RuntimeError("matrices that share an input must all be quantized, or none")
        self._matrices += matrices
        return tuple(one.struct for one in matrices)

    def _matrix(
        self, name: str, outputs: int, inputs: int, rows: range | None = None
    ) -> bindings.Matrix:
        return self._side_by_side([self._weights.packed(name, rows)], outputs, inputs)[0]

    def _reserve(self, state: int, record: int) -> dict[str, int]:
        offsets = {"state": self.state_size, "record": self.record_size}
        self.state_size += _padded(state)
        self.record_size += _padded(record)
        return offsets

    def _layer(self, index: int, spec: LayerSpec) -> bindings.Layer:
        hidden = self._hidden
        mixer = spec.mixer
        inputs = [self._weights.packed(name) for name in mixer.inputs]
        layer = bindings.Layer(
            around_mixer=self._sublayer(spec.mixer_norm, spec.post_mixer_norm, spec.mixer_conv),
            around_mlp=self._sublayer(spec.mlp_norm, spec.post_mlp_norm, spec.mlp_conv),
            inputs=self._side_by_side(
                inputs, mixer.input_width, hidden * (1 + bool(spec.embeds_norm))
            ),
            out=self._matrix(mixer.out, hidden, mixer.output_width),
            scalar=self._vector(spec.scalar, 1),
            embeds_norm=self._norm(spec.embeds_norm),
            norm_before_residual=spec.norm_before_residual,
            num_inputs=len(inputs),
            input_width=mixer.input_width,
        )
        if isinstance(mixer, AttentionSpec):
            layer.mixer = _ATTENTION
            layer.attention = self._attention(index, mixer)
        else:
            layer.mixer = _SHORT_CONV
            layer.conv = self._conv(mixer.conv)
        if isinstance(mixer, DeltaNetSpec):
            layer.mixer = _DELTA_NET
            layer.delta_net = self._delta_net(mixer)
        if spec.mlp:
            layer.mlp = pointer(self._mlp(spec.mlp))
        if spec.experts:
            layer.experts = pointer(self._experts(spec.experts))
        if own := spec.layer_input:
            assert self._spec.layer_inputs
            width = self._spec.layer_inputs.width
            gate = self._matrix(own.gate, width, hidden)
            out = self._matrix(own.out, hidden, width)
            activation = get_args(Activation).index(own.activation)
            layer.layer_input = pointer(
                bindings.LayerInput(gate, out, self._norm(own.norm), activation)
            )
        return layer

    def _sublayer(
        self, norm: str | None, post_norm: str | None, conv: BlockConvSpec | None
    ) -> bindings.Sublayer:
        sublayer = bindings.Sublayer(self._norm(norm), self._norm(post_norm))
        if conv:
            hidden = self._hidden
            projection = self._matrix(
                conv.projection, 2 * conv.size * hidden // conv.group_size, hidden
            )
            base = self._vector(conv.base, 2, conv.size, hidden)
            sublayer.conv = pointer(
                bindings.BlockConv(projection, base, conv.size, conv.group_size)
            )
        return sublayer

    def _attention(self, index: int, spec: AttentionSpec) -> bindings.Attention:
        return bindings.Attention(
            q_norm=self._norm(spec.q_norm, spec.head_dim),
            k_norm=self._norm(spec.k_norm, spec.head_dim),
            v_norm=self._hold(torch.ones(spec.head_dim)) if spec.v_norm else None,
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            rope=self._ropes.index(spec.rope),
            group=list(self._spec.kv_groups).index(spec.group),
            plane=self._spec.kv_planes[index].start,
            has_kv=spec.kv_from is None,
            window=spec.window or 0,
            causal=spec.causal,
            gated=spec.gated,
            keys_as_values=spec.keys_as_values,
            scale=spec.scale or spec.head_dim**-0.5,
        )

    def _conv(self, spec: ConvSpec) -> bindings.Convolution:
        return bindings.Convolution(
            weights=self._hold(self._read(spec.name, spec.channels, 1, spec.size)[:, 0].T),
            bias=self._vector(f"{spec.name}.bias", spec.channels) if spec.has_bias else None,
            channels=spec.channels,
            size=spec.size,
            **self._reserve((spec.size - 1) * spec.channels, spec.channels),
        )

    def _delta_net(self, spec: DeltaNetSpec) -> bindings.DeltaNet:
        heads = spec.num_value_heads
        columns = _padded(spec.value_dim)
        update = columns + _padded(spec.key_dim + 1)
        return bindings.DeltaNet(
            rates=self._hold(self._read(spec.a_log, heads).exp()),
            dt_bias=self._vector(spec.dt_bias, heads),
            norm=self._vector(spec.norm, spec.value_dim),
            key_heads=spec.num_key_heads,
            value_heads=heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            **self._reserve(heads * columns * spec.key_dim, heads * update),
        )

    def _mlp(self, spec: MlpSpec, expert: int | None = None) -> bindings.Mlp:
        def part(index: int, size: int) -> range:
            return range(index * size, (index + 1) * size)

        hidden = self._hidden
        if len(spec.gate_up) == 2:
            gate_up = [self._weights.packed(name) for name in spec.gate_up]
        else:
            halves = [part(2 * (expert or 0) + half, spec.width) for half in (0, 1)]
            gate_up = [self._weights.packed(spec.gate_up[0], rows) for rows in halves]
        if gate_up[0].outputs != spec.width:
            raise RuntimeError("an MLP's gate does not fit the layer's spec")
        down_rows = None if expert is None else part(expert, hidden)
        return bindings.Mlp(
            *self._side_by_side(gate_up, 2 * spec.width, hidden),
            self._matrix(spec.down, hidden, spec.width, down_rows),
            get_args(Activation).index(spec.activation),
        )

    def _experts(self, spec: ExpertsSpec) -> bindings.Experts:
        if not 0 < spec.top_k <= spec.num_experts:
            raise RuntimeError(f"cannot choose {spec.top_k} of {spec.num_experts} experts")
        each = [self._mlp(spec.mlp, expert) for expert in range(spec.num_experts)]
        routers = [self._weights.packed(name) for name in spec.routers]
        router_norm = norm = self._norm(spec.norm)
        if spec.router_norm:
            router_norm = self._hold(
                self._read(spec.router_norm, self._hidden) * self._hidden**-0.5
            )
        return bindings.Experts(
            each=(bindings.Mlp * len(each))(*each),
            routers=self._side_by_side(routers, spec.num_experts + len(routers) - 1, self._hidden),
            router_norm=router_norm,
            norm=norm,
            scales=self._vector(spec.expert_scales, spec.num_experts),
            routed_norm=self._norm(spec.routed_norm),
            dense_norm=self._norm(spec.dense_norm),
            num_routers=len(routers),
            top_k=spec.top_k,
            normalize=spec.normalize,
        )
