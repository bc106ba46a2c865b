"""`DecoderSpec`: the one description of a model's layers that every fast path reads.

It is plain data. A weight appears as the name of its module, whose tensors are that name with
`.weight` and perhaps `.bias` after it, or as its own name if it has no module to itself. Where a
tuple names several matrices, they share their input, and their outputs lie side by side.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Activation = Literal["silu", "gelu"]  # GELU in its approximation by tanh


@dataclass(frozen=True)
class RopeSpec:
    """RoPE in the half-split layout. It turns a head's first two channels for each frequency."""

    frequencies: tuple[float, ...] = ()
    scale: float = 1  # on the cosines and the sines


class KVGroup(NamedTuple):
    """The layers that share a buffer of the KV cache, which has this as its name."""

    window: int | None
    head_dim: int


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention, perhaps with an RMS norm of each query and key before RoPE."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    inputs: tuple[str, ...]  # give the queries, the keys and the values
    out: str
    q_norm: str | None = None
    k_norm: str | None = None
    window: int | None = None  # the positions that a token sees, with its own
    causal: bool = True  # whether later slots are hidden, whatever the mask says
    scale: float | None = None  # on the scores; by default 1 / sqrt(head_dim)
    gated: bool = False  # whether each query is followed by a sigmoid gate for its head's output
    v_norm: bool = False  # an RMS norm of each value, without weights
    keys_as_values: bool = False  # whether the values are the keys before their norm
    kv_from: int | None = None  # the layer whose keys and values it reads, if it has none

    @property
    def group(self) -> KVGroup:
        return KVGroup(self.window, self.head_dim)

    @property
    def input_width(self) -> int:
        own_kv = 0 if self.kv_from is not None else 1 if self.keys_as_values else 2
        return (self.num_heads * (1 + self.gated) + own_kv * self.num_kv_heads) * self.head_dim

    @property
    def output_width(self) -> int:
        return self.num_heads * self.head_dim


