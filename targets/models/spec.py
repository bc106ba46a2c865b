"""`DecoderSpec`: the one description of a model's layers that every fast path reads.

It is plain data. A weight appears as the name of its module, whose tensors are that name with
`.weight` and perhaps `.bias` after it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeSpec:
    """RoPE in the half-split layout, over a whole head."""

    frequencies: tuple[float, ...]
    scale: float = 1  # on the cosines and the sines


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention, perhaps with an RMS norm of each query and key before RoPE."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    q: str
    k: str
    v: str
    out: str
    q_norm: str | None = None
    k_norm: str | None = None
    window: int | None = None  # the positions that a token sees, with its own
    causal: bool = True  # whether later slots are hidden, whatever the mask says


@dataclass(frozen=True)
class MlpSpec:
    """A SwiGLU MLP."""

    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm decoder layer, with RMS norms."""

    attention_norm: str | None
    attention: AttentionSpec
    mlp_norm: str
    mlp: MlpSpec
    # EAGLE-3's first layer has these two.
    embeds_norm: str | None = None  # with it, attention reads the embedding in front of the state
    norm_before_residual: bool = False  # whether attention is added to the normed state

    @property
    def matrices(self) -> tuple[str, ...]:
        attention = self.attention
        mlp = self.mlp
        return attention.q, attention.k, attention.v, attention.out, mlp.gate, mlp.up, mlp.down


@dataclass(frozen=True)
class DecoderSpec:
    """A stack of layers and its final norm. A head's has neither an embedding nor an lm_head."""

    hidden_size: int
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]
    final_norm: str | None
    embedding: str | None = None
    lm_head: str | None = None  # the embedding's name, if the two are tied

    @property
    def matrices(self) -> list[str]:
        tables = dict.fromkeys(filter(None, [self.embedding, self.lm_head]))
        return [*tables, *(name for layer in self.layers for name in layer.matrices)]

    @property
    def kv_values_per_token(self) -> int:
        """How many numbers the KV cache holds for a token."""
        return sum(2 * one.attention.num_kv_heads * one.attention.head_dim for one in self.layers)