@dataclass(frozen=True)
class ConvSpec:
    """A causal convolution of each channel by itself, with weights [channels, 1, size]."""

    name: str
    channels: int
    size: int
    has_bias: bool = False


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet. Each value head has a state S [key_dim, value_dim], which a token changes by

        P = decay S        u = strength (v - P' k)        S = P + k u'        output = S' q

    q, k and v first pass the convolution and SiLU. Then q and k get unit length, and q is divided
    by sqrt(key_dim). The strength is sigmoid(b), and the decay exp(-exp(a_log) softplus(a +
    dt_bias)). Each head's output passes `norm`, which has no offset, and is gated by silu(z).
    Neighbouring value heads share a key head.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    inputs: tuple[str, ...]  # give q, k, v, z, b and a
    conv: ConvSpec
    a_log: str
    dt_bias: str
    norm: str
    out: str

    @property
    def input_width(self) -> int:
        return self.conv.channels + self.output_width + 2 * self.num_value_heads

    @property
    def output_width(self) -> int:
        return self.num_value_heads * self.value_dim


@dataclass(frozen=True)
class ShortConvSpec:
    """LFM2's gated convolution, which is c * conv(b * x)."""

    inputs: tuple[str, ...]  # give b, c and x
    conv: ConvSpec
    out: str

    @property
    def input_width(self) -> int:
        return 3 * self.conv.channels

    @property
    def output_width(self) -> int:
        return self.conv.channels


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP, which is down(activation(gate) * up)."""

    width: int
    gate_up: tuple[str, ...]
    down: str
    activation: Activation = "silu"


@dataclass(frozen=True)
class ExpertsSpec:
    """Routed experts. A token takes its `top_k` likeliest, weighted by the router's softmax.

    `mlp` names stacked tensors, [experts, 2 * width, hidden] and [experts, hidden, width].
    """

    num_experts: int
    top_k: int
    mlp: MlpSpec
    router: str
    norm: str  # of the layer's state, before the experts
    normalize: bool = True  # whether the chosen weights are scaled to add up to 1
    shared_gate: str | None = None  # one more output of the router: a sigmoid gate on the dense MLP
    # Gemma 4 has these. Its router reads a norm of its own, divided by sqrt(hidden).
    router_norm: str | None = None
    expert_scales: str | None = None  # a factor for each expert
    routed_norm: str | None = None  # of the experts' sum
    dense_norm: str | None = None  # of the dense MLP's output

    @property
    def routers(self) -> tuple[str, ...]:
        return (self.router, self.shared_gate) if self.shared_gate else (self.router,)


@dataclass(frozen=True)
class LayerInputSpec:
    """Gemma 4 adds norm(out(activation(gate(x)) * input)), with an input for each layer."""

    gate: str
    out: str
    norm: str
    activation: Activation


@dataclass(frozen=True)
class LayerInputsSpec:
    """The layers' inputs, side by side: (sqrt(width) embedding + norm(projected)) / sqrt(2).

    `projected` is the projection of the first layer's input, divided by sqrt(hidden).
    """

    width: int
    embedding: str
    projection: str
    norm: str


@dataclass(frozen=True)
class BlockConvSpec:
    """DFlash 2 mixes each slot of a block with earlier ones, before a sublayer and after it.

    A weight is the sum of `base` [2, size, hidden], and of what `projection` makes of the
    sublayer's input for the channel's group.
    """

    base: str
    projection: str
    size: int
    group_size: int


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm decoder layer with RMS norms. It has one mixer, and an MLP, experts or both."""

    mixer_norm: str | None
    mlp_norm: str
    attention: AttentionSpec | None = None
    delta_net: DeltaNetSpec | None = None
    short_conv: ShortConvSpec | None = None
    mlp: MlpSpec | None = None
    experts: ExpertsSpec | None = None
    # Gemma has these.
    post_mixer_norm: str | None = None  # of what the mixer adds
    post_mlp_norm: str | None = None
    layer_input: LayerInputSpec | None = None
    scalar: str | None = None  # a factor on the layer's whole output
    # EAGLE-3's first layer has these two.
    embeds_norm: str | None = None  # with it, attention reads the embedding in front of the state
    norm_before_residual: bool = False  # whether attention is added to the normed state
    # DFlash 2 has these two.
    mixer_conv: BlockConvSpec | None = None
    mlp_conv: BlockConvSpec | None = None

    @property
    def mixer(self) -> AttentionSpec | DeltaNetSpec | ShortConvSpec:
        mixer = self.attention or self.delta_net or self.short_conv
        assert mixer
        return mixer

    @property
    def matrices(self) -> list[str]:
        names = [*self.mixer.inputs, self.mixer.out]
        for mlp in filter(None, [self.mlp, self.experts.mlp if self.experts else None]):
            names += [*mlp.gate_up, mlp.down]
        if self.experts:
            names += self.experts.routers
        if self.layer_input:
            names += [self.layer_input.gate, self.layer_input.out]
        return names + [conv.projection for conv in (self.mixer_conv, self.mlp_conv) if conv]


@dataclass(frozen=True)
class DecoderSpec:
    """A stack of layers and its final norm. A head's has neither an embedding nor an lm_head."""

    hidden_size: int
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]
    final_norm: str | None
    embedding: str | None = None
    lm_head: str | None = None  # the embedding's name, if the two are tied
    norm_offset: float = 0  # is added to the weights of norms
    embedding_scale: float = 1
    logit_softcap: float | None = None  # with it, logits are cap * tanh(logits / cap)
    layer_inputs: LayerInputsSpec | None = None

    @property
    def tables(self) -> list[str]:
        """The matrices that have a row for each token."""
        inputs = self.layer_inputs
        names = [self.embedding, self.lm_head, inputs.embedding if inputs else None]
        return list(dict.fromkeys(filter(None, names)))

    @cached_property
    def routers(self) -> list[str]:
        """The matrices that are never quantized, since rounding would choose other experts."""
        return [name for layer in self.layers if layer.experts for name in layer.experts.routers]

    @property
    def matrices(self) -> list[str]:
        projections = [self.layer_inputs.projection] if self.layer_inputs else []
        return [*self.tables, *projections, *(name for one in self.layers for name in one.matrices)]

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """The attention of each layer that has one, by the layer's index."""
        return {index: one.attention for index, one in enumerate(self.layers) if one.attention}

    @property
    def is_recurrent(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @cached_property
    def kv_planes(self) -> dict[int, range]:
        """For each attention layer, the planes of its group's buffer: its keys, then its values."""
        used: Counter[KVGroup] = Counter()
        planes: dict[int, range] = {}
        for index, one in self.attentions.items():
            if one.kv_from is None:
                planes[index] = range(used[one.group], used[one.group] + 2 * one.num_kv_heads)
                used[one.group] = planes[index].stop
            else:
                planes[index] = planes[one.kv_from]
        return planes

    @cached_property
    def kv_groups(self) -> dict[KVGroup, int]:
        """The number of planes in each buffer. A group has one, so that a commit is one copy."""
        own = {index: one for index, one in self.attentions.items() if one.kv_from is None}
        return {one.group: self.kv_planes[index].stop for index, one in own.items()}
